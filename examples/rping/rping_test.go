package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) {
	if os.Getenv(sideway.DeviceEnv) == "" {
		if err := os.Setenv(sideway.DeviceEnv, sideway.SoftDevice); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}

const secondPing = "ping data: rdma-ping-1: BCDEFGHIJKLMNOPQRSTUVWXYZ[\\]^_`abcdefghijklmnopqrs\n"

func host(t *testing.T) string {
	addr, err := testbed.Host(sidewaytest.Open(t))
	require.NoError(t, err)
	return addr.String()
}

func execute(ctx context.Context, out io.Writer, args ...string) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	cmd := command()
	cmd.SetArgs(args)
	cmd.SetOut(out)
	return cmd.ExecuteContext(ctx)
}

// startServer returns the server's port, and the wait for its further output and its error.
func startServer(t *testing.T, ctx context.Context, args ...string) (string, func() (string, error)) {
	return startServerBy(t, ctx, func(serve func()) { serve() }, args...)
}

// startServerBy is startServer with a function that runs the server on its goroutine.
func startServerBy(t *testing.T, ctx context.Context, run func(serve func()), args ...string) (string, func() (string, error)) {
	r, w := io.Pipe()
	go func() {
		var err error
		run(func() { err = execute(ctx, w, append([]string{"-s", "-p", "0"}, args...)...) })
		w.CloseWithError(err)
	}()
	out := bufio.NewReader(r)
	line, err := out.ReadString('\n')
	require.NoError(t, err)
	addr := netip.MustParseAddrPort(strings.TrimSpace(strings.TrimPrefix(line, "listening on ")))
	wait := sync.OnceValues(func() (string, error) {
		rest, err := io.ReadAll(out)
		return string(rest), err
	})
	go func() { _, _ = wait() }() // so that the server never blocks on its output
	return addr.String()[strings.LastIndexByte(addr.String(), ':')+1:], wait
}

func TestPingsComeBackAndTheServerEndsWithItsClient(t *testing.T) {
	port, wait := startServer(t, t.Context(), "-v")
	var out strings.Builder
	require.NoError(t, execute(t.Context(), &out, "-c", "-a", host(t), "-p", port, "-C", "3", "-vV"))
	assert.Contains(t, out.String(), secondPing)
	assert.Equal(t, 3, strings.Count(out.String(), "\n"))
	served, err := wait()
	require.NoError(t, err)
	assert.Contains(t, served, "server "+secondPing)
}

func TestPersistentServerOutlivesAWrongClient(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	port, wait := startServer(t, ctx, "-P", "-a", host(t))
	stranger, err := cm.Dial(ctx, host(t)+":"+port)
	require.NoError(t, err)
	defer stranger.Close()
	require.NoError(t, stranger.PostSend(0, sideway.Buffer{}))
	<-stranger.Done()

	for _, size := range []string{"26", "65535"} {
		require.NoError(t, execute(ctx, io.Discard, "-cV", "-a", host(t), "-I", host(t), "-p", port, "-C", "2", "-S", size))
	}
	stop()
	served, err := wait()
	require.ErrorIs(t, err, context.Canceled)
	assert.Contains(t, served, "is the peer an rping?")
}

// flaky is a listener whose first request fails.
type flaky struct {
	*cm.Listener
	failed bool
}

func (l *flaky) Next(ctx context.Context) (*cm.ID, error) {
	if !l.failed {
		l.failed = true
		return nil, errors.New("no device for this request")
	}
	return l.Listener.Next(ctx)
}

func TestPersistentServerOutlivesAFailedRequestButNotItsListener(t *testing.T) {
	l, err := cm.Listen(host(t) + ":0")
	require.NoError(t, err)
	var out strings.Builder
	served := make(chan error, 1)
	go func() {
		defer l.Close()
		served <- options{out: &out}.serveAll(t.Context(), &flaky{Listener: l})
	}()
	require.NoError(t, execute(t.Context(), io.Discard, "-cV", "-a", host(t), "-p", fmt.Sprint(l.Addr().Port()), "-C", "1"))
	require.NoError(t, l.Close())
	require.ErrorIs(t, <-served, sideway.ErrClosed)
	assert.Contains(t, out.String(), "no device for this request")
}

func TestWrongFlagsSayWhatToGive(t *testing.T) {
	for args, want := range map[string]string{
		"-v":            "either -s",
		"-sc":           "either -s",
		"-c":            "with -a",
		"-s -S 65536":   "from 26 to 65535",
		"-s --count=-1": "0 or more",
		"-s -p 70000":   "invalid port",
	} {
		assert.ErrorContains(t, execute(t.Context(), io.Discard, strings.Fields(args)...), want, args)
	}
}
