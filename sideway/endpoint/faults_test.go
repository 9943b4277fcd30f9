//go:build !rxe && !model

package endpoint_test

import (
	"context"
	"errors"
	"io"
	"math"
	"net"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests make software devices of their own, so the virtual machine would add only time.

func TestDevicesOfOtherShapes(t *testing.T) {
	for name, shape := range map[string]sidewaytest.Shape{
		"no windows":     {Features: &sideway.Features{}},
		"few windows":    {Limits: sideway.Limits{MaxMW: 1}},
		"shallow queues": {Limits: sideway.Limits{MaxWR: 5, MaxSGE: 1, MaxReadAtomic: 1, MaxDestReadAtomic: 1}, MaxInlineData: 1},
		"short messages": {Ports: []sidewaytest.Port{{MaxMessageSize: 2048}}},
	} {
		t.Run(name, func(t *testing.T) {
			near, _ := onDevice(t, shape)
			far, _ := onDevice(t, shape)
			runSuite(t, near, far)
		})
	}
}

// onDevice returns a Config for a new software device, on which leaks fail the test.
func onDevice(t testing.TB, shape sidewaytest.Shape) (endpoint.Config, *sidewaytest.Device) {
	dev := sidewaytest.NewDevice(t, shape)
	sidewaytest.CheckLeaks(t, dev.Device)
	return endpoint.Config{Device: dev.Device}, dev
}

func TestDeviceThatIsTooSmallIsRefused(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{Limits: sideway.Limits{MaxWR: 3}})
	_, err := cfg.Dial(enginetest.Context(t), listen(t, cfg).Addr().String(), nil)
	require.ErrorContains(t, err, "an endpoint needs 4 and 4")
}

func TestFailedSetUpLeaksNothing(t *testing.T) {
	for _, call := range []sidewaytest.Call{sidewaytest.AllocPD, sidewaytest.CreateCQ, sidewaytest.RegisterMR, sidewaytest.ModifyQP, sidewaytest.PostRecv} {
		cfg, dev := onDevice(t, sidewaytest.Shape{})
		l := listen(t, cfg)
		dev.FailNext(call, syscall.EIO)
		_, err := cfg.Dial(enginetest.Context(t), l.Addr().String(), nil)
		require.ErrorIs(t, err, syscall.EIO, call)
	}
}

func TestMemoryThatCannotBeRegisteredIsCopied(t *testing.T) {
	ctx := enginetest.Context(t)
	near, nearDev := onDevice(t, sidewaytest.Shape{})
	far, farDev := onDevice(t, sidewaytest.Shape{})
	a, b := pairOf(t, near, far)
	target, want, got := make([]byte, inPlace), pattern(1, inPlace), make([]byte, inPlace)
	remote := export(t, b, target)
	for _, op := range []endpoint.Op{endpoint.Write(want, remote), endpoint.Read(got, remote)} {
		nearDev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
		_, err := a.Do(ctx, op)
		require.NoError(t, err)
		await(t, a, isSteady)
	}
	requireBytes(t, want, target)
	requireBytes(t, want, got)

	for _, dev := range []*sidewaytest.Device{nearDev, farDev} {
		dev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
		sent := start(func() error { return a.Send(ctx, want) })
		requireMessage(t, b, want)
		require.NoError(t, <-sent)
		await(t, a, isSteady)
	}
}

func TestRegisteredMessagesNeedNoRegistrationAndOneWindow(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	ctx := enginetest.Context(t)
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, cfg)
	from, into := registered(t, a, pattern(1, large)), registered(t, b, make([]byte, large))
	before := dev.Calls(sidewaytest.RegisterMR)
	for range 300 { // more than a window has keys
		require.NoError(t, b.Post(0, endpoint.Recv(into)))
		_, err := a.Do(ctx, endpoint.Send(from))
		require.NoError(t, err)
		require.NoError(t, next(t, q).Err)
	}
	requireBytes(t, from.Bytes(), into.Bytes())
	require.Equal(t, before, dev.Calls(sidewaytest.RegisterMR))
	require.Equal(t, 1, dev.Calls(sidewaytest.AllocMW))
}

func TestMessagesThatQueueUpArePacked(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	a, b := pairOf(t, cfg, far)
	release := dev.Hold()
	const count, perFrame = 300, (2048 - 8) / (4 + 64)
	for i := range count {
		require.NoError(t, a.Send(t.Context(), pattern(i, 64)))
	}
	release()
	for i := range count {
		requireMessage(t, b, pattern(i, 64))
	}
	require.EqualValues(t, 4+(count-4)/perFrame+1, endpoint.StateOf(a).Requests)
}

func TestNoMessageIsReceivedPastOneThatWasCutOff(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{})
	far, dev := onDevice(t, sidewaytest.Shape{})
	cfg, _ = queued(cfg)
	far, q := queued(far)
	a, b := pairOf(t, cfg, far)
	for _, size := range []int{pulled, 1, 1} {
		require.NoError(t, a.Post(1, endpoint.Send(pattern(1, size))))
	}
	await(t, b, func(s endpoint.State) bool { return s.Unexpected == 3 })
	defer dev.Hold()()
	require.NoError(t, b.Post(1, endpoint.Recv(make([]byte, pulled))))
	require.NoError(t, b.Post(2, endpoint.Recv(make([]byte, 1))))
	await(t, b, func(s endpoint.State) bool { return s.Unexpected == 1 })
	require.ErrorIs(t, a.Shutdown(canceled()), context.Canceled)
	for range 2 {
		require.ErrorIs(t, next(t, q).Err, syscall.ECONNRESET)
	}
	_, err := b.Recv(t.Context(), nil)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func TestMessagesOvertakeALongRead(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, far)
	block := endpoint.Block{Local: registered(t, a, []byte{1}), Remote: export(t, b, []byte{0})}
	blocks := make([]endpoint.Block, 5000)
	for i := range blocks {
		blocks[i] = block
	}
	room, release := endpoint.StateOf(a).DataRoom, dev.Hold()
	require.NoError(t, a.Post(1, endpoint.ReadBlocks(blocks)))
	require.NoError(t, a.Send(t.Context(), []byte("hello")))
	require.EqualValues(t, room+1, endpoint.StateOf(a).Requests)
	release()
	requireMessage(t, b, []byte("hello"))
	require.Equal(t, len(blocks), next(t, q).Len)
}

func TestKeepAliveFindsAHostThatHasDied(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{})
	far, dev := onDevice(t, sidewaytest.Shape{})
	cfg.KeepAlive = endpoint.KeepAlive{Idle: 10 * time.Millisecond, Interval: 100 * time.Millisecond}
	a, _ := pairOf(t, cfg, far)
	dev.SetSilent(true)
	_, err := a.Recv(enginetest.Context(t), nil)
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.NotErrorIs(t, err, io.EOF)
}

func TestFailedDeviceEndsEveryOperation(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	far, _ := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, far)
	require.NoError(t, a.Post(1, endpoint.Send(registered(t, a, pattern(1, large)))))
	require.NoError(t, a.Post(2, endpoint.Recv([]byte{0})))
	await(t, b, hasRendezvous)
	dev.Fail()
	for range 2 {
		require.Error(t, next(t, q).Err)
	}
	require.NoError(t, a.Close())
}

func TestSharedPDKeepsItsMemoryAndNothingOfTheEndpoints(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	pd, err := dev.AllocPD()
	require.NoError(t, err)
	pool, err := pd.AllocMR(large, endpoint.BufferAccess)
	require.NoError(t, err)
	sidewaytest.CheckLeaks(t, dev.Device)
	cfg, q := queued(endpoint.Config{PD: pd, Device: dev.Device, Linger: new(time.Duration(0))})
	for range 2 {
		a, b := pairOf(t, cfg, cfg)
		require.Same(t, pd, a.PD())
		own := registered(t, a, []byte{1})
		require.NoError(t, a.Post(1, endpoint.Send(pool.All())))
		await(t, b, hasRendezvous)
		require.NoError(t, a.Close())
		require.Error(t, next(t, q).Err)
		require.ErrorIs(t, own.Err(), net.ErrClosed)
	}
	require.NoError(t, pool.Close(), "no window may be left on it")
}

func TestNothingIsPostedBehindARefusedBatch(t *testing.T) {
	for name, refuse := range map[string]func(*sidewaytest.Device, *sideway.MR){
		"by the device":   func(dev *sidewaytest.Device, _ *sideway.MR) { dev.FailNext(sidewaytest.PostSend, syscall.EIO) },
		"for a closed MR": func(_ *sidewaytest.Device, mr *sideway.MR) { require.NoError(t, mr.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			near, dev := onDevice(t, sidewaytest.Shape{})
			far, _ := onDevice(t, sidewaytest.Shape{})
			near.Frames, near.EagerLimit, far.Frames = 255, 64, 255
			near, q := queued(near)
			a, b := pairOf(t, near, far)
			const sends, read = 100, 1000
			fillers := endpoint.StateOf(a).DataRoom
			filler := endpoint.Block{Local: registered(t, a, []byte{1}), Remote: export(t, b, []byte{0})}
			remote, other := export(t, b, pattern(1, 100)), registered(t, a, []byte{0})
			release := dev.Hold()
			require.NoError(t, a.Post(read+1, endpoint.WriteBlocks(slices.Repeat([]endpoint.Block{filler}, fillers))))
			require.NoError(t, a.Post(read, endpoint.Read(registered(t, a, make([]byte, 100)), remote)))
			require.NoError(t, a.Post(read+2, endpoint.Read(other, remote)))
			for i := range sends {
				require.NoError(t, a.Post(uint64(i), endpoint.Send(pattern(i, 64))))
			}
			refuse(dev, other.MR())
			release()
			for range sends + 3 {
				if c := next(t, q); c.ID == read {
					require.Error(t, c.Err, "the read was never posted")
				}
			}
			for i := 0; ; i++ {
				p, err := b.RecvMessage(enginetest.Context(t))
				if err != nil {
					require.ErrorIs(t, err, syscall.ECONNRESET)
					return
				}
				requireBytes(t, pattern(i, 64), p)
			}
		})
	}
}

func TestReadInFlightStandsInForTheKeepAlivesProbe(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries) // without them the keepalive itself must give up on the read
	synctest.Test(t, func(t *testing.T) {
		near, dev := onDevice(t, sidewaytest.Shape{})
		far, _ := onDevice(t, sidewaytest.Shape{})
		far.KeepAlive.Disable = true
		near, q := queued(near)
		a, b := pairOf(t, near, far)
		remote := export(t, b, []byte{1})
		release := dev.Hold()
		require.NoError(t, a.Post(1, endpoint.Read([]byte{0}, remote)))
		posts := dev.Calls(sidewaytest.PostSend)
		time.Sleep(30 * time.Second)
		require.Equal(t, posts, dev.Calls(sidewaytest.PostSend))
		release()
		require.NoError(t, next(t, q).Err)
	})
}

func TestWritesWhoseNoticesWaitHoldUpNoOtherTransfer(t *testing.T) {
	const credits, sendBuffers = 256, 16
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	remote := export(t, b, []byte{0})
	for id := range uint64(credits + sendBuffers + 1) {
		require.NoError(t, a.Post(id, endpoint.Write([]byte{1}, remote).Notify(id)))
	}
	for range credits {
		require.NoError(t, next(t, q).Err)
	}
	requireAlive(t, b, a)
}

func TestListenerThatIsOutOfLockedMemoryTellsTheDialer(t *testing.T) {
	ctx := enginetest.Context(t)
	near, _ := onDevice(t, sidewaytest.Shape{})
	far, dev := onDevice(t, sidewaytest.Shape{})
	l := listen(t, far)
	for name, accept := range map[string]func() error{
		"Accept": func() error { _, err := l.Accept(ctx); return err },
		"Next": func() error {
			e := request(t, l)
			return errors.Join(e.Accept(ctx, nil), e.Close())
		},
	} {
		dev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
		dialed := start(func() error { _, err := near.Dial(ctx, l.Addr().String(), nil); return err })
		require.ErrorIs(t, accept(), syscall.ENOMEM, name)
		err := <-dialed
		require.ErrorIs(t, err, syscall.ECONNREFUSED, name)
		require.ErrorContains(t, err, "memory", name)
		require.NoError(t, l.Err())
	}
	require.EqualValues(t, 2, l.Stats().RefusedResources)
}

func TestInlineLimitIsLearnedOnceForADevice(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{MaxInlineData: 101})
	pairOf(t, cfg, cfg)
	before := dev.Calls(sidewaytest.CreateQP)
	a, b := pairOf(t, cfg, cfg)
	require.Equal(t, before+2, dev.Calls(sidewaytest.CreateQP))
	requireAlive(t, a, b)
}

func TestGrantWithAWindowAllocatesNothing(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	cfg, _ := onDevice(t, sidewaytest.Shape{Lenient: true})
	a, _ := pairOf(t, cfg, cfg)
	ctx, block := enginetest.Context(t), registered(t, a, []byte{1})
	var failed error
	alloctest.RequireNone(t, 100, func() {
		g, err := a.Grant(ctx, block, sideway.RemoteRead)
		failed = errors.Join(failed, err, g.Revoke())
	})
	require.NoError(t, failed)
}

func TestGrantIsARegistrationWhereThereAreNoWindows(t *testing.T) {
	cfg, _ := onDevice(t, sidewaytest.Shape{Features: &sideway.Features{}})
	a, b := pairOf(t, cfg, cfg)
	g, got := grant(t, b, registered(t, b, []byte{7}), sideway.RemoteRead), []byte{0}
	require.NoError(t, a.Read(enginetest.Context(t), got, g.Remote()))
	require.EqualValues(t, 7, got[0])
	require.NoError(t, g.Revoke())
	requireUnreachable(t, a, g.Remote(), "revoked")
}

func TestGrantWhoseContextEndsLeavesNoKey(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	synctest.Test(t, func(t *testing.T) {
		cfg, dev := onDevice(t, sidewaytest.Shape{})
		a, b := pairOf(t, cfg, cfg)
		block := registered(t, a, []byte{1})
		time.AfterFunc(2*deadline, dev.Hold())
		ctx, cancel := context.WithTimeout(t.Context(), deadline)
		defer cancel()
		_, err := a.Grant(ctx, block, sideway.RemoteRead)
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NoError(t, b.Read(t.Context(), []byte{0}, grant(t, a, block, sideway.RemoteRead).Remote()))
		require.Equal(t, 1, dev.Calls(sidewaytest.AllocMW), "the window was free again")
	})
}

func TestRangeAboveTheLongestBindIsRegistered(t *testing.T) {
	cfg, dev := onDevice(t, sidewaytest.Shape{})
	cfg, q := queued(cfg)
	a, b := pairOf(t, cfg, cfg)
	endpoint.SetMaxBind(a, inPlace-1)
	buf := registered(t, a, pattern(1, inPlace))
	require.NoError(t, a.Post(1, endpoint.Send(buf)))
	requireMessage(t, b, buf.Bytes())
	require.NoError(t, next(t, q).Err)
	require.NoError(t, b.Read(enginetest.Context(t), []byte{0}, grant(t, a, buf, sideway.RemoteRead).Remote()))
	require.Zero(t, dev.Calls(sidewaytest.AllocMW))

	cfg, _ = onDevice(t, sidewaytest.Shape{Profile: sidewaytest.ConnectX})
	a, _ = pairOf(t, cfg, cfg)
	require.EqualValues(t, min(2<<30, math.MaxInt), endpoint.SetMaxBind(a, 0))
}

func TestRetiredWindowsAreBounded(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Windows)
	endpoint.SetMaxRetiredWindows(t, 2)
	cfg, dev := onDevice(t, sidewaytest.Shape{Limits: sideway.Limits{MaxMW: 4}})
	a, _ := pairOf(t, cfg, cfg)
	block := registered(t, a, []byte{1})
	before := dev.Calls(sidewaytest.RegisterMR)
	for range 8 * 255 {
		require.NoError(t, grant(t, a, block, sideway.RemoteRead).Revoke())
	}
	require.Equal(t, 8, dev.Calls(sidewaytest.AllocMW))
	require.Equal(t, before, dev.Calls(sidewaytest.RegisterMR))
}

func TestLongReadOnIWARPIsRegisteredOnce(t *testing.T) {
	near, dev := onDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	far, _ := onDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	a, b := pairOf(t, near, far)
	want, got := pattern(1, inPlace), make([]byte, inPlace)
	remote := export(t, b, want)
	before := dev.Calls(sidewaytest.RegisterMR)
	require.NoError(t, a.Read(enginetest.Context(t), got, remote))
	requireBytes(t, want, got)
	require.Equal(t, before+1, dev.Calls(sidewaytest.RegisterMR))
}
