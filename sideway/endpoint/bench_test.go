package endpoint_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway/endpoint"
)

// The benchmarks run between two processes, as the C tools do.

// depth is how many large messages are posted at once.
const depth = 16

// baselines are the C tools, in the virtual machine. Each reports the ns/op of its benchmark.
var baselines = map[string]func(b *testing.B, size int){}

func compare(b *testing.B, params, tool string, size int, ours func(*testing.B)) {
	b.Run(fmt.Sprintf("size=%d/%simpl=ours", size, params), ours)
	if run := baselines[tool]; run != nil {
		b.Run(fmt.Sprintf("size=%d/%simpl=%s", size, params, tool), func(b *testing.B) { run(b, size) })
	}
}

// BenchmarkRoundTrip has as its op one message each way, from registered memory.
func BenchmarkRoundTrip(b *testing.B) {
	for _, size := range []int{64, 4096, 1 << 20} {
		compare(b, "", "fi_pingpong", size, func(b *testing.B) {
			c, ctx := startBenchmark(b, "reflect", size), b.Context()
			buf := registered(b, c.Endpoint, make([]byte, size))
			ops := []endpoint.Op{endpoint.Send(buf), endpoint.Recv(buf)}
			c.measure(b, 0, func() (err error) {
				for i := 0; i < 2*b.N && err == nil; i++ {
					_, err = c.Do(ctx, ops[i%2])
				}
				return err
			})
		})
	}
}

// BenchmarkMessageRate has as its op one message, up to the peer's Recv.
func BenchmarkMessageRate(b *testing.B) {
	for _, w := range []struct{ size, senders int }{{64, 1}, {64, 16}, {4096, 16}} {
		compare(b, fmt.Sprintf("senders=%d/", w.senders), "ib_send_bw", w.size, func(b *testing.B) {
			c, ctx, p := startBenchmark(b, "sink", w.size), b.Context(), make([]byte, w.size)
			c.measure(b, w.size, func() error {
				var g errgroup.Group
				for first := range w.senders {
					g.Go(func() (err error) {
						for i := first; i < b.N && err == nil; i += w.senders {
							err = c.Send(ctx, p)
						}
						return err
					})
				}
				if err := g.Wait(); err != nil {
					return err
				}
				_, err := c.Recv(ctx, nil)
				return err
			})
		})
	}
}

// BenchmarkBandwidth has as its op one large message, between registered buffers.
func BenchmarkBandwidth(b *testing.B) {
	for _, size := range []int{64 << 10, 1 << 20} {
		compare(b, "", "ib_read_bw", size, func(b *testing.B) {
			c := startBenchmark(b, "fetch", size)
			send := endpoint.Send(registered(b, c.Endpoint, make([]byte, size)))
			c.measure(b, size, func() error { return pipeline(b.Context(), c.Endpoint, c.queue, send, b.N) })
		})
	}
}

// BenchmarkReadBlocks has as its op one block of a vectored read of up to 1,024.
func BenchmarkReadBlocks(b *testing.B) {
	const size, count = 4096, 1024
	compare(b, "", "ib_read_bw", size, func(b *testing.B) {
		c := startBenchmark(b, "sink", size)
		into, blocks := registered(b, c.Endpoint, make([]byte, exportedSize)).MR(), make([]endpoint.Block, count)
		for i := range blocks {
			blocks[i] = endpoint.Block{Local: into.Range(i*size%exportedSize, size), Remote: c.exported.Range(i*7*size%exportedSize, size)}
		}
		c.measure(b, size, func() (err error) {
			for left := b.N; left > 0 && err == nil; left -= count {
				_, err = c.Do(b.Context(), endpoint.ReadBlocks(blocks[:min(left, count)]))
			}
			return err
		})
	})
}

// startBenchmark tells a new server the size and number of messages, and waits until it is ready.
func startBenchmark(b *testing.B, role string, size int) client {
	_, address := spawn(b, role)
	c := dialServer(b, endpoint.Config{}, address)
	order, err := binary.Append(nil, binary.BigEndian, [2]int64{int64(size), int64(b.N)})
	require.NoError(b, errors.Join(err, c.Send(b.Context(), order)))
	requireMessage(b, c.Endpoint, nil)
	b.Cleanup(func() { require.NoError(b, c.Close()) })
	return c
}

func (c client) measure(b *testing.B, size int, run func() error) {
	b.SetBytes(int64(size))
	b.ReportAllocs()
	before := endpoint.StateOf(c.Endpoint).Requests
	b.ResetTimer()
	err := run()
	b.StopTimer()
	require.NoError(b, err)
	b.ReportMetric(float64(endpoint.StateOf(c.Endpoint).Requests-before)/float64(b.N), "requests/op")
}

// pipeline runs an operation count times, with depth of them posted.
func pipeline(ctx context.Context, e *endpoint.Endpoint, q *endpoint.CompletionQueue, op endpoint.Op, count int) error {
	for i := range count + depth {
		if i >= depth {
			if done, err := q.Next(ctx); err != nil || done.Err != nil {
				return errors.Join(err, done.Err)
			}
		}
		if i < count {
			if err := e.Post(0, op); err != nil {
				return err
			}
		}
	}
	return nil
}

func init() {
	type job struct {
		*endpoint.Endpoint
		send, recv endpoint.Op
		count      int
	}
	add := func(role string, run func(context.Context, job) error) {
		roles[role] = func(ctx context.Context, e *endpoint.Endpoint) error {
			var order [2]int64
			p, err := e.RecvMessage(ctx)
			if _, bad := binary.Decode(p, binary.BigEndian, &order); err != nil || bad != nil {
				return errors.Join(err, bad)
			}
			mr, err := e.Alloc(int(order[0]))
			if err = errors.Join(err, e.Send(ctx, nil)); err != nil {
				return err
			}
			if err := run(ctx, job{e, endpoint.Send(mr.All()), endpoint.Recv(mr.All()), int(order[1])}); err != nil {
				return err
			}
			_, err = e.Recv(ctx, nil) // the end
			return err
		}
	}
	add("reflect", func(ctx context.Context, j job) (err error) {
		for i := 0; i < j.count && err == nil; i++ {
			if _, err = j.Do(ctx, j.recv); err == nil {
				_, err = j.Do(ctx, j.send)
			}
		}
		return err
	})
	add("sink", func(ctx context.Context, j job) error {
		for range j.count {
			if _, err := j.Do(ctx, j.recv); err != nil {
				return err
			}
		}
		return j.Send(ctx, nil)
	})
	add("fetch", func(ctx context.Context, j job) error { return pipeline(ctx, j.Endpoint, &childQueue, j.recv, j.count) })
}
