package endpoint

import (
	"bytes"
	"context"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/link/linktest"
)

// The bytes are spelled out here, so that a change of the format cannot pass unnoticed.
var (
	goodHello = []byte{'S', 'E', 'P', 1, 2, 16, 0, 4, 0, 0, 4, 0, 0, 0x10, 0, 0, 'h', 'i'}
	helloOf   = hello{frames: 16, eagerLimit: 1024, window: 4096, maxMessage: 1 << 20}
	noCredits = []byte{1, 0, 0, 0, 0, 0, 0, 0}
	notice    = []byte{6, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 9}
	end       = []byte{7, 0, 0, 0}
)

func frameOf(records ...[]byte) []byte { return slices.Concat(noCredits, slices.Concat(records...)) }

func offerOf(slot byte, addr uint64, length uint64) []byte {
	return appendUint(appendUint(appendUint([]byte{2, 0, 0, 21, slot}, int(addr), 8), int(length), 8), 7, 4)
}

var fullMessage = append([]byte{1, 0, 4, 0}, make([]byte, 1024)...)

// wrongFrames are refused, with these words, by an endpoint that has said helloOf.
var wrongFrames = map[string][][]byte{
	"no header of version 1":  {{2, 0, 0, 0, 0, 0, 0, 0}},
	"frame of 3 bytes":        {{1, 0, 0}},
	"more than any window":    {{1, 0, 0, 0, 0xff, 0, 0, 0}},
	"never spent":             {{1, 1, 0, 0, 0, 0, 0, 0}},
	"past the end":            {frameOf([]byte{1, 0, 0, 2, 0})},
	"unknown type 0":          {frameOf([]byte{0, 0, 0, 0})},
	"unknown type 9":          {frameOf([]byte{9, 0, 0, 0})},
	"has 1 bytes, not 0":      {frameOf([]byte{7, 0, 0, 1, 0})},
	"slot 64":                 {frameOf([]byte{4, 0, 0, 1, 64})},
	"no such offer":           {frameOf([]byte{3, 0, 0, 1, 0})},
	"two offers":              {frameOf(offerOf(1, 0, 5000), offerOf(1, 0, 5000))},
	"where the limit is":      {frameOf(offerOf(1, 0, 1<<20+1))},
	"not fit the address":     {frameOf(offerOf(1, 1<<64-1, 5000))},
	"with an offer open":      {frameOf(offerOf(1, 0, 5000), end)},
	"after its end":           {frameOf(end, notice)},
	"more than its credits":   slices.Repeat([][]byte{frameOf(fullMessage)}, 4),
	"notice without a credit": slices.Repeat([][]byte{frameOf(bytes.Repeat(notice, 80))}, 4),
}

func TestHelloHasItsDocumentedForm(t *testing.T) {
	require.Equal(t, goodHello, helloOf.encode([]byte("hi")))
}

func FuzzHello(f *testing.F) {
	f.Add(goodHello)
	f.Add(encodeRejection([]byte("no")))
	f.Fuzz(func(t *testing.T, p []byte) {
		h, data, err := parseHello(p)
		if err != nil {
			require.ErrorIs(t, err, ErrProtocol)
			return
		}
		require.True(t, bytes.HasPrefix(p, h.encode(data)))
	})
}

// FuzzFrame feeds an endpoint that has no device, and so can only parse and keep.
func FuzzFrame(f *testing.F) {
	for _, frames := range wrongFrames {
		f.Add(frames[0])
	}
	f.Add(frameOf([]byte{1, 0, 0, 1, 'x'}, offerOf(3, 0, 5000), notice, []byte{4, 0, 0, 1, 3}, []byte{8, 0, 0, 0}, end))
	f.Fuzz(func(t *testing.T, frame []byte) {
		e := newEndpoint(nil, Config{})
		e.peer, e.maxMessage, e.in.granted = helloOf, 1<<20, credits{16, maxNotices, helloOf.window}
		for range 3 {
			if err := e.takeFrame(frame); err != nil {
				require.ErrorIs(t, err, ErrProtocol)
				break
			}
		}
		require.LessOrEqual(t, e.in.backlog.Len(), helloOf.window)
		require.LessOrEqual(t, e.in.notices.count, maxNotices)
		for e.in.backlog.Len() > 0 {
			require.LessOrEqual(t, e.in.first().typ(), recordOffer)
			e.in.consume(e.in.first())
		}
	})
}

func listenForRawPeers(t *testing.T) *Listener {
	cfg := Config{EagerLimit: 1024, RecvBuffer: 4096, MaxMessageSize: 1 << 20, KeepAlive: KeepAlive{Disable: true}}
	l, err := cfg.Listen(t.Context(), linktest.Address(t))
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

// acceptOne accepts in the background, and gives nil if that fails.
func acceptOne(ctx context.Context, l *Listener) <-chan *Endpoint {
	accepted := make(chan *Endpoint, 1)
	go func() {
		e, _ := l.Accept(ctx)
		accepted <- e
	}()
	return accepted
}

func TestWrongFramesEndTheirConnectionOnly(t *testing.T) {
	ctx, l := linktest.Context(t), listenForRawPeers(t)
	accepted := acceptOne(ctx, l)
	bystander, err := Dial(ctx, l.Addr().String())
	require.NoError(t, err)
	defer bystander.Close()
	itsPeer := <-accepted
	defer itsPeer.Close()

	for want, frames := range wrongFrames {
		accepted := acceptOne(ctx, l)
		id, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{}.PrivateData(goodHello))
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
		require.ErrorIs(t, e.Err(), ErrProtocol, want)
		require.ErrorContains(t, e.Err(), want)
		for err == nil {
			_, err = e.RecvMessage(ctx)
		}
		require.ErrorIs(t, err, ErrProtocol, want)
		require.NoError(t, e.Close())
		require.NoError(t, id.Close())
	}
	require.NoError(t, bystander.Send(ctx, nil))
	_, err = itsPeer.Recv(ctx, nil)
	require.NoError(t, err)
}

func TestListenerRefusesOtherProtocolsAndTellsItsVersion(t *testing.T) {
	ctx, l := linktest.Context(t), listenForRawPeers(t)
	var events EventQueue
	require.NoError(t, l.Bind(&events))
	changed := func(at int, to byte) []byte {
		p := bytes.Clone(goodHello)
		p[at] = to
		return p
	}
	for want, data := range map[string][]byte{
		"does not speak": nil, "speaks version 2": changed(3, 2), "claims 41 bytes": changed(4, 41), "out of range": changed(5, 3),
	} {
		_, err := cm.Config{}.Dial(ctx, l.Addr().String(), cm.Params{}.PrivateData(data))
		var refusal *cm.RejectError
		require.ErrorAs(t, err, &refusal)
		require.Equal(t, []byte{'S', 'E', 'P', 1, 0}, refusal.PrivateData[:5])
		event, err := events.Next(ctx)
		require.NoError(t, err)
		require.ErrorIs(t, event.Err, ErrProtocol)
		require.ErrorContains(t, event.Err, want)
	}
}

func TestDialRefusesOtherProtocols(t *testing.T) {
	ctx := linktest.Context(t)
	l, err := cm.Listen(linktest.Address(t))
	require.NoError(t, err)
	defer l.Close()
	for want, answer := range map[string]func(*cm.ID) error{
		"does not speak":   func(id *cm.ID) error { return id.Accept(ctx, cm.Params{}) },
		"speaks version 9": func(id *cm.ID) error { return id.Reject([]byte{'S', 'E', 'P', 9}) },
	} {
		dialed := make(chan error)
		go func() {
			_, err := Dial(ctx, l.Addr().String())
			dialed <- err
		}()
		id, err := l.Next(ctx)
		require.NoError(t, err)
		require.NoError(t, answer(id))
		err = <-dialed
		require.ErrorIs(t, err, ErrProtocol)
		require.ErrorContains(t, err, want)
		require.NoError(t, id.Close())
	}
}
