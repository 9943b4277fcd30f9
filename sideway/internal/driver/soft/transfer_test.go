//go:build !rxe

package soft

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// split cuts n bytes at offset into up to three buffers with gaps between.
func split(offset, n int) []Span {
	spans := []Span{{offset, n / 3}, {offset + n/3 + 5, n / 2}, {offset + n/3 + n/2 + 9, n - n/3 - n/2}}
	return slices.DeleteFunc(spans, func(s Span) bool { return s.Len == 0 })
}

func (p *peer) gather(spans []Span) []byte {
	data := []byte{}
	for _, s := range spans {
		data = append(data, p.read(s)...)
	}
	return data
}

func TestMessagesOfEverySizeArriveWhole(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		const back = hostBytes / 2
		a.scramble(Span{0, 2 * ringSize})
		for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC} {
			x, y := pair(a, b, transport)
			for i, n := range []int{0, 1, 1024, 1025, maxPayload, 3*maxPayload + 1, ringSize + maxPayload + 3} {
				from := split(i+int(transport), n)
				want := a.gather(from)

				y.receive(split(7, n+2)...)
				x.post(Request{Op: driver.OpSendImm, Imm: 77, Spans: from})
				got := b.succeed(1)[0]
				require.Equal(t, driver.Outcome{Op: driver.DoneRecv, Len: uint32(n), Imm: 77, Flags: driver.HasImm, QPNum: uint32(y.Num)}, got.Outcome)
				require.Equal(t, want, b.gather(split(7, n+2))[:n])

				y.receive()
				x.post(Request{Op: driver.OpWriteImm, At: back, Spans: from})
				require.EqualValues(t, n, b.succeed(1)[0].Len)
				require.Equal(t, want, b.gather([]Span{{back, n}}))
				a.succeed(2)

				if transport == qpstate.RC {
					x.post(Request{Op: driver.OpRead, At: back, Spans: split(back, n)})
					require.EqualValues(t, n, a.succeed(1)[0].Len)
					require.Equal(t, want, a.gather(split(back, n)))
				}
			}
			require.Equal(t, x.query().SQPSN, y.query().RQPSN)
		}
	})
}

func TestPipelinedRequestsKeepTheirOrder(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		const rounds, results = 300, 1 << 20
		x, y := pair(a, b, qpstate.RC)
		a.scramble(Span{0, 8 << 10})
		for i := range rounds {
			x.post(Request{Op: driver.OpWrite, At: 64, Spans: []Span{{i, 5000}}, Quiet: true})
			x.post(Request{Op: driver.OpRead, At: 64, Spans: []Span{{results + 16*i, 8}}, Quiet: true})
			x.post(Request{Op: driver.OpFetchAdd, Operand: 1, Spans: []Span{{results + 16*i + 8, 8}}, Quiet: true})
			x.post(Request{ID: uint64(i), Op: driver.OpSend, Flags: driver.Fence, Spans: []Span{{results + 16*i, 16}}})
		}
		// Receives come late and few at a time, so the requester must go back again and again.
		for i := 0; i < rounds; i += 30 {
			y.receiveMany(30, 16, Span{results + 16*i, 16})
			b.succeed(30)
		}
		got := b.read(Span{results, 16 * rounds})
		for i, c := range a.succeed(rounds) {
			require.EqualValues(t, i, c.ID)
			require.Equal(t, a.read(Span{i, 8}), got[16*i:][:8])
			require.EqualValues(t, i, binary.NativeEndian.Uint64(got[16*i+8:]), "an atomic ran twice or never")
		}
	})
}

func TestResponderFaultsFailBothEnds(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		for name, c := range map[string]struct {
			request        Request
			sender, target driver.Status
		}{
			"wrong key":      {Request{Op: driver.OpWrite, Key: 1, Spans: []Span{word}}, driver.RemoteAccessError, driver.Flushed},
			"with immediate": {Request{Op: driver.OpWriteImm, Key: 1, Spans: []Span{word}}, driver.RemoteAccessError, driver.LocalAccessError},
			"past the end":   {Request{Op: driver.OpRead, At: hostBytes - 7, Spans: []Span{word}}, driver.RemoteAccessError, driver.Flushed},
			"before start":   {Request{Op: driver.OpWrite, At: -1, Spans: []Span{word}}, driver.RemoteAccessError, driver.Flushed},
			"misaligned":     {Request{Op: driver.OpFetchAdd, At: 4, Spans: []Span{word}}, driver.RemoteInvalidRequest, driver.Flushed},
			"short receive":  {Request{Op: driver.OpSend, Spans: []Span{{0, 3 * maxPayload}}}, driver.RemoteInvalidRequest, driver.LocalLengthError},
		} {
			t.Log(name)
			x, y := pair(a, b, qpstate.RC)
			y.receive(Span{0, 2 * maxPayload})
			x.post(Request{Op: driver.OpWrite})
			x.post(c.request)
			x.post(Request{Op: driver.OpWrite, Quiet: true})
			a.expect(driver.Success, c.sender, driver.Flushed)
			b.expect(c.target)
			require.Equal(t, qpstate.Err, x.query().State)
			require.Equal(t, qpstate.Err, y.query().State)
		}
	})
}

func TestDatagramsCarryTheirHeaderAndNeedTheQKey(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		x, y := pair(a, b, qpstate.UD)
		a.scramble(Span{0, 2048})
		y.receive(Span{0, 2048})
		x.post(Request{Op: driver.OpSend, Key: testQKey + 1, Spans: []Span{{0, 5}}})
		x.send(split(0, 1024)...)
		a.succeed(2)
		got := b.succeed(1)[0]
		require.EqualValues(t, ah.GRHLen+1024, got.Len)
		require.EqualValues(t, x.Num, got.SourceQPNum)
		require.Equal(t, a.gather(split(0, 1024)), b.read(Span{ah.GRHLen, 1024}))
		header := must(ah.ParseGRH(b.read(Span{0, ah.GRHLen})))
		require.Equal(t, []gid.GID{x.GID, y.GID}, []gid.GID{header.SourceGID, header.DestGID})
	})
}

func TestMulticastReachesEachMemberOnce(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		group := Contact{Num: qpstate.MaxQPNum, GID: gid.MustParse("239.1.2.3")}
		x, y := pair(a, b, qpstate.UD)
		x.receiveMany(4, 64, Span{0, 64})
		y.receiveMany(4, 64, Span{0, 64})
		x.post(Request{Op: driver.OpSendImm, Imm: 1, Peer: group, Quiet: true}) // before anyone has joined
		for _, e := range []*end{x, y, y} {
			call(e.peer, "Attach", (*Host).Attach, Contact{Num: e.Num, GID: group.GID})
		}
		x.post(Request{Op: driver.OpSendImm, Imm: 2, Peer: group, Quiet: true})
		x.post(Request{Op: driver.OpSendImm, Imm: 3, Quiet: true})
		got := b.succeed(2)
		require.Equal(t, []uint32{2, 3}, []uint32{got[0].Imm, got[1].Imm})
		require.EqualValues(t, 2, a.succeed(1)[0].Imm)
		require.Error(t, x.qp().Close(), "an attached QP closed")
	})
}
