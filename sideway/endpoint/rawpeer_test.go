package endpoint_test

import (
	"bytes"
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

// In these tests the peer is a bare id of the connection manager, which can say anything.

func listenForRawPeers(t *testing.T) *endpoint.Listener {
	cfg := endpoint.Config{EagerLimit: 1024, RecvBuffer: 4096, MaxMessageSize: 1 << 20, KeepAlive: endpoint.KeepAlive{Disable: true}}
	l, err := cfg.Listen(t.Context(), enginetest.Address(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

// acceptOne accepts in the background, and gives nil if that fails.
func acceptOne(ctx context.Context, l *endpoint.Listener) <-chan *endpoint.Endpoint {
	accepted := make(chan *endpoint.Endpoint, 1)
	go func() {
		e, _ := l.Accept(ctx)
		accepted <- e
	}()
	return accepted
}

func TestWrongFramesEndTheirConnectionOnly(t *testing.T) {
	ctx, l := enginetest.Context(t), listenForRawPeers(t)
	accepted := acceptOne(ctx, l)
	bystander, err := endpoint.Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	defer bystander.Close()
	itsPeer := <-accepted
	defer itsPeer.Close()

	for want, frames := range endpoint.WrongFrames {
		accepted := acceptOne(ctx, l)
		id, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{}.PrivateData(endpoint.GoodHello))
		require.NoError(t, err)
		e, batch := <-accepted, id.QP().Batch()
		for _, frame := range frames {
			mr, err := id.QP().PD().RegisterMR(frame, 0)
			require.NoError(t, err)
			batch.Send(0, mr.All())
		}
		require.NoError(t, batch.Post())
		select {
		case <-e.Done():
		case <-ctx.Done():
		}
		require.ErrorIs(t, e.Err(), endpoint.ErrProtocol, want)
		require.ErrorContains(t, e.Err(), want)
		for err == nil {
			_, err = e.RecvMessage(ctx)
		}
		require.ErrorIs(t, err, endpoint.ErrProtocol, want)
		require.NoError(t, e.Close())
		require.NoError(t, id.Close())
	}
	require.NoError(t, bystander.Send(ctx, nil))
	_, err = itsPeer.Recv(ctx, nil)
	require.NoError(t, err)
}

// A process that is stopped looks like this on a NIC, which goes on answering for it.
func TestPeerThatWithholdsItsMessageGivesUpTheSharedReceive(t *testing.T) {
	const pushed, held = 0, 1
	for _, mode := range []byte{pushed, held} {
		ctx, shared := enginetest.Context(t), endpoint.NewSharedReceiver(nil)
		l := listen(t, endpoint.Config{
			Bindings: endpoint.Bindings{Shared: shared}, CancelTimeout: 10 * time.Millisecond, KeepAlive: endpoint.KeepAlive{Disable: true},
		})
		accepted := acceptOne(ctx, l)
		id, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{}.PrivateData(endpoint.GoodHello))
		require.NoError(t, err)
		e := closeLater(t, <-accepted)
		frame := []byte{endpoint.ProtocolVersion, 0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 22, 0, mode}
		frame, err = sideway.NewRemoteBuffer(0, 2000, 0).AppendBinary(frame)
		require.NoError(t, err)
		mr, err := id.QP().PD().RegisterMR(frame, 0)
		require.NoError(t, err)
		// The pull needs a receive, or on iWARP it would end the connection.
		inbox, err := id.QP().PD().AllocMR(100, sideway.LocalWrite)
		require.NoError(t, err)
		recvs := id.QP().RecvBatch()
		recvs.Recv(0, inbox.All())
		require.NoError(t, recvs.Post())
		batch := id.QP().Batch()
		batch.Send(0, mr.All())
		require.NoError(t, batch.Post())

		_, from, err := shared.Recv(ctx, make([]byte, 2000))
		require.ErrorIs(t, err, syscall.ECONNABORTED)
		require.Same(t, e, from)
		require.NoError(t, id.Close())
	}
}

func TestListenerRefusesOtherProtocolsAndTellsItsVersion(t *testing.T) {
	ctx, l := enginetest.Context(t), listenForRawPeers(t)
	var events endpoint.EventQueue
	require.NoError(t, l.Bind(&events))
	changed := func(at int, to byte) []byte {
		p := bytes.Clone(endpoint.GoodHello)
		p[at] = to
		return p
	}
	for want, data := range map[string][]byte{
		"does not speak": nil, "speaks version 1 and this side version 2": changed(3, 1), "claims 41 bytes": changed(4, 41), "out of range": changed(5, 3),
	} {
		_, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{}.PrivateData(data))
		var refusal *cm.RejectError
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, []byte{'S', 'E', 'P', 2, 0}, refusal.PrivateData[:5])
		event, err := events.Next(ctx)
		require.NoError(t, err)
		require.ErrorIs(t, event.Err, endpoint.ErrProtocol)
		require.ErrorContains(t, event.Err, want)
	}
}

func TestDialRefusesOtherProtocols(t *testing.T) {
	ctx := enginetest.Context(t)
	l, err := cm.Listen(enginetest.Address(t))
	require.NoError(t, err)
	defer l.Close()
	for want, answer := range map[string]func(*cm.ID) error{
		"does not speak": func(id *cm.ID) error { return id.Accept(ctx, cm.Params{}) },
		"speaks version 1 and this side version 2": func(id *cm.ID) error { return id.Reject([]byte{'S', 'E', 'P', 1}) },
	} {
		dialed := make(chan error)
		go func() {
			_, err := endpoint.Dial(ctx, l.Addr().String())
			dialed <- err
		}()
		id, err := l.Next(ctx)
		require.NoError(t, err)
		require.NoError(t, answer(id))
		err = <-dialed
		require.ErrorIs(t, err, endpoint.ErrProtocol)
		require.ErrorContains(t, err, want)
		require.NoError(t, id.Close())
	}
}
