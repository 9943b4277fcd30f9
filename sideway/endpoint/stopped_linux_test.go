package endpoint_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

// The send returns while the peer is still stopped, and not because the connection has broken.
func TestDeadlineHoldsWhileThePeersProcessIsStopped(t *testing.T) {
	endpoint.SetAnswerGrace(t, endpoint.UsualAnswerGrace)
	peer, address := spawn(t, "echo")
	c := dialServer(t, endpoint.Config{}, address)
	require.NoError(t, c.Send(enginetest.Context(t), nil))
	requireMessage(t, c.Endpoint, nil)
	require.NoError(t, peer.Process.Signal(unix.SIGSTOP))
	require.NoError(t, unix.Waitid(unix.P_PID, peer.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	mine := pattern(1, large)
	require.ErrorIs(t, c.Send(ctx, mine), endpoint.ErrUnconfirmed)
	require.NoError(t, c.Err())
	clear(mine)

	// The peer has the message unchanged, or not at all.
	require.NoError(t, peer.Process.Signal(unix.SIGCONT))
	require.NoError(t, c.Send(enginetest.Context(t), []byte("next")))
	got, err := c.RecvMessage(enginetest.Context(t))
	require.NoError(t, err)
	if string(got) != "next" {
		requireBytes(t, pattern(1, large), got)
		requireMessage(t, c.Endpoint, []byte("next"))
	}
	require.NoError(t, c.Shutdown(enginetest.Context(t)))
	require.NoError(t, peer.Wait())
}
