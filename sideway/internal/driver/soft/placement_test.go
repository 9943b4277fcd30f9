//go:build !rxe

package soft

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestAtomicWriteAndFlushFollowTheWritesBeforeThem(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		x, _ := pair(a, b, qpstate.RC)
		data := Span{0, 100_000}
		a.scramble(data)
		x.post(Request{Op: driver.OpWrite, Spans: []Span{data}, Quiet: true})
		x.post(Request{Op: driver.OpFlush, Operand: uint64(data.Len), Swap: uint64(driver.FlushToGlobal)})
		x.post(Request{Op: driver.OpAtomicWrite, At: 8, Operand: 42})
		done := a.succeed(2)
		require.Equal(t, driver.DoneFlush, done[0].Op)
		require.Equal(t, driver.DoneAtomicWrite, done[1].Op)
		want := a.read(data)
		binary.NativeEndian.PutUint64(want[8:], 42)
		require.Equal(t, want, b.read(data))
	})
}

func TestWrongAtomicWritesAndFlushesFail(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		for _, c := range []struct {
			request Request
			want    driver.Status
		}{
			{Request{Op: driver.OpAtomicWrite, At: 4}, driver.RemoteInvalidRequest},
			{Request{Op: driver.OpAtomicWrite, At: hostBytes}, driver.RemoteAccessError},
			{Request{Op: driver.OpFlush, Operand: 8}, driver.RemoteInvalidRequest},
			{Request{Op: driver.OpFlush, Operand: hostBytes + 1, Swap: uint64(driver.FlushToGlobal)}, driver.RemoteAccessError},
		} {
			x, _ := pair(a, b, qpstate.RC)
			x.post(c.request)
			a.expect(c.want)
		}
	})
}
