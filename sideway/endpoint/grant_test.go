package endpoint_test

import (
	"errors"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

func grant(t testing.TB, e *endpoint.Endpoint, buf sideway.Buffer, access sideway.Access) endpoint.Grant {
	t.Helper()
	g, err := e.Grant(enginetest.Context(t), buf, access)
	require.NoError(t, err)
	return g
}

func TestGrantOpensItsRangeWithItsRightsAndNoMore(t *testing.T) {
	ctx := enginetest.Context(t)
	for name, overstep := range map[string]func(sideway.RemoteBuffer) endpoint.Op{
		"before it": func(r sideway.RemoteBuffer) endpoint.Op {
			return endpoint.Read([]byte{0}, sideway.NewRemoteBuffer(r.Addr()-1, 1, r.Key()))
		},
		"behind it": func(r sideway.RemoteBuffer) endpoint.Op {
			return endpoint.Read([]byte{0}, sideway.NewRemoteBuffer(r.Addr()+uint64(r.Len()), 1, r.Key()))
		},
		"a write": func(r sideway.RemoteBuffer) endpoint.Op { return endpoint.Write([]byte{0}, r) },
	} {
		a, b := pair(t)
		pool := whole(t, b, pattern(1, 4096)).MR()
		readable, writable := grant(t, b, pool.Range(100, 50), sideway.RemoteRead), grant(t, b, pool.Range(200, 2), sideway.RemoteWrite)
		got := make([]byte, 50)
		require.NoError(t, a.Read(ctx, got, readable.Remote()))
		require.NoError(t, a.Write(ctx, []byte("hi"), writable.Remote()))
		require.NoError(t, writable.Revoke())
		requireBytes(t, pool.Bytes()[100:150], got)
		require.Equal(t, "hi", string(pool.Bytes()[200:202]))

		_, err := a.Do(ctx, overstep(readable.Remote()))
		requireRefused(t, a, err, name)
		require.NoError(t, readable.Revoke(), "on a broken connection")
		require.NoError(t, pool.Close())
	}
}

func TestRevokedGrantStaysDeadWhenItsWindowRunsOutOfKeys(t *testing.T) {
	a, b := pair(t)
	block := registered(t, b, []byte{1})
	first := grant(t, b, block, sideway.RemoteRead)
	require.NoError(t, first.Revoke())
	seen := map[sideway.RKey]bool{first.Remote().Key(): true}
	before := b.Stats().Registrations
	for range 600 {
		g := grant(t, b, block, sideway.RemoteRead)
		require.False(t, seen[g.Remote().Key()], "grant %d has the key of an earlier one", len(seen))
		seen[g.Remote().Key()] = true
		require.NoError(t, g.Revoke())
	}
	if endpoint.HasWindows(b) {
		require.Equal(t, before, b.Stats().Registrations)
	}

	last := grant(t, b, block, sideway.RemoteRead)
	require.NoError(t, first.Revoke(), "which must not touch a later grant")
	require.NoError(t, a.Read(enginetest.Context(t), []byte{0}, last.Remote()))
	requireUnreachable(t, a, first.Remote(), "the first grant")
}

func TestKeyOfAClosedExportStaysDeadWhenItsMemoryIsExportedAgain(t *testing.T) {
	a, b := pair(t)
	pooled := []byte{1}
	first, err := b.Export(pooled, sideway.RemoteRead)
	require.NoError(t, errors.Join(err, first.Close()))
	second, err := b.Export(pooled, sideway.RemoteRead)
	require.NoError(t, err)
	require.NoError(t, a.Read(enginetest.Context(t), []byte{0}, second.Remote()))
	requireUnreachable(t, a, first.Remote(), "the first export")
}

func TestGrantsMayComeAndGoOnManyGoroutines(t *testing.T) {
	const goroutines, rounds = 150, 3 // more than the send queue holds
	ctx := enginetest.Context(t)
	a, b := pair(t)
	pool := whole(t, b, pattern(1, goroutines)).MR()
	var group errgroup.Group
	for i := range goroutines {
		group.Go(func() error {
			for range rounds {
				g, err := b.Grant(ctx, pool.Range(i, 1), sideway.RemoteRead)
				if err != nil {
					return err
				}
				got := []byte{0}
				err = a.Read(ctx, got, g.Remote())
				if got[0] != pool.Bytes()[i] {
					err = errors.Join(err, errors.New("a wrong byte was read"))
				}
				again := start(g.Revoke)
				if err := errors.Join(err, g.Revoke(), <-again); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
}

func TestWrongGrantsAreRefusedAndTheConnectionGoesOn(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pair(t)
	block, closed := registered(t, a, []byte{1}), registered(t, a, []byte{1})
	late := grant(t, a, closed, sideway.RemoteRead)
	require.NoError(t, closed.MR().Close())
	require.NoError(t, late.Revoke())
	require.NoError(t, endpoint.Grant{}.Revoke())
	readOnly, err := a.Export([]byte{1}, sideway.RemoteRead)
	require.NoError(t, err)
	for want, buf := range map[string]sideway.Buffer{
		"empty": {}, "closed": closed, "outside its MR": block.MR().Range(0, 99),
		"another PD": registered(t, b, []byte{1}), "lacks LocalWrite": readOnly.All(),
	} {
		_, err := a.Grant(ctx, buf, sideway.RemoteWrite)
		require.ErrorContains(t, err, want)
	}
	_, err = a.Grant(ctx, block, sideway.LocalWrite)
	require.ErrorContains(t, err, "give RemoteRead")
	requireAlive(t, a, b)

	open := grant(t, a, block, sideway.RemoteRead)
	require.NoError(t, a.Close())
	require.NoError(t, open.Revoke())
	_, err = a.Grant(ctx, block, sideway.RemoteRead)
	require.ErrorIs(t, err, net.ErrClosed)
}
