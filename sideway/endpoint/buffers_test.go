package endpoint_test

import (
	"context"
	"errors"
	"flag"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const idleBuffers = 64 << 10

// pass sends a message, and checks that it arrives.
func pass(t testing.TB, from, to *endpoint.Endpoint, seed, size int) {
	t.Helper()
	ctx, want := enginetest.Context(t), pattern(seed, size)
	sent := start(func() error { return from.Send(ctx, want) })
	requireMessage(t, to, want)
	require.NoError(t, <-sent)
}

// warmUp passes messages until one of the size fits a frame, or frames are as large as they get.
func warmUp(t testing.TB, from, to *endpoint.Endpoint, size int) {
	t.Helper()
	for round := 0; await(t, from, isSteady).FrameSize < min(size, 32<<10); round++ {
		require.Less(t, round, 100, "the frames do not grow")
		pass(t, from, to, round, size)
	}
	await(t, to, isSteady)
}

func TestIdleEndpointLocksLittleAlsoAfterABusySpell(t *testing.T) {
	endpoint.SetShrinkAfter(t, 100*time.Millisecond)
	for _, cfg := range []endpoint.Config{{}, {Frames: 255, EagerLimit: 64 << 10}, {Frames: 4}} {
		a, b := pairOf(t, cfg, cfg)
		isIdle := func() bool { return a.Stats().LockedBytes <= idleBuffers && b.Stats().LockedBytes <= idleBuffers }
		require.Positive(t, a.Stats().LockedBytes)
		require.True(t, isIdle())
		for round := range 2 {
			for before := b.Stats().Registrations; b.Stats().Registrations == before; {
				pass(t, a, b, round, pulled)
			}
			require.Eventually(t, isIdle, enginetest.Patience, time.Millisecond)
		}
		requireAlive(t, a, b)
	}
}

func TestSendQueueIsNotRoundedUp(t *testing.T) {
	a, _ := pair(t)
	want := 128
	switch {
	case testbed.InVM() && !testbed.IWARP() && testbed.Kernel() != "6.1":
		want = 255 // Soft-RoCE keeps one entry of its ring free, and so doubles it; 6.1 reports what was asked for
	case os.Getenv(sidewaytest.ProfileEnv) == string(sidewaytest.E810):
		want = 191 // irdma adds reserved entries before it rounds up
	}
	require.Equal(t, want, endpoint.StateOf(a).SendQueue)
}

func TestBuffersMayResizeInTheMidstOfTraffic(t *testing.T) {
	endpoint.SetShrinkAfter(t, 200*time.Microsecond)
	a, b := pair(t)
	ctx, sizes := enginetest.Context(t), []int{5000, 10, eager, 10, 10, large, 10, 10, 10, 100 << 10, 10}
	var g errgroup.Group
	for _, e := range []*endpoint.Endpoint{a, b} {
		g.Go(func() (err error) {
			for i := 0; i < 10*len(sizes) && err == nil; i++ {
				err = e.Send(ctx, pattern(i, sizes[i%len(sizes)]))
				time.Sleep(time.Duration(i%7) * 100 * time.Microsecond)
			}
			return err
		})
	}
	for i := range 10 * len(sizes) {
		requireMessage(t, a, pattern(i, sizes[i%len(sizes)]))
		requireMessage(t, b, pattern(i, sizes[i%len(sizes)]))
	}
	require.NoError(t, g.Wait())
	require.NoError(t, errors.Join(a.Close(), b.Close()))
	require.Zero(t, endpoint.BudgetTaken())
}

func TestMediumMessagesNeedNoRegistrationAndNoAllocation(t *testing.T) {
	endpoint.SetShrinkAfter(t, time.Hour)
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, cfg)
	warmUp(t, a, b, large)
	before := a.Stats().Registrations + b.Stats().Registrations
	done := make([]endpoint.Completion, 1)
	for _, size := range []int{eager + 1, 64 << 10, pulled, endpoint.CopyLimit} {
		want, got := pattern(size, size), make([]byte, size)
		var failed error
		exchange := func() {
			failed = errors.Join(failed, b.Post(1, endpoint.Recv(got)), a.Send(ctx, want))
			_, err := q.Wait(ctx, done)
			failed = errors.Join(failed, err, done[0].Err)
		}
		alloctest.RequireNone(t, 20, exchange)
		require.NoError(t, failed)
		requireBytes(t, want, got)
	}
	require.Equal(t, before, a.Stats().Registrations+b.Stats().Registrations)
}

func TestMediumSendEndsOnlyWhenThePeerHasReceivedIt(t *testing.T) {
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	require.NoError(t, a.Post(1, endpoint.Send(pattern(1, eager+1))))
	await(t, b, hasRendezvous)
	requireAlive(t, b, a)
	require.Zero(t, q.Poll(make([]endpoint.Completion, 1)))
	requireMessage(t, b, pattern(1, eager+1))
	require.NoError(t, next(t, q).Err)
}

func TestBusyPeersLeaveLockedMemoryForOthers(t *testing.T) {
	const limit = 4 << 20
	endpoint.SetLockedMemoryLimit(t, limit)
	endpoint.SetShrinkAfter(t, time.Hour)
	cfg, _ := queued(endpoint.Config{})
	for seed := range 8 {
		a, b := pairOf(t, cfg, cfg)
		pass(t, a, b, seed, pulled)
		pass(t, b, a, seed, pulled)
		require.NoError(t, a.Post(1, endpoint.Send(pattern(seed, inPlace))), "which nobody receives")
		await(t, b, hasRendezvous)
		require.LessOrEqual(t, endpoint.BudgetTaken(), int64(limit/2))
	}
	require.Greater(t, endpoint.BudgetTaken(), int64(limit/4))
}

var connections = flag.Int("connections", 0, "hold so many connections at once, in place of a few")

func TestManyConnectionsHold(t *testing.T) {
	count := max(*connections, 20)
	ctx, l := t.Context(), listen(t, endpoint.Config{})
	pairs := make([][2]*endpoint.Endpoint, count)
	for i := range pairs {
		dialCtx, cancel := context.WithTimeout(ctx, enginetest.Patience)
		a, b, err := dial(dialCtx, endpoint.Config{}, l)
		cancel()
		require.NoError(t, err, "connection %d", i)
		pairs[i] = [2]*endpoint.Endpoint{closeLater(t, a), closeLater(t, b)}
	}
	for i, p := range pairs {
		pass(t, p[0], p[1], i, 100)
		pass(t, p[1], p[0], i, eager+1)
	}
	stats := l.Stats()
	require.Equal(t, count, stats.Open)
	require.LessOrEqual(t, stats.LockedBytes, int64(count*idleBuffers))
}
