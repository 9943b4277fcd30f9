//go:build rxe

package cm_test

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func withWrongKey(remote sideway.RemoteBuffer) sideway.RemoteBuffer {
	return sideway.NewRemoteBuffer(remote.Addr(), 1, remote.Key()+1)
}

func TestADisconnectThatOvertakesAnAnswerChangesNoCompletion(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE) // iWARP has no acknowledgements
	link := testbed.NewLink(t)
	near := cm.Config{Source: link.A.Addr.String(), AckTimeout: 24} // so that nothing is sent twice
	server := startChild(t, serveEnv, netip.AddrPortFrom(link.B.Addr, 0))

	// The server's next two packets are its answer and its disconnect, and only the first is delayed.
	dial := func(t *testing.T, delay string) (*cm.ID, *sideway.MR, sideway.RemoteBuffer) {
		id, remote := dialLeaver(t, near, server)
		testbed.Run(t, "tc", "qdisc", "replace", "dev", link.B.Interface, "root", "netem", "delay", delay, "reorder", "100%", "gap", "2")
		t.Cleanup(func() {
			testbed.Run(t, "tc", "qdisc", "del", "dev", link.B.Interface, "root")
		})
		return id, must(id.RegisterMessages(make([]byte, 1))), remote
	}

	t.Run("a send succeeds", func(t *testing.T) {
		cm.SetLateAnswerLimit(t, patience)
		id, mr, _ := dial(t, "300ms")
		require.NoError(t, id.PostSend(1, mr.All()))
		require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
		done, err := id.WaitSend(patient(t))
		require.NoError(t, err)
		require.EqualValues(t, 1, done.ID)
	})
	t.Run("a write with a wrong key says so", func(t *testing.T) {
		cm.SetLateAnswerLimit(t, patience)
		id, mr, remote := dial(t, "300ms")
		require.NoError(t, id.PostWrite(1, mr.All(), withWrongKey(remote)))
		require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
		_, err := id.WaitSend(patient(t))
		var failed *sideway.CompletionError
		require.ErrorAs(t, err, &failed)
		require.Equal(t, sideway.StatusRemoteAccessError, failed.Status)
	})
	t.Run("a request whose answer never comes is flushed", func(t *testing.T) {
		id, mr, remote := dial(t, "200s")
		require.NoError(t, id.PostWrite(1, mr.All(), withWrongKey(remote)))
		done, err := id.WaitSend(patient(t))
		require.ErrorIs(t, err, cm.ErrDisconnected)
		require.Equal(t, sideway.StatusFlushed, done.Status())
	})
	t.Run("the wait holds up no other id, and Disconnect ends it", func(t *testing.T) {
		cm.SetLateAnswerLimit(t, time.Hour)
		id, mr, remote := dial(t, "200s")
		require.NoError(t, id.PostWrite(1, mr.All(), withWrongKey(remote)))
		require.Eventually(t, func() bool { return id.Err() != nil }, patience, time.Millisecond)

		other, itsPeer := pair(t)
		require.NoError(t, itsPeer.Close())
		require.ErrorIs(t, awaitEnd(t, other), cm.ErrDisconnected)

		require.Equal(t, qpstate.RTS, must(id.QP().QueryState()))
		require.NoError(t, id.Disconnect())
		require.Equal(t, qpstate.Err, must(id.QP().QueryState()))
	})
}
