package perf

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
)

// recorded is a connection on which the peer has sent these bytes, and hung up.
type recorded struct {
	net.Conn
	sent io.Reader
}

func (r recorded) Read(p []byte) (int, error) { return r.sent.Read(p) }

// A plan that a server accepts is within the limits, and means the same when it is sent on.
func FuzzAClientsPlan(f *testing.F) {
	for _, test := range Tests() {
		f.Add(must(json.Marshal(message{Protocol: protocol, IWARP: true, Plan: new(planOf(test.String(), nil))})))
	}
	f.Add([]byte(`{"plan":{"test":"send_bw","sizes":[]}}`))
	f.Fuzz(func(t *testing.T, body []byte) {
		frame := append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...)
		c := control{conn: recorded{sent: bytes.NewReader(frame)}, peer: "client"}
		m, err := c.read()
		if err != nil || m.Plan == nil || m.Plan.Check() != nil {
			return
		}
		for _, size := range m.Plan.Sizes {
			require.Positive(t, size)
			require.LessOrEqual(t, int64(size)*int64(m.Plan.QPs), int64(maxMemory))
			require.Positive(t, m.Plan.signalEvery(size))
			require.LessOrEqual(t, m.Plan.signalEvery(size), m.Plan.TxDepth)
		}
		var again Plan
		require.NoError(t, json.Unmarshal(must(json.Marshal(m.Plan)), &again))
		require.Equal(t, *m.Plan, again)
	})
}
