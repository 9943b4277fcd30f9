package cm_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestEveryMessageArrivesAfterAnOutage(t *testing.T) {
	needsInfiniBandCM(t)
	for name, cut := range map[string]func(f fabric, on bool){
		"client silent":      func(f fabric, on bool) { f.near.SetSilent(on) },
		"server silent":      func(f fabric, on bool) { f.far.SetSilent(on) },
		"client's link down": func(f fabric, on bool) { check(f.near.SetLink(1, !on)) },
		"server's link down": func(f fabric, on bool) { check(f.far.SetLink(1, !on)) },
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
			near, far := newChannel(t), newChannel(t)
			listener := keep(far.NewID(cm.Config{Device: f.far.Device}))(t)
			require.NoError(t, listener.Bind(netip.AddrPortFrom(f.listener.Addr().Addr(), 0)))
			require.NoError(t, listener.Listen(0))
			across := func(send func() error, to *cm.Channel, want cm.EventType) cm.Event {
				t.Helper()
				cut(f, true)
				require.NoError(t, send())
				ctx, cancel := context.WithTimeout(t.Context(), 25*time.Millisecond)
				defer cancel()
				_, err := to.Next(ctx)
				require.ErrorIs(t, err, context.DeadlineExceeded, "%v came during the outage", want)
				cut(f, false)
				return expect(t, to, want)
			}
			ask := func() (client, server *cm.ID) {
				client = resolveOn(t, near, cm.Config{Device: f.near.Device}, listener.LocalAddr())
				return client, across(func() error { return client.StartConnect(cm.Params{}.QPNum(77)) }, far, cm.ConnectRequest).ID
			}

			client, server := ask()
			across(func() error { return server.StartAccept(cm.Params{}.QPNum(78)) }, near, cm.ConnectResponse)
			across(client.Establish, far, cm.Established)
			across(client.Disconnect, far, cm.Disconnected)
			expect(t, near, cm.Disconnected)

			_, server = ask()
			across(func() error { return server.Reject(nil) }, near, cm.Rejected)
		})
	}
}

func TestRequestTakenBackDuringAnOutageNeverArrives(t *testing.T) {
	needsInfiniBandCM(t)
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	id := resolveOn(t, newChannel(t), cm.Config{Device: f.near.Device}, f.listener.Addr())
	f.near.SetSilent(true)
	require.NoError(t, id.StartConnect(cm.Params{}))
	require.NoError(t, id.Close())
	f.near.SetSilent(false)

	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := f.listener.Next(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
}
