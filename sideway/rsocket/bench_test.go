package rsocket_test

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
)

// The benchmarks do what rstream does, between two processes: the client writes count messages, the
// server reads each in full and then writes as many. One op is one message each way.

// workload is rounds such exchanges, on connections whose buffers all have one size.
type workload struct{ size, count, rounds, buffer int }

type implementation struct {
	name string
	run  func(*testing.B, workload)
}

// baseline is loopback TCP, or rstream in the virtual machine.
var baseline = implementation{"tcp", func(b *testing.B, w workload) { runGo(b, w, "127.0.0.1:0") }}

var ours = implementation{"ours", func(b *testing.B, w workload) { runGo(b, w, rsocket.Prefix+enginetest.Address(b)) }}

func BenchmarkStreaming(b *testing.B) {
	for _, w := range []workload{
		{size: 64, buffer: rsocket.DefaultBuffer},
		{size: 4097, buffer: rsocket.DefaultBuffer},
		{size: 64 << 10, buffer: rsocket.DefaultBuffer},
		{size: 1 << 20, buffer: rsocket.DefaultBuffer},
		{size: 1 << 20, buffer: 1 << 20}, // what rstream takes unless told otherwise
	} {
		compare(b, w, func(w *workload, ops int) { w.count, w.rounds = ops, 1 })
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, size := range []int{64, 4097, 64 << 10} {
		compare(b, workload{size: size, buffer: rsocket.DefaultBuffer}, func(w *workload, ops int) { w.count, w.rounds = 1, ops })
	}
}

func compare(b *testing.B, w workload, scale func(w *workload, ops int)) {
	for _, impl := range []implementation{ours, baseline} {
		b.Run(fmt.Sprintf("size=%d/buffer=%d/impl=%s", w.size, w.buffer, impl.name), func(b *testing.B) {
			scale(&w, b.N)
			impl.run(b, w)
		})
	}
}

func init() {
	roles["bench"] = func(j job) {
		j.serve(func(c net.Conn) {
			p := make([]byte, j.Size)
			for err := exchange(c, p[:1], 1, io.ReadFull, write); err == nil; {
				err = exchange(c, p, j.Count, io.ReadFull, write)
			}
		})
	}
}

// write has the form of io.ReadFull.
func write(c io.Reader, p []byte) (int, error) { return c.(io.Writer).Write(p) }

func exchange(c io.Reader, p []byte, count int, steps ...func(io.Reader, []byte) (int, error)) error {
	for _, step := range steps {
		for range count {
			if _, err := step(c, p); err != nil {
				return err
			}
		}
	}
	return nil
}

// runGo leaves TCP its own buffers, which grow to megabytes.
func runGo(b *testing.B, w workload, address string) {
	server := startChild(b, job{Role: "bench", Address: address, Buffer: w.buffer, Size: w.size, Count: w.count}).line
	if _, rdma := rsocket.CutPrefix(address); rdma {
		server = rsocket.Prefix + server
	}
	c := must(withBuffers(w.buffer, w.buffer).DialAuto(b.Context(), server))
	defer c.Close()
	p := make([]byte, w.size)
	check(exchange(c, p[:1], 1, write, io.ReadFull))
	b.ReportAllocs()
	b.ResetTimer()
	for range w.rounds {
		check(exchange(c, p, w.count, write, io.ReadFull))
	}
	b.StopTimer()
}
