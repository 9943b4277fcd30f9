//go:build !rxe && !model

package sideway_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
)

// misuse is one line of Go, and a pattern for what the compiler says of it; none if it compiles.
type misuse struct{ code, says string }

const misusePrelude = `package misuse

import (
	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

var (
	address ah.Address
	buf     sideway.Buffer
	remote  sideway.RemoteBuffer
)

func of[T any]() (v T) { return v }

func _() {
`

// missingSetters leaves out each required setter of each step in turn, and then none.
func missingSetters() (cases []misuse) {
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		for from, move := range [][2]string{{"Reset", "Init"}, {"Init", "RTR"}, {"RTR", "RTS"}} {
			rule, _ := qpstate.Lookup(transport, qpstate.State(from), qpstate.State(from+1))
			setters := slices.DeleteFunc(strings.Split(rule.Required.String(), "|"), func(s string) bool { return s == "State" })
			for _, left := range append(setters, "") {
				c := misuse{code: fmt.Sprintf("of[sideway.%v%s]().To%s(qpstate.%vTo%s()", transport, move[0], move[1], transport, move[1])}
				for _, setter := range setters {
					switch setter {
					case left:
						c.says = `cannot use .*Step\[[^\]]*qpstate\.Missing` + left + `\b`
					case "AddressVector":
						c.code += ".AddressVector(address)"
					default:
						c.code += "." + setter + "(1)"
					}
				}
				c.code += ")"
				cases = append(cases, c)
			}
		}
	}
	return cases
}

// A copy shares its work requests, but not the record of how they are linked.
func TestVetReportsACopiedBatch(t *testing.T) {
	source, kinds := "package misuse\nimport \"github.com/rdma/rdma/sideway\"\n", []string{"RCBatch", "UCBatch", "UDBatch", "Batch", "RecvBatch"}
	for _, kind := range kinds {
		source += fmt.Sprintf("func _(to, from *sideway.%s) { *to = *from }\n", kind)
	}
	file := filepath.Join(t.TempDir(), "misuse.go")
	require.NoError(t, os.WriteFile(file, []byte(source), 0o600))
	out, _ := exec.CommandContext(t.Context(), "go", "vet", "-copylocks", file).CombinedOutput()
	require.Equal(t, len(kinds), strings.Count(string(out), "assignment copies lock"), "%s", out)
}

func TestMisuseDoesNotCompile(t *testing.T) {
	cases := append(missingSetters(), []misuse{
		{"qpstate.RCToInit().QKey(1)", "has no field or method QKey"},
		{"qpstate.UDToInit().Access(0)", "has no field or method Access"},
		{"qpstate.UCToRTS().Timeout(14)", "has no field or method Timeout"},
		{"qpstate.RCToRTS().PathMTU(3)", "has no field or method PathMTU"},
		{"of[sideway.RCReset]().ToRTR(qpstate.RCToRTR())", "RCReset has no field or method ToRTR"},
		{"of[sideway.RCInit]().ToRTS(qpstate.RCToRTS())", "RCInit has no field or method ToRTS"},
		{"of[sideway.RCErr]().ToInit(qpstate.RCToInit())", "RCErr has no field or method ToInit"},
		{"of[sideway.RCReset]().ToInit(qpstate.UCToInit().Port(1).PKeyIndex(0).Access(0))", "cannot use .*UCInitStep.* as qpstate.RCInitStep"},
		{"of[sideway.RCSQD]().ToRTS(qpstate.RCRTSToRTS())", "cannot use .* as qpstate.RCSQDToRTSStep"},
		{"of[sideway.RCReset]().RecvBatch()", "has no field or method RecvBatch"},
		{"of[sideway.RCInit]().RecvBatch()", ""},
		{"of[sideway.RCInit]().Batch()", "RCInit has no field or method Batch"},
		{"of[sideway.RCRTR]().Batch()", "RCRTR has no field or method Batch"},
		{"of[sideway.RCRTS]().Batch().Read(1, buf, remote)", ""},
		{"of[sideway.UCRTS]().Batch().Read(1, buf, remote)", "UCBatch has no field or method Read"},
		{"of[sideway.UDRTS]().Batch().Read(1, buf, remote)", "UDBatch has no field or method Read"},
		{"of[sideway.UCRTS]().Batch().FetchAdd(1, buf, remote, 1)", "has no field or method FetchAdd"},
		{"of[sideway.UDRTS]().Batch().Write(1, buf, remote)", "has no field or method Write"},
		{"of[sideway.UDRTS]().Batch().Send(1, buf)", "not enough arguments"},
		{"of[sideway.RCRTS]().Batch().Send(1, make([]byte, 8))", "cannot use .* as sideway.Buffer"},
		{"_ = qpstate.RCInitStep[qpstate.Set, qpstate.Set, qpstate.Set](qpstate.RCToInit())", "cannot convert"},
		{"_ = qpstate.RCInitStep[qpstate.Set, qpstate.Set, qpstate.Set](qpstate.UCToInit().Port(1).PKeyIndex(0).Access(0))", "cannot convert"},
		{"_ = qpstate.RCSQDToRTSStep(qpstate.RCRTSToRTS())", "cannot convert"},
		{"_ = sideway.RCRTS(of[sideway.RCInit]())", "cannot convert"},
		{"_ = (*sideway.RCBatch)(of[*sideway.UCBatch]())", "cannot convert"},
	}...)

	source := misusePrelude
	for _, c := range cases {
		source += c.code + "\n"
	}
	file := filepath.Join(t.TempDir(), "misuse.go")
	require.NoError(t, os.WriteFile(file, []byte(source+"}\n"), 0o600))
	out, err := exec.CommandContext(t.Context(), "go", "build", "-gcflags=-e", file).CombinedOutput()
	require.Error(t, err)

	said := map[int]string{}
	for _, m := range regexp.MustCompile(`misuse\.go:(\d+):\d+: (.*)`).FindAllStringSubmatch(string(out), -1) {
		said[must(strconv.Atoi(m[1]))-strings.Count(misusePrelude, "\n")-1] = m[2]
	}
	require.NotEmpty(t, said, "%s", out)
	for i, c := range cases {
		if c.says == "" {
			require.Empty(t, said[i], c.code)
		} else {
			require.Regexp(t, c.says, said[i], c.code)
		}
	}
	t.Logf("%d of %d lines were refused", len(said), len(cases))
}
