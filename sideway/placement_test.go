package sideway_test

import (
	"encoding/binary"
	"errors"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// flushable makes sides whose memory and QPs let the peer write and flush.
func flushable() setup {
	const rights = sideway.RemoteWrite | sideway.FlushGlobal
	return setup{access: rights, opts: sideway.ConnectOptions{Access: rights}}
}

func TestAtomicWriteKeepsItsPlaceAmongOtherRequests(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.AtomicWrite)
	bothKinds(t, qpstate.RC, func(t *testing.T, a, b *side) {
		const value uint64 = 0x0102030405060708
		remote, data := b.mr.Remote(), a.fill(0, 24)
		batch := a.qp.Batch()
		for range 3 { // the descriptors are reused
			batch.Write(1, data, remote).Unsignaled()
			batch.AtomicWrite(2, remote.Range(8, 8), 1).Unsignaled()
			batch.AtomicWrite(3, remote.Range(8, 16), value)
			batch.Read(4, a.mr.Range(100, 24), remote)
			require.NoError(t, batch.Post())
			done := a.sent(3, sideway.OpAtomicWrite)
			require.Zero(t, done.Len())
			a.sent(4, sideway.OpRead)
			want := append(binary.NativeEndian.AppendUint64(append([]byte{}, a.bytes(0, 8)...), value), a.bytes(16, 8)...)
			require.Equal(t, want, a.bytes(100, 24))
			require.Equal(t, want, b.bytes(0, 24))

			batch.Write(5, data, remote)
			require.NoError(t, batch.Post())
			a.sent(5, sideway.OpWrite)
		}
	})
}

func TestAtomicWriteNeedsRemoteWriteAndNotRemoteAtomic(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.AtomicWrite)
	a, b := setup{access: sideway.RemoteWrite, opts: sideway.ConnectOptions{Access: sideway.RemoteWrite}}.pair(t)
	closed := must(b.pd.AllocMR(8, sideway.RemoteAtomic|sideway.RemoteRead))
	a.mustPost(func(s *sideway.Batch) {
		s.AtomicWrite(1, b.mr.Remote(), 7)
		s.AtomicWrite(2, closed.Remote(), 7)
	})
	a.sent(1, sideway.OpAtomicWrite)
	a.ended(a.sendCQ, 2, sideway.StatusRemoteAccessError)
	require.EqualValues(t, 7, binary.NativeEndian.Uint64(b.mr.Bytes()))
	require.Equal(t, make([]byte, 8), closed.Bytes())
}

func TestAtomicWritesThatMeetAFullQueueArePostedLater(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.AtomicWrite)
	a, b := setup{qp: func(q sideway.QPBuilder) sideway.QPBuilder { return q.MaxSendWR(4) }}.pair(t)
	count := a.qp.Capacity().MaxSendWR + 2
	batch := a.qp.Batch()
	for i := range count {
		batch.AtomicWrite(uint64(i), b.mr.Remote().Range(8*i, 8), uint64(i+1))
	}
	require.ErrorIs(t, batch.Post(), sideway.ErrQueueFull)
	for i := range count {
		if i == 2 {
			require.NoError(t, batch.PostRest())
		}
		a.sent(uint64(i), sideway.OpAtomicWrite)
		require.EqualValues(t, i+1, binary.NativeEndian.Uint64(b.bytes(8*i, 8)))
	}
}

func TestFlushCompletesAfterTheWritesBeforeIt(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Flush, sidewaytest.AtomicWrite)
	for _, extended := range []bool{false, true} {
		s := flushable()
		s.extended = extended
		a, b := s.pair(t)
		data, log := a.fill(0, 5000), b.mr.Remote().Range(64, 5000)
		a.mustPost(func(s *sideway.Batch) {
			s.Write(1, data, log).Unsignaled()
			s.Flush(2, log, sideway.FlushGlobal)
			s.AtomicWrite(3, b.mr.Remote(), 5000)
			s.FlushRegion(4, log, sideway.FlushGlobal)
			s.Flush(5, log.Range(0, 0), sideway.FlushGlobal)
		})
		a.sent(2, sideway.OpFlush)
		require.Equal(t, data.Bytes(), b.bytes(64, 5000))
		a.sent(3, sideway.OpAtomicWrite)
		a.sent(4, sideway.OpFlush)
		a.sent(5, sideway.OpFlush)
		require.EqualValues(t, 5000, binary.NativeEndian.Uint64(b.mr.Bytes()))
	}
}

func TestFlushIsHeldToThePeersRightsAndRange(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Flush)
	beyond := func(b *side) sideway.RemoteBuffer {
		return sideway.NewRemoteBuffer(b.mr.Remote().Addr()+8, memorySize, b.mr.Remote().Key())
	}
	for name, c := range map[string]struct {
		add  func(s *sideway.Batch, b *side)
		want sideway.Status
	}{
		"a range that passes the MR's end": {
			func(s *sideway.Batch, b *side) { s.Flush(1, beyond(b), sideway.FlushGlobal) }, sideway.StatusRemoteAccessError,
		},
		"the whole MR, whatever the address": {
			func(s *sideway.Batch, b *side) {
				s.FlushRegion(1, sideway.NewRemoteBuffer(8, 0, b.mr.Remote().Key()), sideway.FlushGlobal)
			}, sideway.StatusSuccess,
		},
		"an MR without the right": {
			func(s *sideway.Batch, b *side) {
				s.Flush(1, must(b.pd.AllocMR(8, sideway.RemoteWrite)).Remote(), sideway.FlushGlobal)
			}, sideway.StatusRemoteAccessError,
		},
		"a QP without the right": {
			func(s *sideway.Batch, b *side) { s.Flush(1, b.mr.Remote(), sideway.FlushPersistent) }, sideway.StatusRemoteInvalidRequest,
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := flushable().pair(t)
			a.mustPost(func(s *sideway.Batch) { c.add(s, b) })
			a.ended(a.sendCQ, 1, c.want)
		})
	}
}

func TestFlushRightsOfAnMR(t *testing.T) {
	dev := sidewaytest.Open(t)
	pd := must(dev.AllocPD())
	_, err := pd.AllocMR(8, sideway.FlushGlobal)
	if !dev.Attributes().Features.FlushAccess {
		requireRefused(t, err, "has no flush")
		require.ErrorIs(t, err, errors.ErrUnsupported)
		return
	}
	require.NoError(t, err)
	requireWords(t, errOf(pd.AllocMR(8, sideway.FlushPersistent)), "needs persistent memory")
}

func TestAtomicWriteAndFlushAreRefusedWhereTheDeviceLacksThem(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RC)
	for _, dev := range []*sideway.Device{
		sidewaytest.Open(t), sidewaytest.NewDevice(t, sidewaytest.Shape{Features: &sideway.Features{}}).Device,
	} {
		e := (&setup{dev: dev, access: sideway.RemoteWrite, qp: noInline}).reset(t)
		features := dev.Attributes().Features
		err := e.post(func(s *sideway.Batch) { s.AtomicWrite(1, e.mr.Remote(), 1) })
		requireRefused(t, err) // if for nothing else, then since the QP is in RESET
		require.Equal(t, !features.AtomicWrite, errors.Is(err, errors.ErrUnsupported), "%v", err)
		err = e.post(func(s *sideway.Batch) { s.Flush(1, e.mr.Remote(), sideway.FlushGlobal) })
		requireRefused(t, err)
		require.Equal(t, !features.Flush, errors.Is(err, errors.ErrUnsupported), "%v", err)
	}
}

func noInline(b sideway.QPBuilder) sideway.QPBuilder { return b.MaxInlineData(0) }

// The tests above skip by feature, so this one makes sure that the features are found where they exist.
func TestSoftRoCEReportsItsNewerFeatures(t *testing.T) {
	dev := sidewaytest.Open(t)
	if !testbed.InVM() || dev.Transport() != sideway.TransportRoCE {
		t.Skip("this needs Soft-RoCE in the virtual machine")
	}
	features, newer := dev.Attributes().Features, testbed.Kernel() != "6.1"
	require.True(t, features.SRQResize)
	require.True(t, features.ChosenAddress)
	require.Equal(t, newer, features.AtomicWrite)
	require.Equal(t, newer, features.FlushAccess)
	require.Equal(t, newer && os.Getenv("RDMA_CORE") != "", features.Flush, "Debian's rdma-core has no flush, and $RDMA_CORE has")
}

func TestWrongAtomicWritesAndFlushesAreRefused(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device
	a, b := setup{dev: dev}.pair(t)
	remote := b.mr.Remote()
	for want, add := range map[string]func(*sideway.Batch){
		"a target of 8 bytes, but it has 7":     func(s *sideway.Batch) { s.AtomicWrite(1, remote.Range(0, 7), 1) },
		"aligned to 8":                          func(s *sideway.Batch) { s.AtomicWrite(1, remote.Range(4, 8), 1) },
		"remote range lies outside":             func(s *sideway.Batch) { s.FlushRegion(1, remote.Range(-1, 8), sideway.FlushGlobal) },
		"Add does not apply to an atomic write": func(s *sideway.Batch) { s.AtomicWrite(1, remote, 1).Add(a.mr.All()) },
		"Inline does not apply to a flush":      func(s *sideway.Batch) { s.Flush(1, remote, sideway.FlushGlobal).Inline() },
		"placement is none":                     func(s *sideway.Batch) { s.Flush(1, remote, 0) },
		"placement is RemoteWrite":              func(s *sideway.Batch) { s.Flush(1, remote, sideway.RemoteWrite) },
		"use FlushRegion":                       func(s *sideway.Batch) { s.Flush(1, sideway.NewRemoteBuffer(0, math.MaxInt, 1), sideway.FlushGlobal) },
	} {
		requireRefused(t, a.post(add), want)
	}
	uc, _ := setup{dev: dev, transport: qpstate.UC}.pair(t)
	requireRefused(t, uc.post(func(s *sideway.Batch) { s.AtomicWrite(1, remote, 1) }), "UC, which cannot do an atomic write")
}

func TestDataInOrderAnswersForSendsWritesAndReads(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RC)
	e := (&setup{access: sideway.LocalWrite, qp: noInline}).reset(t)
	handle := must(sideway.As[sideway.RCReset](e.qp))
	for _, op := range []sideway.Opcode{sideway.OpSend, sideway.OpWrite, sideway.OpRead} {
		require.Equal(t, sideway.OrderNone, must(handle.DataInOrder(op)), "no device here promises an order in RESET")
	}
	requireRefused(t, errOf(e.qp.DataInOrder(sideway.OpFetchAdd)), "must be OpSend, OpWrite or OpRead")
	require.NoError(t, e.qp.Close())
	require.ErrorIs(t, errOf(e.qp.DataInOrder(sideway.OpSend)), sideway.ErrClosed)
}

func TestUnsignaledSendIsRefusedBeforeTheDriverOfEFA(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.EFA}).Device
	small := func(b sideway.QPBuilder) sideway.QPBuilder { return noInline(b).MaxSendSGE(1).MaxRecvSGE(1) }
	a, b := setup{dev: dev, transport: qpstate.UD, access: sideway.LocalWrite, qp: small}.pair(t)
	peer := must(a.qp.DestinationOf(b.addr))
	err := a.post(func(s *sideway.Batch) {
		s.SendTo(1, a.mr.Range(0, 8), peer)
		s.SendTo(2, a.mr.Range(0, 8), peer).Unsignaled()
	})
	requireRefused(t, err, "request 2", "no unsignaled sends")
	require.ErrorIs(t, err, errors.ErrUnsupported)
	a.mustPost(func(s *sideway.Batch) { s.SendTo(3, a.mr.Range(0, 8), peer) })
	a.sent(3, sideway.OpSend)
}

func TestAtomicWritesAndFlushesKeepTheirOrderUnderLoss(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	s := flushable()
	s.dev = dev.Device
	s.opts.Timeout = new(qpstate.Timeout(8))
	a, b := s.pair(t)
	require.NoError(t, dev.SetLoss(1, 0.05, 1))
	for round := range uint64(100) {
		data := a.fill(0, 8)
		a.mustPost(func(s *sideway.Batch) {
			s.AtomicWrite(1, b.mr.Remote(), round).Unsignaled()
			s.AtomicWrite(2, b.mr.Remote().Range(8, 8), round).Unsignaled()
			s.Write(3, data, b.mr.Remote()).Unsignaled()
			s.Flush(4, b.mr.Remote(), sideway.FlushGlobal)
		})
		a.sent(4, sideway.OpFlush)
		require.Equal(t, data.Bytes(), b.bytes(0, 8), "the write came after the atomic write")
		require.Equal(t, round, binary.NativeEndian.Uint64(b.bytes(8, 8)))
	}
}
