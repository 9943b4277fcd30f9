package cm_test

import (
	"context"
	"io"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// Each event is answered with the next step, or with any calls at all, and these run side by side.
func TestAnyCallsInAnyOrderEndCleanly(t *testing.T) {
	spaces := portSpaces(t)
	dev := sidewaytest.Open(t)
	calls := []func(*cm.ID) error{
		(*cm.ID).StartResolveRoute, (*cm.ID).Establish, (*cm.ID).Disconnect, (*cm.ID).Close,
		func(id *cm.ID) error { return id.Bind(at(0)) },
		func(id *cm.ID) error { return id.StartConnect(cm.Params{}) },
		func(id *cm.ID) error { return id.StartConnect(cm.Params{}.QPNum(99)) },
		func(id *cm.ID) error { return id.StartAccept(cm.Params{}) },
		func(id *cm.ID) error { return id.Reject(nil) },
		func(id *cm.ID) error { return id.StartJoin(group, cm.SendOnly) },
		func(id *cm.ID) error { return id.Leave(group) },
		func(id *cm.ID) error { return id.SetAckTimeout(14) },
		func(id *cm.ID) error { return id.PostSend(1, sideway.Buffer{}) },
		func(id *cm.ID) error { _, err := id.CreateQP(cm.QPConfig{}); return err },
		func(id *cm.ID) error { _, err := id.QPAttributes(qpstate.RTR); return err },
	}
	onward := map[cm.EventType]func(*cm.ID) error{
		cm.AddrResolved:    (*cm.ID).StartResolveRoute,
		cm.RouteResolved:   func(id *cm.ID) error { return id.StartConnect(cm.Params{}) },
		cm.ConnectRequest:  func(id *cm.ID) error { return id.StartAccept(cm.Params{}) },
		cm.ConnectResponse: (*cm.ID).Establish,
		cm.Established:     (*cm.ID).Close,
	}
	rapid.Check(t, func(rt *rapid.T) {
		cfg := cm.Config{Device: dev, PortSpace: rapid.SampledFrom(spaces).Draw(rt, "space")}
		script := rapid.SliceOfN(rapid.SliceOfN(rapid.IntRange(0, len(calls)-1), 0, 3), 8, 8).Draw(rt, "calls")
		ch := cm.NewChannel()
		client := must(ch.NewID(cfg))
		require.NoError(rt, client.StartResolveAddr(netip.AddrPort{}, listenOn(t, ch, cfg, 0).LocalAddr()))
		ctx, cancel := context.WithTimeout(client.Context(), patience)
		defer cancel()
		var running sync.WaitGroup
		for _, picks := range script {
			event, err := ch.Next(ctx)
			if err != nil {
				require.ErrorIs(rt, err, context.Canceled, "the client neither connected nor ended")
				break
			}
			for _, pick := range picks {
				running.Go(func() { _ = calls[pick](event.ID) })
			}
			if next := onward[event.Type]; next != nil {
				_ = next(event.ID) // one of the calls above may have come first
			}
		}
		require.NoError(rt, ch.Close())
		running.Wait()
		require.Error(rt, client.Err())
		if dev.Transport() == sideway.TransportIWARP { // where an unanswered dial is freed in the background
			require.Eventually(rt, func() bool { return len(bridge.OpenObjects(dev)) == 0 }, patience, time.Millisecond)
		}
		require.Empty(rt, bridge.OpenObjects(dev))
	})
}

func TestClosingWhatWasNeverMadeDoesNothing(t *testing.T) {
	for _, unmade := range []io.Closer{(*cm.ID)(nil), (*cm.Listener)(nil), (*cm.Channel)(nil), new(cm.ID), new(cm.Listener)} {
		require.NoError(t, unmade.Close(), "%T", unmade)
	}
}
