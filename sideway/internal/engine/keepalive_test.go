package engine_test

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestIdlePeerIsProbedOnceInEachIdleTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		before := p.near.Calls(sidewaytest.PostSend)
		time.Sleep(21 * time.Second)
		require.Equal(t, 10, p.near.Calls(sidewaytest.PostSend)-before)
	})
}

func TestSilentPeerIsDeadAfterIdleAndTheIntervals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		start := time.Now()
		p.far.SetSilent(true)
		err := p.client.awaitEnd()
		require.ErrorIs(t, err, syscall.ETIMEDOUT)
		require.ErrorContains(t, err, "has not answered for 4s")
		require.WithinDuration(t, start.Add(4*time.Second), time.Now(), time.Millisecond)
	})
}

func TestSilentPeerIsDeadAfterEightAckTimeoutsWithASendInFlight(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		start := time.Now()
		p.far.SetSilent(true)
		p.client.locked(p.client.send)
		require.ErrorIs(t, p.client.awaitEnd(), syscall.ETIMEDOUT)
		require.WithinDuration(t, start.Add(2150*time.Millisecond), time.Now(), 10*time.Millisecond)
	})
}

func TestSilentPeerIsDeadOnIWARPThoughTCPNeverGivesUp(t *testing.T) {
	for _, sending := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p := newShapedPair(t, engine.Config{}, sidewaytest.Shape{Profile: sidewaytest.IWARP})
			time.Sleep(time.Minute)
			p.client.locked(func() { require.NoError(t, p.client.Err(), "the peer has answered the probes") })
			p.far.SetSilent(true)
			if sending {
				p.client.locked(p.client.send)
			}
			require.ErrorContains(t, p.client.awaitEnd(), "has not answered for 4s")
		})
	}
}

func TestSlowSendIsNoDeath(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		release := p.near.Hold()
		p.client.locked(p.client.send)
		time.Sleep(time.Minute)
		release()
		synctest.Wait()
		require.Equal(t, 1, p.server.count())
		p.client.locked(func() { require.NoError(t, p.client.Err()) })
	})
}

func TestDeviceThatRetriesForeverIsGivenUpOnlyWithNoSignOfLife(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		p.client.locked(p.client.PoseAsRetryingForever)
		defer p.near.Hold()()
		start := time.Now()
		p.client.locked(p.client.send)
		require.ErrorContains(t, p.client.awaitEnd(), "has not answered for 4s")
		require.WithinDuration(t, start.Add(4*time.Second), time.Now(), time.Millisecond)
	})
}

func TestIntervalInWhichWeStoodStillDoesNotCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		defer p.near.Hold()() // no probe is ever answered
		start := time.Now()
		time.Sleep(2500 * time.Millisecond)
		// After SIGSTOP, the timer fires long after it was due.
		p.client.locked(p.client.PoseAsStopped)
		require.ErrorIs(t, p.client.awaitEnd(), syscall.ETIMEDOUT)
		require.WithinDuration(t, start.Add(5*time.Second), time.Now(), time.Millisecond)
	})
}
