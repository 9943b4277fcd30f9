//go:build !rxe && !model

package proptest_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

func requireJSONRoundTrip[T any](t *rapid.T, v T) {
	data, err := json.Marshal(v)
	require.NoError(t, err)
	var back T
	require.NoError(t, json.Unmarshal(data, &back), "%s", data)
	require.Equal(t, v, back, "%s", data)
}

// textProperty says that values survive String and JSON, in any letter case and with spaces around,
// and that any text which parses gives a value that does.
func textProperty[T fmt.Stringer](values *rapid.Generator[T], parse func(string) (T, error)) func(*testing.T) {
	return rapid.MakeCheck(func(t *rapid.T) {
		v := values.Draw(t, "value")
		for _, text := range []string{v.String(), strings.ToLower(v.String()), " " + strings.ToUpper(v.String()) + "\n"} {
			back, err := parse(text)
			require.NoError(t, err)
			require.Equal(t, v, back, text)
		}
		requireJSONRoundTrip(t, v)

		cut := rapid.IntRange(0, len(v.String())).Draw(t, "cut")
		other, err := parse(v.String()[:cut] + rapid.String().Draw(t, "junk"))
		if err == nil {
			requireJSONRoundTrip(t, other)
		} else {
			require.NotContains(t, err.Error(), "\n")
		}
	})
}

func TestValuesSurviveTextAndJSON(t *testing.T) {
	t.Run("MTU", textProperty(genMTU, mtu.Parse))
	t.Run("GID", textProperty(genAnyGID, gid.Parse))
	t.Run("GID type", textProperty(genGIDType, gid.ParseType))
	t.Run("Rate", textProperty(genRate, ah.ParseRate))
	t.Run("Transport", textProperty(genTransport, qpstate.ParseTransport))
	t.Run("State", textProperty(genState, qpstate.ParseState))
	t.Run("MigrationState", textProperty(genUpTo(qpstate.Migrated, qpstate.Armed), qpstate.ParseMigrationState))
	t.Run("Mask", textProperty(genUpTo[qpstate.Mask](0, 1<<32-1), qpstate.ParseMask))
	t.Run("Access", textProperty(genUpTo[qpstate.Access](0, 1<<32-1), qpstate.ParseAccess))
}

func TestMasksSurviveTheirCSpelling(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		mask := qpstate.Mask(rapid.Uint32().Draw(t, "mask"))
		back, err := qpstate.ParseMask(mask.CString())
		require.NoError(t, err)
		require.Equal(t, mask, back)
	})
}

func TestTablesAddressesAndAttributesSurviveJSON(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		requireJSONRoundTrip(t, genRoCETable.Draw(t, "table"))
		requireJSONRoundTrip(t, genAddress.Draw(t, "address"))
		all := genAttributes(genState.Draw(t, "from"), genState.Draw(t, "to")).Draw(t, "attributes")
		requireJSONRoundTrip(t, qpstate.Attributes{}.Merge(all, genSubmask(qpstate.MaskAll).Draw(t, "mask")))
	})
}

func TestGIDsSurviveNetip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g := genAnyGID.Draw(t, "gid")
		require.Equal(t, g, gid.FromAddr(g.Addr()))
	})
}

func TestRouteHeadersSurvivePutAndParse(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		header := ah.GRH{
			Type:          rapid.SampledFrom([]gid.Type{gid.IB, gid.RoCEv2}).Draw(t, "type"),
			SourceGID:     genAnyGID.Draw(t, "source"),
			DestGID:       genAnyGID.Draw(t, "dest"),
			TrafficClass:  genUpTo[ah.TrafficClass](0, 255).Draw(t, "class"),
			HopLimit:      rapid.Byte().Draw(t, "hops"),
			PayloadLength: rapid.Uint16Max(4200).Draw(t, "length"),
		}
		overIPv4 := header.Type == gid.RoCEv2 && header.SourceGID.IsIPv4() && header.DestGID.IsIPv4()
		if !overIPv4 {
			header.FlowLabel = genUpTo(0, ah.MaxFlowLabel).Draw(t, "label")
		}
		buf := make([]byte, ah.GRHLen)
		header.Put(buf)
		if overIPv4 { // a device need not clear what an earlier datagram left in front
			ah.GRH{SourceGID: genAnyGID.Draw(t, "earlier sender")}.Put(buf[:20])
		}
		back, err := ah.ParseGRH(buf)
		require.NoError(t, err)
		require.Equal(t, header, back)
	})
}
