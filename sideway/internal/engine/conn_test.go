package engine_test

import (
	"context"
	"errors"
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/internal/throttle"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestPrivateDataTravelsBothWays(t *testing.T) {
	client, server := pair(t, engine.Config{}, engine.Config{})
	require.Equal(t, "request", string(server.Peer().PrivateData[:7]))
	require.Equal(t, "answer", string(client.Peer().PrivateData[:6]))
	require.Equal(t, client.RemoteAddr(), server.LocalAddr())
}

func TestRejectionCarriesItsData(t *testing.T) {
	ctx := enginetest.Context(t)
	l := listen(t, engine.Config{})
	var rejecting errgroup.Group
	rejecting.Go(func() error {
		c := must(openCounter(ctx, must(l.Next(ctx))))
		if c.Reject(make([]byte, cm.MaxRejectData+1)) == nil {
			return errors.New("too much data was taken")
		}
		return c.Reject([]byte("no"))
	})
	_, err := dialCounter(ctx, engine.Config{}, l)
	var rejection *cm.RejectError
	require.ErrorAs(t, err, &rejection)
	require.Equal(t, "no", string(rejection.PrivateData[:2]))
	require.NoError(t, rejecting.Wait())
	require.EqualValues(t, 1, l.Stats().Rejected)
}

func TestEveryRequestCompletesBeforeTheEnd(t *testing.T) {
	client, server := pair(t, engine.Config{}, engine.Config{})
	require.NoError(t, client.Close())
	require.ErrorIs(t, client.end, net.ErrClosed)
	require.ErrorIs(t, server.awaitEnd(), syscall.ECONNRESET)
	require.Equal(t, depth, client.flushed)
	require.Equal(t, depth, server.flushed)
}

func TestInlineLimitIsLearnedOnceForEachDevice(t *testing.T) {
	dev := newDevice(t, sidewaytest.Shape{MaxInlineData: 101})
	cfg := engine.Config{Device: dev.Device}
	pair(t, cfg, cfg)
	before := dev.Calls(sidewaytest.CreateQP)
	client, _ := pair(t, cfg, cfg)
	require.Equal(t, 2, dev.Calls(sidewaytest.CreateQP)-before, "one for each end")
	require.Equal(t, 101, client.granted.Inline)
}

func TestConnectionMakesNoCallThatItDoesNotNeed(t *testing.T) {
	t.Setenv(sidewaytest.ProfileEnv, "") // other NICs' quirks take more calls
	p := newOwnPair(t, engine.Config{})
	require.NoError(t, p.client.Close())
	require.Error(t, p.server.awaitEnd())
	require.NoError(t, p.server.Close())
	for _, dev := range []*sidewaytest.Device{p.near, p.far} {
		for call, want := range map[sidewaytest.Call]int{
			sidewaytest.AllocPD: 1, sidewaytest.CreateCQ: 1, sidewaytest.CreateQP: 1, sidewaytest.ResizeCQ: 0,
			sidewaytest.QueryQP: 0, sidewaytest.ModifyQP: 4, // INIT, RTR, RTS and ERR
		} {
			require.Equal(t, want, dev.Calls(call), call)
		}
	}
	require.Equal(t, depth, p.client.QP().Capacity().MaxSendWR, "the probe's place is within the ring")
	require.Equal(t, depth-1, p.client.granted.Sends)
}

func TestDialEndsWithItsContextWhileTheDeviceIsBusy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		near, far := newDevice(t, sidewaytest.Shape{}), newDevice(t, sidewaytest.Shape{})
		l := listen(t, engine.Config{Device: far.Device})
		for range 4 {
			go throttle.Do(t.Context(), near.Device, func() error { //nolint:errcheck // it only holds a slot
				<-t.Context().Done()
				return nil
			})
		}
		synctest.Wait()
		start := time.Now()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		_, err := dialCounter(ctx, engine.Config{Device: near.Device}, l)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Equal(t, time.Millisecond, time.Since(start))
	})
}

func TestConnectionsTakeTheCompletionVectorsInTurn(t *testing.T) {
	dev := newDevice(t, sidewaytest.Shape{Limits: sideway.Limits{CompletionVectors: 4}})
	uses := map[int]int{}
	for range 8 {
		uses[engine.NextVector(dev.Device)]++
	}
	require.Equal(t, map[int]int{0: 2, 1: 2, 2: 2, 3: 2}, uses)
}

func TestWindowFollowsTheRateAndTheLockedMemoryLimit(t *testing.T) {
	const least = 128 << 10
	for _, c := range []struct{ gbps, lockableMiB, want int }{
		{0, 0, least},
		{25, 0, least},
		{50, 0, least},
		{100, 0, 256 << 10},
		{400, 0, 1 << 20},
		{400, 32, 512 << 10},
		{400, 8, least},
		{400, 1, least},
	} {
		require.Equal(t, c.want, engine.WindowFor(least, c.gbps*1000, uint64(c.lockableMiB)<<20, c.lockableMiB > 0), "%+v", c)
	}
	require.Equal(t, least, engine.WindowFor(least, 400000, 0, true))
}
