//go:build !rxe

package soft

import (
	"fmt"
	"io"
	"net"
	"net/rpc"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// writer returns a function that writes batch messages and waits for the last.
func writer(x *end, size, batch int) func() {
	list, q, done := new(driver.SendList), x.qp(), make([]driver.Completion, 1)
	for i := range batch {
		one := x.list(x.request(Request{Op: driver.OpWrite, At: hostBytes / 2, Spans: []Span{{0, size}}, Quiet: i < batch-1}))
		list.WRs, list.SGEs = append(list.WRs, one.WRs...), append(list.SGEs, one.SGEs...)
	}
	x.scramble(Span{0, size})
	return func() {
		must(q.PostSend(list))
		x.next(done, spins)
	}
}

// spins is how often a benchmark polls before it parks: about 50 µs.
const spins = 2000

// next waits for a completion, without allocating.
func (h *Host) next(done []driver.Completion, spins int) {
	for i := 0; must(h.cq.Poll(done)) == 0; i++ {
		switch {
		case i == spins:
			_ = h.cq.Arm(false)
		case i > spins:
			<-h.notified
			i = -1
		}
	}
	if done[0].Status != driver.Success {
		panic(fmt.Sprint("status ", done[0].Status))
	}
}

func BenchmarkWrite(b *testing.B) {
	b.Run("1048576/copy", func(b *testing.B) {
		from, to := pattern(Span{0, 1 << 20}), make([]byte, 1<<20)
		b.SetBytes(1 << 20)
		for b.Loop() {
			copy(to, from)
		}
	})
	for _, c := range []struct{ size, batch int }{{1 << 20, 1}, {64 << 10, 16}, {64, 1}, {64, 16}} {
		for _, where := range []string{"one-process", "two-processes"} {
			b.Run(fmt.Sprintf("%d/batch-%d/%s", c.size, c.batch, where), func(b *testing.B) {
				near := newPeer(b, Default())
				far := near
				if where == "two-processes" {
					far = startChild(b).peer
				}
				x, _ := pair(near, far, qpstate.RC)
				write := writer(x, c.size, c.batch)
				b.SetBytes(int64(c.size * c.batch))
				b.ReportAllocs()
				for b.Loop() {
					write()
				}
			})
		}
	}
}

// BenchmarkIndependentQPs shows the scaling when run with -cpu 1,2.
func BenchmarkIndependentQPs(b *testing.B) {
	writers := make(chan func(), runtime.GOMAXPROCS(0))
	for range cap(writers) {
		p := newPeer(b, Default())
		x, _ := pair(p, p, qpstate.RC)
		writers <- writer(x, 64, 16)
	}
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		for write := <-writers; pb.Next(); {
			write()
		}
	})
}

// Rally is one side of a ping-pong. It goes over TCP if Address is set.
type Rally struct {
	Request       Request
	Address       string
	Rounds, Spins int
	Serve         bool
}

// Play sends and receives Rounds messages. Over RDMA it copies each in and out, as a net.Conn must.
func (h *Host) Play(r Rally, _ *bool) error {
	message := make([]byte, r.Request.Spans[0].Len)
	if r.Address != "" {
		conn := must(net.Dial("tcp", r.Address))
		defer conn.Close()
		return playTCP(conn, message, r.Rounds, r.Serve)
	}
	q, send, done := h.qps[r.Request.Num], h.list(r.Request), make([]driver.Completion, 1)
	receive := &driver.RecvList{WRs: make([]driver.RecvWR, 1)}
	for i := range 2 * r.Rounds {
		if (i%2 == 0) == r.Serve {
			copy(h.memory, message)
			must(q.PostSend(send))
			continue
		}
		for h.next(done, r.Spins); done[0].Op != driver.DoneRecvWriteImm; {
			h.next(done, r.Spins)
		}
		must(q.PostRecv(receive))
		copy(message, h.memory[r.Request.At:])
	}
	return nil
}

func playTCP(conn net.Conn, message []byte, rounds int, serve bool) (err error) {
	for i := 0; i < 2*rounds && err == nil; i++ {
		if (i%2 == 0) == serve {
			_, err = conn.Write(message)
		} else {
			_, err = io.ReadFull(conn, message)
		}
	}
	return err
}

// BenchmarkPingPong compares a round trip between processes with one over loopback TCP.
func BenchmarkPingPong(b *testing.B) {
	for _, size := range []int{64, 64 << 10} {
		write := Request{Op: driver.OpWriteImm, At: hostBytes / 2, Spans: []Span{{0, size}}}
		finish := func(b *testing.B, other *rpc.Call) { require.NoError(b, (<-other.Done).Error) }
		b.Run(fmt.Sprintf("%d/tcp", size), func(b *testing.B) {
			listener := must(net.Listen("tcp", "127.0.0.1:0"))
			defer listener.Close()
			defer finish(b, startChild(b).client.Go("Host.Play", Rally{Request: write, Address: listener.Addr().String(), Rounds: b.N}, nil, nil))
			conn := must(listener.Accept())
			defer conn.Close()
			b.ResetTimer()
			require.NoError(b, playTCP(conn, make([]byte, size), b.N, true))
			b.StopTimer()
		})
		for _, spins := range []int{0, spins} {
			b.Run(fmt.Sprintf("%d/spins-%d", size, spins), func(b *testing.B) {
				far := startChild(b)
				x, y := pair(newPeer(b, Default()), far.peer, qpstate.RC)
				x.receiveMany(8, 0)
				y.receiveMany(8, 0)
				defer finish(b, far.client.Go("Host.Play", Rally{Request: y.request(write), Rounds: b.N, Spins: spins}, nil, nil))
				b.ResetTimer()
				require.NoError(b, x.Play(Rally{Request: x.request(write), Rounds: b.N, Spins: spins, Serve: true}, nil))
				b.StopTimer()
			})
		}
	}
}
