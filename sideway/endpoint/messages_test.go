package endpoint_test

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"io"
	"net"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var huge = flag.Bool("huge", false, "send a message of the default limit, which takes 2 GiB of memory")

func TestMessageOfTheLimitArrives(t *testing.T) {
	cfg := endpoint.Config{MaxMessageSize: 1 << 20}
	if *huge {
		cfg.MaxMessageSize = 0
	}
	a, b := pairOf(t, cfg, cfg)
	want := pattern(1, a.MaxMessageSize())
	sent := start(func() error { return a.Send(enginetest.Context(t), want) })
	requireMessage(t, b, want)
	require.NoError(t, <-sent)
}

func TestSmallMessagesAllocateNothing(t *testing.T) {
	ctx := enginetest.Context(t)
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, cfg)
	p, done := make([]byte, 64), make([]endpoint.Completion, 1)
	var failed error
	exchange := func() {
		failed = errors.Join(failed, a.Send(ctx, p))
		_, err := b.Recv(ctx, p)
		failed = errors.Join(failed, err, a.Post(1, endpoint.Recv(p)), b.Post(2, endpoint.Send(p)))
		for range 2 {
			_, err := q.Wait(ctx, done)
			failed = errors.Join(failed, err, done[0].Err)
		}
	}
	alloctest.RequireNone(t, 200, exchange)
	require.NoError(t, failed)
}

func TestCreditsRideOnTheMessagesOfARally(t *testing.T) {
	const rounds = 100
	for _, frames := range []int{4, 5, 6, 7, 16, 255} {
		ctx, cfg, p := enginetest.Context(t), endpoint.Config{Frames: frames, EagerLimit: 64}, make([]byte, 8)
		a, b := pairOf(t, cfg, cfg)
		echoed := start(func() (err error) {
			for i, p := 0, make([]byte, len(p)); i < rounds && err == nil; i++ {
				if _, err = b.Recv(ctx, p); err == nil {
					err = b.Send(ctx, p)
				}
			}
			return err
		})
		for i := range rounds {
			require.NoError(t, a.Send(ctx, pattern(i, len(p))))
			_, err := a.Recv(ctx, p)
			require.NoError(t, err)
			require.Equal(t, pattern(i, len(p)), p)
		}
		require.NoError(t, <-echoed)
		require.EqualValues(t, rounds, endpoint.StateOf(a).Requests, "with %d frames", frames)
		require.EqualValues(t, rounds, endpoint.StateOf(b).Requests, "with %d frames", frames)
	}
}

func TestFloodsBothWaysStopAtTheReceiveBufferAndHoldUpNoControl(t *testing.T) {
	const window, size, count = 8 << 10, 1020, 40
	ctx := enginetest.Context(t)
	var sends endpoint.Counter
	cfg := endpoint.Config{EagerLimit: 1024, RecvBuffer: window, Frames: 4, Bindings: endpoint.Bindings{Sends: &sends}}
	a, b := pairOf(t, cfg, cfg)
	ends := []*endpoint.Endpoint{a, b}
	for i := range count {
		for _, e := range ends {
			require.NoError(t, e.Post(0, endpoint.Send(pattern(i, size))))
		}
	}
	for i, e := range ends {
		await(t, e, func(s endpoint.State) bool { return s.Unexpected == window/(size+4) })
		_, err := ends[1-i].Do(ctx, endpoint.Write([]byte{1}, export(t, e, []byte{0})).Notify(7))
		require.NoError(t, err)
		value, err := e.RecvNotice(ctx)
		require.NoError(t, err)
		require.EqualValues(t, 7, value)
	}
	sent, _ := sends.Value()
	require.EqualValues(t, 2*window/(size+4), sent)
	for _, e := range ends {
		for i := range count {
			requireMessage(t, e, pattern(i, size))
		}
	}
	require.NoError(t, sends.Wait(ctx, 2*count))
}

func TestManyGoroutinesShareAnEndpoint(t *testing.T) {
	const senders, count = 16, 100
	ctx := enginetest.Context(t)
	a, b := pair(t)
	var g errgroup.Group
	for _, e := range []*endpoint.Endpoint{a, b} {
		for sender := range senders {
			g.Go(func() (err error) {
				for i := 0; i < count && err == nil; i++ {
					size := 64
					if i == sender*5 {
						size = eager + 1
					}
					err = e.Send(ctx, append([]byte{byte(sender), byte(i)}, make([]byte, size)...))
				}
				return err
			})
		}
		g.Go(func() error {
			var expected [senders]byte
			p := make([]byte, large)
			for range senders * count {
				if _, err := e.Recv(ctx, p); err != nil || p[1] != expected[p[0]] {
					return errors.Join(err, errors.New("a sender's messages are out of order"))
				}
				expected[p[0]]++
			}
			return nil
		})
	}
	require.NoError(t, g.Wait())
}

func TestMoreLargeMessagesThanSlotsWaitTheirTurn(t *testing.T) {
	cfg, q := queued(endpoint.Config{EagerLimit: 64})
	a, b := pairOf(t, cfg, endpoint.Config{})
	for i := range 70 {
		require.NoError(t, a.Post(0, endpoint.Send(pattern(i, 65))))
	}
	await(t, b, func(s endpoint.State) bool { return len(s.Rendezvous) == 64 })
	for i := range 70 {
		requireMessage(t, b, pattern(i, 65))
		require.NoError(t, next(t, q).Err)
	}
}

func TestNoticesAreBoundedAndKeepTheirOrder(t *testing.T) {
	ctx := enginetest.Context(t)
	var writes endpoint.Counter
	cfg, q := queued(endpoint.Config{})
	a, b := pairOf(t, endpoint.Config{Bindings: endpoint.Bindings{Writes: &writes}}, cfg)
	for i := range uint64(300) {
		require.NoError(t, a.Post(i, endpoint.WriteBlocks(nil).Notify(i)))
	}
	require.NoError(t, writes.Wait(ctx, 256))
	requireAlive(t, a, b)
	require.True(t, a.Cancel(299))
	succeeded, failed := writes.Value()
	require.Equal(t, [2]uint64{256, 1}, [2]uint64{succeeded, failed})
	for i := range uint64(299) {
		require.NoError(t, b.Post(i, endpoint.RecvNotice()))
		require.Equal(t, i, next(t, q).Notice)
	}
	require.ErrorIs(t, writes.Wait(ctx, 300), context.Canceled)
	writes.Reset()
	require.NoError(t, writes.Wait(ctx, 0))
	require.ErrorIs(t, writes.Wait(canceled(), 1), context.Canceled)
}

func TestCountersCountEachKind(t *testing.T) {
	ctx := enginetest.Context(t)
	var sends, recvs, reads, writes endpoint.Counter
	cfg := endpoint.Config{Bindings: endpoint.Bindings{Sends: &sends, Recvs: &recvs, Reads: &reads, Writes: &writes}}
	a, b := pairOf(t, cfg, cfg)
	remote := export(t, b, []byte{0})
	waited := start(func() error { return reads.Wait(ctx, 3) })
	requireAlive(t, a, b)
	require.NoError(t, b.Send(ctx, nil))
	require.NoError(t, a.Write(ctx, []byte{1}, remote))
	for range 4 {
		require.NoError(t, a.Post(0, endpoint.Read([]byte{0}, remote)))
	}
	require.NoError(t, <-waited)
	for counter, want := range map[*endpoint.Counter]uint64{&sends: 3, &recvs: 2, &reads: 4, &writes: 1} {
		require.NoError(t, counter.Wait(ctx, want))
		got, _ := counter.Value()
		require.Equal(t, want, got)
	}
}

func TestCanceledCallsLoseAndDeliverNothing(t *testing.T) {
	a, b := pair(t)
	ctx, cancel := context.WithCancel(t.Context())
	sent := start(func() error { return a.Send(ctx, pattern(1, large)) })
	received := start(func() error { _, err := a.Recv(ctx, nil); return err })
	await(t, b, hasRendezvous)
	await(t, a, hasReceive)
	cancel()
	require.ErrorIs(t, <-sent, context.Canceled)
	require.ErrorIs(t, <-received, context.Canceled)
	require.ErrorIs(t, a.Send(ctx, nil), context.Canceled)
	requireAlive(t, a, b)
	requireAlive(t, b, a)
}

func TestDeadlinesThatRaceWithMessagesLoseNone(t *testing.T) {
	const count = 40
	a, b := pairOf(t, endpoint.Config{EagerLimit: 64}, endpoint.Config{})
	insist := func(call func(context.Context) error) error {
		for wait := time.Microsecond; ; wait += wait / 2 {
			ctx, cancel := context.WithTimeout(t.Context(), wait)
			err := call(ctx)
			if cancel(); !errors.Is(err, context.DeadlineExceeded) || wait > enginetest.Patience {
				return err
			}
		}
	}
	sent := start(func() (err error) {
		for i := 0; i < count && err == nil; i++ {
			err = insist(func(ctx context.Context) error { return a.Send(ctx, pattern(i, 63+i%4)) })
		}
		return err
	})
	for i := range count {
		var got []byte
		require.NoError(t, insist(func(ctx context.Context) (err error) { got, err = b.RecvMessage(ctx); return err }))
		requireBytes(t, pattern(i, 63+i%4), got)
	}
	require.NoError(t, <-sent)
}

func TestWrongOperationsAreRefusedAndTheConnectionGoesOn(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pairOf(t, endpoint.Config{}, endpoint.Config{MaxMessageSize: large})
	require.Equal(t, large, a.MaxMessageSize())
	require.ErrorIs(t, a.Send(ctx, make([]byte, large+1)), endpoint.ErrTooLarge)

	remote, buf, closed := export(t, b, make([]byte, 8)), registered(t, a, make([]byte, 9)), registered(t, a, []byte{0})
	require.NoError(t, closed.MR().Close())
	readOnly, err := a.Export(make([]byte, 8), sideway.RemoteRead)
	require.NoError(t, err)
	unchecked, err := a.PD().RegisterUncheckedMR(unsafe.Pointer(&buf.Bytes()[0]), 8, sideway.LocalWrite)
	require.NoError(t, err)
	for want, op := range map[string]endpoint.Op{
		"zero value":           {},
		"only a read or":       endpoint.Send([]byte{}).Notify(1),
		"another PD":           endpoint.Send(registered(t, b, []byte{0})),
		"closed":               endpoint.Send(closed),
		"outside its MR":       endpoint.Recv(buf.MR().Range(5, 100)),
		"lacks LocalWrite":     endpoint.Recv(readOnly.All()),
		"CPU can reach":        endpoint.Send(unchecked.All()),
		"remote buffer only 8": endpoint.Write(buf, remote),
		"remote range":         endpoint.Read([]byte{}, remote.Range(9, 1)),
		"block 1":              endpoint.ReadBlocks([]endpoint.Block{{}, {Local: buf, Remote: remote}}),
	} {
		_, err := a.Do(ctx, op)
		require.ErrorContains(t, err, want)
	}
	_, err = a.Export([]byte{0}, sideway.LocalWrite)
	require.ErrorContains(t, err, "give RemoteRead")
	_, err = a.Do(ctx, endpoint.Write(unchecked.All(), remote))
	require.NoError(t, err)
	requireAlive(t, a, b)
}

func TestPeerReachesOnlyWhatWasExportedToIt(t *testing.T) {
	ctx, l := enginetest.Context(t), listen(t, endpoint.Config{})
	connect := func() (a, b *endpoint.Endpoint) {
		a, b, err := dial(ctx, endpoint.Config{}, l)
		require.NoError(t, err)
		return closeLater(t, a), closeLater(t, b)
	}
	for name, key := range map[string]func(b *endpoint.Endpoint) sideway.RemoteBuffer{
		"registered only": func(b *endpoint.Endpoint) sideway.RemoteBuffer { return registered(t, b, []byte{1}).MR().Remote() },
		"another peer's": func(*endpoint.Endpoint) sideway.RemoteBuffer {
			_, other := connect()
			return export(t, other, []byte{1})
		},
		"revoked": func(b *endpoint.Endpoint) sideway.RemoteBuffer {
			mr, err := b.Export([]byte{1}, sideway.RemoteRead)
			require.NoError(t, errors.Join(err, mr.Close()))
			return mr.Remote()
		},
	} {
		a, b := connect()
		requireUnreachable(t, a, key(b), name)
	}
}

func requireUnreachable(t *testing.T, e *endpoint.Endpoint, remote sideway.RemoteBuffer, name string) {
	got := []byte{0}
	require.ErrorIs(t, e.Read(enginetest.Context(t), got, remote), syscall.ECONNRESET, name)
	require.Zero(t, got[0], name)
}

func TestKeyOfALargeMessageDiesWithTheTransfer(t *testing.T) {
	kinds := []string{"temporary registration"}
	if sidewaytest.Has(t, sidewaytest.Windows) {
		endpoint.TrustAllWindows(t)
		kinds = append(kinds, "window")
	}
	for windows, name := range kinds {
		cfg, q := queued(endpoint.Config{})
		a, b := pairOf(t, cfg, endpoint.Config{})
		want := pattern(1, []int{inPlace, large}[windows])
		op := []endpoint.Op{endpoint.Send(want), endpoint.Send(whole(t, a, want))}[windows]
		var key sideway.RemoteBuffer
		for range 3 {
			require.NoError(t, a.Post(1, op))
			key = await(t, b, hasRendezvous).Rendezvous[0]
			require.NoError(t, b.Read(enginetest.Context(t), []byte{0}, key))
			requireMessage(t, b, want)
			require.NoError(t, next(t, q).Err)
		}
		require.Equal(t, windows, endpoint.StateOf(a).Windows)
		requireUnreachable(t, b, key, name)
	}
}

func TestSharedReceiverServesManyEndpoints(t *testing.T) {
	const peers, count = 3, 10
	ctx, q := enginetest.Context(t), new(endpoint.CompletionQueue)
	shared := endpoint.NewSharedReceiver(q)
	l := listen(t, endpoint.Config{Bindings: endpoint.Bindings{Shared: shared}})
	message := func(i uint16) []byte {
		return append(binary.BigEndian.AppendUint16(nil, i), pattern(int(i), int(i%2)*eager)...)
	}
	expected := map[*endpoint.Endpoint]uint16{}
	var g errgroup.Group
	var server *endpoint.Endpoint
	for range peers {
		a, b, err := dial(ctx, endpoint.Config{}, l)
		require.NoError(t, err)
		server = closeLater(t, b)
		g.Go(func() (err error) {
			for i := uint16(0); i < count && err == nil; i++ {
				err = a.Send(ctx, message(i))
			}
			return errors.Join(err, a.Close())
		})
	}
	_, err := server.Recv(ctx, nil)
	require.ErrorContains(t, err, "SharedReceiver")

	// One endpoint's buffer serves the others too.
	buf := registered(t, server, make([]byte, large))
	for i := range peers * count {
		var done endpoint.Completion
		if i%3 == 0 {
			done.Len, done.Endpoint, done.Err = shared.Recv(ctx, buf.Bytes())
		} else {
			require.NoError(t, shared.Post(1, endpoint.Recv(buf)))
			done = next(t, q)
		}
		require.NoError(t, done.Err)
		requireBytes(t, message(expected[done.Endpoint]), buf.Bytes()[:done.Len])
		expected[done.Endpoint]++
	}
	require.NoError(t, g.Wait())
	require.Len(t, expected, peers)

	soon, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	_, _, err = shared.Recv(soon, nil)
	require.ErrorIs(t, err, context.DeadlineExceeded, "the ends of endpoints are no concern of it")
	require.NoError(t, errors.Join(shared.Post(1, endpoint.Recv(buf)), shared.Post(2, endpoint.Recv(buf))))
	require.True(t, shared.Cancel(2))
	require.False(t, shared.Cancel(2))
	require.NoError(t, shared.Close())
	require.ErrorIs(t, next(t, q).Err, context.Canceled)
	require.ErrorIs(t, next(t, q).Err, net.ErrClosed)
	require.ErrorIs(t, shared.Post(3, endpoint.Recv(buf)), net.ErrClosed)
}

func TestNoticesComeBeforeTheEnd(t *testing.T) {
	ctx := enginetest.Context(t)
	a, b := pair(t)
	_, err := a.Do(ctx, endpoint.WriteBlocks(nil).Notify(5))
	require.NoError(t, errors.Join(err, a.Close()))
	value, err := b.RecvNotice(ctx)
	require.NoError(t, err)
	require.EqualValues(t, 5, value)
	_, err = b.RecvNotice(ctx)
	require.Equal(t, io.EOF, err)
}

func TestNoticeOfAnEmptyWriteWaitsForTheWritesBeforeIt(t *testing.T) {
	cfg, _ := queued(endpoint.Config{})
	a, b := pairOf(t, cfg, endpoint.Config{})
	target := make([]byte, large)
	require.NoError(t, a.Post(1, endpoint.Write(pattern(1, large), export(t, b, target)).Notify(1)))
	require.NoError(t, a.Post(2, endpoint.WriteBlocks(nil).Notify(2)))
	for _, want := range []uint64{1, 2} {
		value, err := b.RecvNotice(enginetest.Context(t))
		require.NoError(t, err)
		require.Equal(t, want, value)
	}
}

// iWARP lets only the dialer send first, which the connection manager hides.
func TestEitherSideMaySpeakFirst(t *testing.T) {
	dialer, acceptor := pair(t)
	requireAlive(t, acceptor, dialer)
	dialer, acceptor = pair(t)
	requireAlive(t, dialer, acceptor)

	dialer, acceptor = pair(t)
	target := []byte{0}
	require.NoError(t, acceptor.Write(enginetest.Context(t), []byte{7}, export(t, dialer, target)))
	require.NoError(t, acceptor.Shutdown(enginetest.Context(t)))
	require.EqualValues(t, 7, target[0])
}
