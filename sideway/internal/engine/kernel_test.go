//go:build rxe

package engine_test

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// allSent is the condition that nothing is in flight.
type allSent struct{ *counter }

func (c allSent) Ready() bool { return c.sending == 0 || c.end != nil }

func TestWriteThatLossSlowsDownIsNotDeadButALostOneIs(t *testing.T) {
	testbed.RequireVM(t)
	sidewaytest.Needs(t, sidewaytest.Retries) // on iWARP a write completes with no acknowledgement
	link := testbed.NewLink(t)
	l := must(engine.Listen(t.Context(), engine.Config{KeepAlive: engine.KeepAlive{Disable: true}}, netip.AddrPortFrom(link.B.Addr, 0).String()))
	defer l.Close()
	keepAlive := engine.KeepAlive{Idle: 200 * time.Millisecond, Interval: 200 * time.Millisecond, Count: 4}
	client, server := pairAt(t, engine.Config{Source: link.A.Addr.String(), AckTimeout: 14, KeepAlive: keepAlive}, l)
	const size = 1 << 20
	from, to := must(client.PD().AllocMR(size, 0)), must(server.PD().AllocMR(size, sideway.RemoteWrite))
	write := func(lossPercent float64) error {
		link.SetLoss(lossPercent)
		defer link.SetLoss(0)
		client.Lock()
		defer client.Unlock()
		start := time.Now()
		client.sending++
		client.sends.Write(0, from.Range(0, size), to.Remote())
		require.NoError(t, client.sends.Post())
		require.True(t, client.Wait(allSent{client}, enginetest.Context(t).Done()))
		t.Logf("%v%% loss: %v after %v", lossPercent, client.Err(), time.Since(start))
		return client.Err()
	}
	require.NoError(t, write(15))
	require.ErrorIs(t, write(100), syscall.ETIMEDOUT)
}
