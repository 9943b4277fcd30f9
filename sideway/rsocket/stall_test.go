//go:build unix

package rsocket_test

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/rsocket"
)

func TestOurOwnStallIsNotThePeersDeath(t *testing.T) {
	keepAlive := rsocket.KeepAlive{Idle: tick, Interval: 500 * time.Millisecond, Count: 2}
	server := startChild(t, job{Role: "echo", KeepAlive: keepAlive})
	client := dial(t, calm, server.line)
	require.NoError(t, exchange(client, []byte{1}, 1, write, io.ReadFull))
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	time.Sleep(5 * keepAlive.Interval / 2)
	require.NoError(t, server.Process.Signal(syscall.SIGCONT))
	requireEcho(t, client, 1000)
}
