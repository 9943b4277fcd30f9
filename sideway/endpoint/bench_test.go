package endpoint_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
)

// The benchmarks run between two processes, as the C tools do.

// baselines are the C tools, in the virtual machine. Each reports the ns/op of its benchmark.
var baselines = map[string]func(b *testing.B, size int){}

func compare(b *testing.B, tool string, size int, ours func(*testing.B)) {
	b.Run(fmt.Sprintf("size=%d/impl=ours", size), ours)
	if run := baselines[tool]; run != nil {
		b.Run(fmt.Sprintf("size=%d/impl=%s", size, tool), func(b *testing.B) { run(b, size) })
	}
}

// BenchmarkRoundTrip has as its op one message each way, from registered memory.
func BenchmarkRoundTrip(b *testing.B) {
	for _, size := range []int{64, 4096, 1 << 20} {
		compare(b, "fi_pingpong", size, func(b *testing.B) {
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
}
