package cm_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func requireRefused(t testing.TB, err error, want cm.Refusal, words string) {
	t.Helper()
	require.ErrorContains(t, err, words)
	rejected, _ := errors.AsType[*cm.RejectError](err)
	require.NotNil(t, rejected)
	assert.Equal(t, cm.RejectByPeer, rejected.Reason)
	assert.Equal(t, want, rejected.Refusal)
	assert.Equal(t, make([]byte, len(rejected.PrivateData)), rejected.PrivateData, "the program sent no data")
}

func TestListenerOutOfMemoryTellsTheDialer(t *testing.T) {
	for call, use := range map[sidewaytest.Call]func(context.Context, *cm.ID) error{
		sidewaytest.CreateQP: func(ctx context.Context, id *cm.ID) error { return id.Accept(ctx, cm.Params{}) },
		sidewaytest.RegisterMR: func(_ context.Context, id *cm.ID) error {
			_, err := id.RegisterMessages(make([]byte, 64))
			return err
		},
	} {
		f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
		server, connected := request(t, f.listener, f.resolve(t), cm.Params{})
		f.far.FailNext(call, syscall.ENOMEM)
		require.ErrorIs(t, use(patient(t), server), syscall.ENOMEM)
		require.NoError(t, server.Close())
		requireRefused(t, connected(), cm.RefusedMemory, "locked memory")
	}
}

func TestRefuseSendsTheKindOfCauseAndNotItsText(t *testing.T) {
	for _, space := range portSpaces(t) {
		cfg := cm.Config{PortSpace: space}
		l := listen(t, cfg)
		for want, why := range map[cm.Refusal]error{
			cm.RefusedBacklog: fmt.Errorf("secret: %w", cm.ErrBacklogFull),
			cm.RefusedMemory:  fmt.Errorf("secret: %w", syscall.ENOMEM),
			cm.RefusedOther:   errors.New("secret"),
		} {
			server, connected := request(t, l, resolve(t, cfg, l.Addr()), cm.Params{})
			require.NoError(t, server.Refuse(why))
			requireRefused(t, connected(), want, want.String())
			assert.NotContains(t, connected().Error(), "secret")
		}
	}
}

func TestFullBacklogTellsTheDialer(t *testing.T) {
	l, ch := listen(t, cm.Config{Backlog: 1}), newChannel(t)
	for _, id := range []*cm.ID{resolveOn(t, ch, cm.Config{}, l.Addr()), resolveOn(t, ch, cm.Config{}, l.Addr())} {
		require.NoError(t, id.StartConnect(cm.Params{}))
	}
	requireRefused(t, expect(t, ch, cm.Rejected).Err, cm.RefusedBacklog, "the listener's backlog is full")
}

func TestFailureThatWasMendedIsNoRefusal(t *testing.T) {
	l := listen(t, cm.Config{})
	server, connected := request(t, l, resolve(t, cm.Config{}, l.Addr()), cm.Params{})
	require.Error(t, server.Reject(make([]byte, cm.MaxRejectData+1)))
	require.NoError(t, server.Reject(nil))
	requireRefused(t, connected(), 0, "the peer's program refused")
}

func TestListenersErrorNamesItsAddress(t *testing.T) {
	l := listen(t, cm.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := l.Next(ctx)
	require.ErrorContains(t, err, "listen on "+l.Addr().String())
	require.NoError(t, l.Close())
	require.ErrorContains(t, l.Err(), "listen on "+l.Addr().String())
}
