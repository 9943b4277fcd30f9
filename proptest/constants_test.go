//go:build rxe

package proptest_test

import (
	"go/constant"
	"go/token"
	"go/types"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

var cComment = regexp.MustCompile(`(?s)/\*.*?\*/`)

// requireEnumMatchesC parses each constant of a C enum by name, but those left out, and compares the values.
func requireEnumMatchesC[T ~uint8 | ~uint32](t *testing.T, header, enum string, parse func(string) (T, error), leftOut ...string) {
	t.Helper()
	_, waitIdle, found := strings.Cut(header, "enum "+enum+" {")
	require.True(t, found, enum)
	body, _, _ := strings.Cut(waitIdle, "}")
	// The header takes this one value from the kernel's.
	body = strings.ReplaceAll(cComment.ReplaceAllString(body, ""), "IBV_ACCESS_OPTIONAL_FIRST", "1<<20")

	want := int64(-1)
	for item := range strings.SplitSeq(strings.Trim(body, ", \t\n"), ",") {
		name, expression, explicit := strings.Cut(item, "=")
		want++
		if explicit {
			result, err := types.Eval(token.NewFileSet(), nil, token.NoPos, expression)
			require.NoError(t, err, item)
			want, _ = constant.Int64Val(result.Value)
		}
		name = strings.TrimSpace(name)
		if !slices.Contains(leftOut, name) {
			got, err := parse(name)
			require.NoError(t, err)
			require.Equal(t, want, int64(got), name)
		}
	}
}

func TestConstantsHaveTheNamesAndValuesOfVerbsH(t *testing.T) {
	raw, err := os.ReadFile("/usr/include/infiniband/verbs.h")
	require.NoError(t, err)
	header := string(raw)

	requireEnumMatchesC(t, header, "ibv_mtu", mtu.Parse)
	requireEnumMatchesC(t, header, "ibv_gid_type", gid.ParseType)
	requireEnumMatchesC(t, header, "ibv_rate", ah.ParseRate)
	requireEnumMatchesC(t, header, "ibv_qp_type", qpstate.ParseTransport, "IBV_QPT_DRIVER")
	requireEnumMatchesC(t, header, "ibv_qp_state", qpstate.ParseState, "IBV_QPS_UNKNOWN")
	requireEnumMatchesC(t, header, "ibv_mig_state", qpstate.ParseMigrationState)
	requireEnumMatchesC(t, header, "ibv_qp_attr_mask", qpstate.ParseMask)
	requireEnumMatchesC(t, header, "ibv_access_flags", qpstate.ParseAccess)
}
