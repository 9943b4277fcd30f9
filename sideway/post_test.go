package sideway_test

import (
	"errors"
	"math"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestWrongRequestIsRefusedWithNothingPosted(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Atomics, sidewaytest.Windows, sidewaytest.ImmediateData)
	a, b := setup{}.pair(t)
	readOnly, closed := must(a.pd.AllocMR(64, 0)), must(a.pd.AllocMR(64, sideway.LocalWrite))
	require.NoError(t, closed.Close())
	unchecked := must(a.pd.RegisterUncheckedMR(unsafe.Pointer(&make([]byte, 64)[0]), 64, 0))
	window, closedWindow := a.partialWindow(), a.partialWindow()
	require.NoError(t, closedWindow.Close())
	small, remote := a.mr.Range(0, 8), b.mr.Remote()
	var nilMR *sideway.MR

	batch := a.qp.Batch()
	for _, c := range []struct {
		words string
		add   func(s *sideway.Batch)
	}{
		{"request 2 of the batch: the buffer of 2 bytes at offset 65535 lies outside its MR of 65536", func(s *sideway.Batch) { s.Send(1, a.mr.Range(memorySize-1, 2)) }},
		{"lies outside its MR", func(s *sideway.Batch) { s.Send(1, a.mr.Range(-1, 1)) }},
		{"lies outside its MR", func(s *sideway.Batch) { s.Send(1, a.mr.Range(1, -1)) }},
		{"lies outside its MR", func(s *sideway.Batch) { s.Send(1, a.mr.Range(math.MaxInt, math.MaxInt)) }},
		{"lies outside its MR", func(s *sideway.Batch) { s.Send(1, small).Add(a.mr.Range(memorySize+1, 0)) }},
		{"not part of its MR", func(s *sideway.Batch) { s.Send(1, a.mr.Slice(make([]byte, 8))) }},
		{"nil MR", func(s *sideway.Batch) { s.Send(1, nilMR.Range(0, 8)) }},
		{"another PD", func(s *sideway.Batch) { s.Send(1, b.mr.Range(0, 8)) }},
		{"the MR is closed", func(s *sideway.Batch) { s.Send(1, closed.All()) }},
		{"lacks LocalWrite", func(s *sideway.Batch) { s.Read(1, readOnly.All(), remote) }},
		{"lacks LocalWrite", func(s *sideway.Batch) { s.Read(1, small, remote).Add(readOnly.All()) }},
		{"lacks LocalWrite", func(s *sideway.Batch) { s.FetchAdd(1, readOnly.Range(0, 8), remote, 1) }},
		{"hold 8 bytes, but the remote buffer only 7", func(s *sideway.Batch) { s.Write(1, small, remote.Range(0, 7)) }},
		{"hold 16 bytes, but the remote buffer only 9", func(s *sideway.Batch) { s.Write(1, small, remote.Range(0, 9)).Add(small) }},
		{"remote range lies outside", func(s *sideway.Batch) { s.Write(1, small, remote.Range(memorySize-1, 8)) }},
		{"remote range lies outside", func(s *sideway.Batch) { s.Write(1, sideway.Buffer{}, remote.Range(-8, 8).Range(0, 0)) }},
		{"exactly 8 bytes", func(s *sideway.Batch) { s.FetchAdd(1, a.mr.Range(0, 4), remote, 1) }},
		{"aligned to 8", func(s *sideway.Batch) { s.CompareSwap(1, small, remote.Range(4, 8), 0, 1) }},
		{"Inline does not apply to a read", func(s *sideway.Batch) { s.Read(1, small, remote).Inline() }},
		{"Add does not apply to an atomic", func(s *sideway.Batch) { s.FetchAdd(1, small, remote, 1).Add(small) }},
		{"Invalidate does not apply to a write", func(s *sideway.Batch) { s.Write(1, small, remote).Invalidate(1) }},
		{"not both", func(s *sideway.Batch) { s.Send(1, small).Imm(1).Invalidate(1) }},
		{"not both", func(s *sideway.Batch) { s.Send(1, small).Invalidate(1).Imm(1) }},
		{"after the next one was added", func(s *sideway.Batch) { r := s.Send(1, small); s.Send(2, small); r.Imm(1) }},
		{"unchecked MR", func(s *sideway.Batch) { s.Send(1, small).Add(unchecked.All()).Inline() }},
		{"lacks WindowBind", func(s *sideway.Batch) { s.Bind(1, window, readOnly.All(), sideway.RemoteRead) }},
		{"does not apply to a window", func(s *sideway.Batch) { s.Bind(1, window, small, sideway.LocalWrite) }},
		{"window is nil", func(s *sideway.Batch) { s.Bind(1, nil, small, sideway.RemoteRead) }},
		{"the MW is closed", func(s *sideway.Batch) { s.Bind(1, closedWindow, small, sideway.RemoteRead) }},
		{"cannot do a send with a destination", func(s *sideway.Batch) {
			s.SendTo(1, small, sideway.Destination{AH: must(a.pd.CreateAH(selfAddress(a.pd.Device()))), QPNum: 1})
		}},
	} {
		batch.Write(99, small, remote)
		c.add(batch)
		err := batch.Post()
		requireRefused(t, err, c.words)
		var post *sideway.PostError
		require.ErrorAs(t, err, &post)
		require.Zero(t, post.Posted)
		require.Zero(t, batch.Len())
	}

	batch.Write(100, unchecked.All(), remote)
	batch.Write(101, small, remote).Inline()
	require.NoError(t, batch.Post(), "the batch is as good as new")
	a.sent(100, sideway.OpWrite)
	require.Nil(t, unchecked.Bytes())
}

// A batch remembers its region and its longest request from one post to the next.
func TestBatchIsJudgedOnlyByWhatItHoldsNow(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{MaxMessageSize: 8192}}})
	a, b := setup{dev: dev.Device}.pair(t)
	batch, remote, closing, readOnly := a.qp.Batch(), b.mr.Remote(), must(a.pd.AllocMR(64, 0)), must(a.pd.AllocMR(64, 0))
	posted := func(buf sideway.Buffer) sideway.Request {
		t.Helper()
		r := batch.Write(1, buf, remote)
		require.NoError(t, batch.Post())
		a.sent(1, sideway.OpWrite)
		return r
	}
	posted(closing.All())
	require.NoError(t, closing.Close())
	posted(sideway.Buffer{})
	batch.Write(2, closing.All(), remote)
	require.ErrorIs(t, batch.Post(), sideway.ErrClosed)
	posted(a.mr.Range(0, 8))

	batch.Write(2, a.mr.All(), remote)
	batch.Discard()
	late := posted(a.mr.Range(0, 8))
	batch.Write(2, a.mr.Range(0, 8), remote)
	batch.Write(3, a.mr.Range(0, 9000), remote)
	batch.Write(4, a.mr.Range(0, 8), remote)
	requireRefused(t, batch.Post(), "9000 bytes")
	batch.Write(2, a.mr.Range(0, 9000), remote)
	requireRefused(t, batch.Post(), "9000 bytes")

	late.Unsignaled()
	requireRefused(t, batch.Post(), "after Post")
	posted(readOnly.All())
	batch.Read(2, readOnly.All(), remote)
	requireRefused(t, batch.Post(), "lacks LocalWrite")
}

func TestWrongReceiveIsRefusedWithNothingPosted(t *testing.T) {
	a, b := setup{}.pair(t)
	readOnly, closing := must(b.pd.AllocMR(64, 0)), must(b.pd.AllocMR(64, sideway.LocalWrite))
	batch := b.qp.RecvBatch()
	for words, add := range map[string]func(){
		"lies outside its MR": func() { batch.Recv(1, b.mr.Range(1, memorySize)) },
		"another PD":          func() { batch.Recv(1, a.mr.All()) },
		"lacks LocalWrite":    func() { batch.Recv(1, b.mr.All()).Add(readOnly.All()) },
		"the MR is closed":    func() { batch.Recv(1, closing.All()); require.NoError(t, closing.Close()) },
		"MaxRecvSGE": func() {
			for r, i := batch.Recv(1, b.mr.All()), 0; i < b.qp.Capacity().MaxRecvSGE; i++ {
				r.Add(b.mr.All())
			}
		},
	} {
		batch.Recv(99, b.mr.All())
		add()
		requireRefused(t, batch.Post(), words, "0 of 2")
	}
	exchange(t, a, b)
}

func TestFullQueueTooManyBuffersAndLongInlineAreThreeErrors(t *testing.T) {
	s := setup{opts: sideway.ConnectOptions{MinRNRTimer: new(qpstate.RNRTimer(0))}}
	a, b := s.pair(t)
	granted := a.qp.Capacity()

	err := a.post(func(s *sideway.Batch) {
		for r, i := s.Send(1, a.mr.Range(0, 1)), 0; i < granted.MaxSendSGE; i++ {
			r.Add(a.mr.Range(0, 1))
		}
	})
	require.ErrorIs(t, err, sideway.ErrTooManySGEs)
	requireRefused(t, err, "raise MaxSendSGE")

	err = a.post(func(s *sideway.Batch) { s.Send(1, a.mr.Range(0, 1)).Inline().Add(a.mr.Range(0, granted.MaxInlineData)) })
	require.ErrorIs(t, err, sideway.ErrInlineTooLong)
	requireRefused(t, err, "raise MaxInlineData")

	// The peer has no receives, so these stay in the queue.
	sidewaytest.Needs(t, sidewaytest.Retries)
	var post *sideway.PostError
	err = a.post(func(s *sideway.Batch) {
		for range 2*granted.MaxSendWR + 1 {
			s.Send(1, sideway.Buffer{})
		}
	})
	require.ErrorIs(t, err, sideway.ErrQueueFull)
	require.ErrorAs(t, err, &post)
	require.Equal(t, granted.MaxSendWR, post.Posted)
	require.NoError(t, a.qp.Drain(patient(t)))
	require.Len(t, pollAll(t, a.sendCQ), post.Posted)
	requireWords(t, err, "poll completions first", "requests posted")

	recvs := b.qp.RecvBatch()
	for range 2*granted.MaxRecvWR + 1 {
		recvs.Recv(1, sideway.Buffer{})
	}
	err = recvs.Post()
	require.ErrorIs(t, err, sideway.ErrQueueFull)
	require.ErrorAs(t, err, &post)
	require.Equal(t, granted.MaxRecvWR, post.Posted)
	require.NoError(t, b.qp.Drain(patient(t)))
	require.Len(t, pollAll(t, b.recvCQ), post.Posted)
}

func TestRequestThatWouldWedgeTheQueueIsRefused(t *testing.T) {
	a, b := setup{}.pair(t)
	s, done := a.qp.Batch(), make([]sideway.Completion, 1)
	postAndPoll := func() error {
		_, err := s.PostAndPoll(done)
		return err
	}
	// Only a batch with a buffer takes the fast path.
	for _, buf := range []sideway.Buffer{{}, a.mr.Range(0, 1)} {
		for _, post := range []func() error{s.Post, postAndPoll} {
			for range a.qp.Capacity().MaxSendWR - 1 {
				s.Write(1, buf, b.mr.Remote()).Unsignaled()
				require.NoError(t, post())
			}
			s.Write(1, buf, b.mr.Remote()).Unsignaled()
			err := post()
			require.ErrorIs(t, err, sideway.ErrUnsignaled)
			requireRefused(t, err, "stuck for good", "signal at least one")
			s.Write(1, buf, b.mr.Remote())
			require.NoError(t, s.Post())
			a.sent(1, sideway.OpWrite)
		}
	}
}

func TestPostingTooEarlyIsRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	a := (&setup{}).reset(t)
	recvs, sends := a.qp.RecvBatch(), a.qp.Batch()
	recvs.Recv(1, a.mr.All())
	requireRefused(t, recvs.Post(), "in RESET", "INIT")
	addr := must(a.qp.Prepare(sideway.ConnectOptions{}))
	sends.Send(2, a.mr.Range(0, 1))
	requireRefused(t, sends.Post(), "in INIT", "need RTS")

	recvs.Recv(1, a.mr.Range(8, 8))
	require.NoError(t, recvs.Post())
	require.NoError(t, a.qp.Connect(addr))
	sends.Send(2, a.mr.Range(0, 1))
	require.NoError(t, sends.Post())
	a.received(1)
}

func TestRequestsBeyondTheTransportOrDeviceAreRefused(t *testing.T) {
	uc, peer := setup{transport: qpstate.UC}.pair(t)
	requireRefused(t, uc.post(func(s *sideway.Batch) { s.Read(1, uc.mr.All(), peer.mr.Remote()) }), "is UC, which cannot do a read")
	requireRefused(t, uc.post(func(s *sideway.Batch) { s.Send(1, uc.mr.All()).Invalidate(1) }), "cannot do a send with invalidate")

	noReads := (&setup{}).prepared(t)
	noReads.addr.ReadDepth = 0
	require.NoError(t, noReads.qp.Connect(noReads.addr))
	requireRefused(t, noReads.post(func(s *sideway.Batch) { s.Read(1, noReads.mr.All(), noReads.mr.Remote()) }), "MaxReadAtomic 0")

	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Features: &sideway.Features{}, Ports: []sidewaytest.Port{{MaxMessageSize: 8192}}})
	a, b := setup{dev: dev.Device}.pair(t)
	requireRefused(t, a.post(func(s *sideway.Batch) { s.Write(1, a.mr.Range(0, 8193), b.mr.Remote()) }), "8193 bytes", "largest message, 8192")
	require.ErrorIs(t, a.post(func(s *sideway.Batch) { s.FetchAdd(1, a.mr.Range(0, 8), b.mr.Remote(), 1) }), errors.ErrUnsupported)
	require.ErrorIs(t, errOf(a.pd.AllocMW()), errors.ErrUnsupported)
}

func TestFailedCompletionShowsItsCauseAndNoGarbage(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	fast := sideway.ConnectOptions{Timeout: new(qpstate.Timeout(12)), RetryCount: new(qpstate.RetryCount(1))}
	for _, c := range []struct {
		status sideway.Status
		words  string
		opts   sideway.ConnectOptions
		cause  func(a, b *side, s *sideway.Batch)
	}{
		{sideway.StatusRemoteAccessError, "remote key is wrong", sideway.ConnectOptions{}, func(a, b *side, s *sideway.Batch) {
			s.Read(7, a.mr.Range(0, 8), must(b.pd.AllocMR(8, sideway.LocalWrite)).Remote())
		}},
		{sideway.StatusRNRRetryExceeded, "no receive posted", sideway.ConnectOptions{RNRRetry: new(qpstate.RNRRetry(0))}, func(a, _ *side, s *sideway.Batch) {
			s.Send(7, a.mr.Range(0, 8))
		}},
		{sideway.StatusRetryExceeded, "peer never answered", fast, func(a, b *side, s *sideway.Batch) {
			require.NoError(t, b.qp.Close())
			s.Send(7, a.mr.Range(0, 8))
		}},
	} {
		t.Run(c.status.String(), func(t *testing.T) {
			a, b := setup{opts: c.opts}.pair(t)
			a.mustPost(func(s *sideway.Batch) {
				c.cause(a, b, s)
				s.Write(8, sideway.Buffer{}, sideway.RemoteBuffer{}).Unsignaled()
			})
			failed := a.ended(a.sendCQ, 7, c.status)
			var detail *sideway.CompletionError
			require.ErrorAs(t, failed.Err(), &detail)
			require.Equal(t, c.status, detail.Status)
			requireWords(t, failed.Err(), "request 7", c.words)
			require.Equal(t, sideway.OpUnknown, failed.Opcode())
			require.Zero(t, failed.Len())
			flushed := a.ended(a.sendCQ, 8, sideway.StatusFlushed)
			requireWords(t, flushed.Err(), "first failed completion")
			requireState(t, a.qp, qpstate.Err)
		})
	}
}

// The statuses differ between devices, so the words must be right for each.
func TestShortReceiveIsNamedOnBothSides(t *testing.T) {
	a, b := setup{}.pair(t)
	b.recv(1, b.mr.Range(0, 7))
	if onIWARP(a.pd.Device()) { // where the send succeeds
		a.mustPost(func(s *sideway.Batch) { s.Send(2, a.mr.Range(0, 8)) })
		requireWords(t, sidewaytest.Next(t, b.recvCQ).Err(), "longer than the receive buffer")
		return
	}
	a.mustPost(func(s *sideway.Batch) { s.Send(2, a.mr.Range(0, 8)).Imm(1) })
	sent, received := sidewaytest.Next(t, a.sendCQ), sidewaytest.Next(t, b.recvCQ)
	requireWords(t, sent.Err(), "receive buffer is too short")
	requireWords(t, received.Err(), "longer than the receive buffer")
	_, hasImm := received.Imm()
	require.False(t, hasImm)
}

func TestStatusIsReadInEverySpelling(t *testing.T) {
	for _, text := range []string{"12", "012", " 0xc ", "IBV_WC_RETRY_EXC_ERR", "ib_wc_retry_exc_err", "retry_exc_err", "Transport Retry Counter Exceeded"} {
		require.Equal(t, sideway.StatusRetryExceeded, must(sideway.ParseStatus(text)), text)
	}
	require.Equal(t, sideway.StatusFlushed, must(sideway.ParseStatus("Work Request Flushed Error")))
	require.Equal(t, sideway.StatusRemoteInvalidRequest, must(sideway.ParseStatus("remote invalid request error")))
	for s := sideway.StatusSuccess; s <= sideway.StatusGeneralError; s++ {
		require.Equal(t, s, must(sideway.ParseStatus(s.String())))
		require.Equal(t, s, must(sideway.ParseStatus(s.VerbsName())))
		require.NotEmpty(t, s.Cause())
	}
	for _, text := range []string{"", "99", "-1", "error"} {
		require.ErrorContains(t, errOf(sideway.ParseStatus(text)), "not a completion status", text)
	}
}

func TestReadWithMoreBuffersThanTheDeviceAllowsBlamesTheDevice(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Limits: sideway.Limits{MaxReadSGE: 1}})
	a, b := setup{dev: dev.Device}.pair(t)
	err := a.post(func(s *sideway.Batch) { s.Read(1, a.mr.Range(0, 8), b.mr.Remote()).Add(a.mr.Range(8, 8)) })
	require.ErrorIs(t, err, sideway.ErrTooManySGEs)
	requireRefused(t, err, "the device allows 1 in a read")
}
