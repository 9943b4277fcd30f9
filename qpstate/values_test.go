package qpstate_test

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
)

func TestRNRTimersHaveTheirStandardDurations(t *testing.T) {
	microseconds := []int{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	}
	for code := range qpstate.MaxRNRTimer + 1 {
		d := time.Duration(microseconds[code]) * time.Microsecond
		require.Equal(t, d, code.Duration())
		require.Equal(t, code, qpstate.RNRTimerFor(d))
		require.Equal(t, code, qpstate.RNRTimerFor(d-1))
	}
	require.Equal(t, qpstate.RNRTimer(1), qpstate.RNRTimerFor(0), "no wait must not become the longest")
	require.Equal(t, qpstate.RNRTimer(0), qpstate.RNRTimerFor(time.Hour))
	require.Equal(t, "0 (655ms)", qpstate.RNRTimer(0).String())
	require.Equal(t, "32", qpstate.RNRTimer(32).String())
}

func TestTimeoutsRoundUp(t *testing.T) {
	require.Equal(t, 67108864*time.Nanosecond, qpstate.Timeout(14).Duration())
	for code := qpstate.Timeout(1); code <= qpstate.MaxTimeout; code++ {
		require.Equal(t, code, qpstate.TimeoutFor(code.Duration()))
		require.Equal(t, min(code+1, qpstate.MaxTimeout), qpstate.TimeoutFor(code.Duration()+1))
	}
	require.Equal(t, qpstate.Timeout(0), qpstate.TimeoutFor(0))
	require.Equal(t, qpstate.Timeout(1), qpstate.TimeoutFor(-time.Second), "a time already past must not become for ever")
	require.Equal(t, "18 (1.07s)", qpstate.Timeout(18).String())
	require.Equal(t, "200", qpstate.Timeout(200).String())
}

func TestRandomPSNsUseAll24BitsAndNoMore(t *testing.T) {
	var seen qpstate.PSN
	for range 200 {
		seen |= qpstate.RandomPSN()
	}
	require.Equal(t, qpstate.MaxPSN, seen)
}

func requireParses[T comparable](t *testing.T, parse func(string) (T, error), want T, texts ...string) {
	t.Helper()
	for _, text := range texts {
		got, err := parse(text)
		require.NoError(t, err, text)
		require.Equal(t, want, got, text)
	}
}

func TestParsersTakeOrdinarySpellings(t *testing.T) {
	requireParses(t, qpstate.ParseState, qpstate.RTS, "rts", " RTS\n", "IBV_QPS_RTS", "ib_qps_rts", "qpstate.RTS", "ready-to-send", "3")
	requireParses(t, qpstate.ParseState, qpstate.Err, "ERR", "error")
	requireParses(t, qpstate.ParseTransport, qpstate.RawPacket, "raw packet", "IBV_QPT_RAW_PACKET", "raw", "8")
	requireParses(t, qpstate.ParseTransport, qpstate.XRCSend, "xrc-send", "XRC_INI")
	requireParses(t, qpstate.ParseAccess, 0x6, "remote write, remote read", "IBV_ACCESS_REMOTE_WRITE|IBV_ACCESS_REMOTE_READ", "6")
	requireParses(t, qpstate.ParseAccess, 0, "none", "0", "")
	requireParses(t, qpstate.ParseMask, 0x31,
		"49", "0x31", "0X00000031", "049", "State|PKeyIndex|Port", "state, pkey_index, port", "STATE PKEY_INDEX PORT",
		"qpstate.MaskState|MaskPKeyIndex|0x20", "(IBV_QP_STATE | IBV_QP_PKEY_INDEX | \\\n\tIBV_QP_PORT);")
}

func TestParsersNameTheBadWordAndTheChoices(t *testing.T) {
	for _, text := range []string{"", "7", "256", "-1", "ready"} {
		_, err := qpstate.ParseState(text)
		require.ErrorContains(t, err, "use one of RESET, INIT, RTR, RTS, SQD, SQE, ERR", text)
	}
	for text, word := range map[string]string{"State|IBV_QP_PROT": "IBV_QP_PROT", "-1": "-1", "0x100000000": "0x100000000", "IBV_QP_": "IBV_QP_"} {
		_, err := qpstate.ParseMask(text)
		require.ErrorContains(t, err, `unknown Mask "`+word+`": use one of State, CurrentState`)
	}
	_, err := qpstate.ParseMask(strings.Repeat("State|", 1<<20))
	require.ErrorContains(t, err, "over the limit of 4096")
}

func TestJSONHasNamesAndTakesNumbersToo(t *testing.T) {
	edge := qpstate.Edge{From: qpstate.RTR, To: qpstate.RTS, Rule: qpstate.Rule{Required: qpstate.MaskState | qpstate.MaskSQPSN}}
	data, err := json.Marshal(edge)
	require.NoError(t, err)
	require.JSONEq(t, `{"from":"RTR","to":"RTS","required":"State|SQPSN","optional":"0"}`, string(data))

	var got qpstate.Edge
	require.NoError(t, json.Unmarshal([]byte(`{"from":2,"to":"IBV_QPS_RTS","required":65537,"optional":null}`), &got))
	require.Equal(t, edge, got)
}
