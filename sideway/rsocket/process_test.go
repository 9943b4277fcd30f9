package rsocket_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime/metrics"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/rsocket"
)

func TestEchoByAProcessWithOneThreadToRunOn(t *testing.T) {
	server := startChild(t, job{Role: "echo"}, "GOMAXPROCS=1")
	requireEcho(t, dial(t, calm, server.line), scaled(4<<20, 500<<10))
}

func TestProcessMayExitRightAfterClose(t *testing.T) {
	const size = 200001
	server := startChild(t, job{Role: "write and exit", Size: size})
	client := dial(t, withBuffers(4*size, 0), server.line)
	require.NoError(t, server.Wait())
	requireSame(t, noise(size), must(io.ReadAll(client)))
}

func TestKilledPeerIsAnError(t *testing.T) {
	const size = 1 << 20
	server := startChild(t, job{Role: "write and stay", Size: size})
	client := dial(t, rsocket.Config{KeepAlive: rsocket.KeepAlive{Count: 20}}, server.line)
	got := readN(t, client, 1000)
	require.NoError(t, server.Process.Kill())
	rest, err := io.ReadAll(client)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	got = append(got, rest...)
	requireSame(t, noise(size)[:len(got)], got)
}

func threads() int {
	sample := []metrics.Sample{{Name: "/sched/threads/total:threads"}}
	metrics.Read(sample)
	return int(sample[0].Value.Uint64())
}

// The runtime keeps the threads that it has made, so the count shows the peak. It runs in a
// process of its own, which earlier tests have left none, and with two processors on any machine.
func TestManyConnectionsTakeFewThreads(t *testing.T) {
	count := scaled(1000, 200)
	if testbed.IWARP() { // which gives each request 5 s for its reply, and emulation is slow
		count = 50
	}
	// On the mlx5 model a doorbell can sleep in a page fault, and libmlx5's other posts then spin on
	// its lock, each on a thread. That says nothing of control calls, and the direct path has no such lock.
	report := startChild(t, job{Role: "crowd", Buffer: 8 << 10, Count: count}, "GOMAXPROCS=2", "SIDEWAY_DIRECT=1")
	t.Logf("%s extra threads", report.line)
	require.Less(t, must(strconv.Atoi(report.line)), 10)
}

func init() {
	roles["crowd"] = func(j job) {
		ctx, before := context.Background(), threads()
		l := must(j.config().Listen(ctx, j.Address))
		go func() {
			for {
				go echo(must(l.Accept())) //nolint:errcheck // the client sees a failure
			}
		}()
		clients := make([]*rsocket.Conn, j.Count)
		all := func(step func(i int) error) {
			var g errgroup.Group
			for i := range clients {
				g.Go(func() error { return step(i) })
			}
			check(g.Wait())
		}
		all(func(i int) (err error) { clients[i], err = j.config().Dial(ctx, l.Addr().String()); return err })
		all(func(i int) error {
			p := noise(100 + i)
			if err := exchange(clients[i], p, 2, write, io.ReadFull); err != nil || bytes.Equal(p, noise(100+i)) {
				return err
			}
			return errors.New("the echo is another connection's")
		})
		all(func(i int) error { return clients[i].Close() })
		fmt.Println(threads() - before)
	}
}
