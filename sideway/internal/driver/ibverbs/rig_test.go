//go:build (rxe || model) && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"crypto/rand"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	patience   = 30 * time.Second
	rigQKey    = 0x1234
	rigAccess  = qpstate.LocalWrite | qpstate.RemoteWrite | qpstate.RemoteRead | qpstate.RemoteAtomic
	rigMemory  = 1 << 16
	secondHalf = rigMemory / 2
)

// rig is an open device with a region whose first half is random, and whose second is zero.
type rig struct {
	t        *testing.T
	extended bool
	device   driver.Device
	pd       driver.PD
	channel  driver.Channel
	cq       driver.CQ
	mr       driver.MR
	memory   []byte
	address  ah.Address
	events   chan driver.EventType // of every object
	notified chan struct{}
}

// own closes an object when the test ends.
func own[T driver.Object](t *testing.T, create func() (T, error)) T {
	t.Helper()
	object, err := create()
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, object.Close()) })
	return object
}

func eachInterface(t *testing.T, test func(*testing.T, *rig)) {
	t.Run("classic", func(t *testing.T) { test(t, newRig(t, testbed.Device, false)) })
	t.Run("extended", func(t *testing.T) {
		testbed.RequireRoCEOrInfiniBand(t) // all these tests connect by hand
		test(t, newRig(t, testbed.Device, true))
	})
}

func newRig(t *testing.T, name string, extended bool) *rig {
	t.Helper()
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	r := &rig{t: t, extended: extended, events: make(chan driver.EventType, 256), notified: make(chan struct{}, 1)}
	r.device = own(t, func() (driver.Device, error) {
		return Opener(name)(func(event driver.EventType, _ uint8) { r.onEvent(event) })
	})
	r.pd = own(t, r.device.AllocPD)
	r.channel = own(t, r.device.CreateChannel)
	r.cq = r.newCQ(255)

	var err error
	r.memory, err = unix.Mmap(-1, 0, rigMemory, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(r.memory)) })
	rand.Read(r.memory[:secondHalf])
	r.mr = own(t, func() (driver.MR, error) {
		return r.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&r.memory[0]), Len: rigMemory, Access: rigAccess | qpstate.WindowBind})
	})
	port, err := r.device.QueryPort(1)
	require.NoError(t, err)
	gids, err := r.device.QueryGIDs(1)
	require.NoError(t, err)
	r.address = ah.Address{Port: 1, Global: true, DestLID: port.LID, SourceGIDIndex: testbed.GIDIndex, SourceGIDSet: true, HopLimit: 64}
	if testbed.GIDIndex < len(gids) { // a device that a test has added may have no address
		r.address.DestGID = gids[testbed.GIDIndex].GID
	}
	return r
}

func (r *rig) onEvent(event driver.EventType) {
	select {
	case r.events <- event:
	default:
	}
}

func (r *rig) awaitEvent(want driver.EventType) {
	r.t.Helper()
	for timeout := time.After(patience); ; {
		select {
		case event := <-r.events:
			if event == want {
				return
			}
		case <-timeout:
			r.t.Fatalf("no event %d", want)
		}
	}
}

func (r *rig) cqConfig(entries int) driver.CQConfig {
	return driver.CQConfig{Entries: entries, Channel: r.channel, Extended: r.extended, OnEvent: r.onEvent, Notify: func() {
		select {
		case r.notified <- struct{}{}:
		default:
		}
	}}
}

func (r *rig) newCQ(entries int) driver.CQ {
	return own(r.t, func() (driver.CQ, error) { return r.device.CreateCQ(r.cqConfig(entries)) })
}

func (r *rig) qpConfig(transport qpstate.Transport) driver.QPConfig {
	inline := 128
	if testbed.IWARP() {
		inline = 64 // siw takes at most 80
	}
	return driver.QPConfig{
		Transport: transport, SendCQ: r.cq, RecvCQ: r.cq, Extended: r.extended, OnEvent: r.onEvent,
		Capacity: qpstate.Capacity{MaxSendWR: 15, MaxRecvWR: 15, MaxSendSGE: 4, MaxRecvSGE: 4, MaxInlineData: inline},
	}
}

// looped makes a QP in RTS whose peer is itself.
func (r *rig) looped(config driver.QPConfig) driver.QP {
	r.t.Helper()
	testbed.RequireRoCEOrInfiniBand(r.t)
	qp := own(r.t, func() (driver.QP, error) { return r.pd.CreateQP(config) })
	r.bringUp(qp, config.Transport)
	return qp
}

func (r *rig) attributes(qp driver.QP) qpstate.Attributes {
	return qpstate.Attributes{
		Port: 1, Access: rigAccess, QKey: rigQKey, AddressVector: r.address, PathMTU: mtu.MTU1024, DestQPNum: qp.Num(),
		RQPSN: 77, SQPSN: 77, MaxReadAtomic: 4, MaxDestReadAtomic: 8, MinRNRTimer: 12, Timeout: 20, RetryCount: 6, RNRRetry: 5,
	}
}

func (r *rig) bringUp(qp driver.QP, transport qpstate.Transport) {
	r.t.Helper()
	const path = qpstate.MaskAddressVector | qpstate.MaskPathMTU | qpstate.MaskDestQPNum | qpstate.MaskRQPSN
	masks := map[qpstate.Transport][3]qpstate.Mask{
		qpstate.UD: {qpstate.MaskQKey},
		qpstate.UC: {qpstate.MaskAccess, path},
		qpstate.RC: {
			qpstate.MaskAccess, path | qpstate.MaskMaxDestReadAtomic | qpstate.MaskMinRNRTimer,
			qpstate.MaskTimeout | qpstate.MaskRetryCount | qpstate.MaskRNRRetry | qpstate.MaskMaxReadAtomic,
		},
	}[transport]
	attrs := r.attributes(qp)
	for i, common := range []qpstate.Mask{qpstate.MaskPKeyIndex | qpstate.MaskPort, 0, qpstate.MaskSQPSN} {
		attrs.State++
		require.NoError(r.t, qp.Modify(&attrs, qpstate.MaskState|common|masks[i]))
	}
}

func (r *rig) addr(offset int) uint64 { return uint64(uintptr(unsafe.Pointer(&r.memory[offset]))) }

func (r *rig) sge(offset, length int) driver.SGE {
	return driver.SGE{Addr: r.addr(offset), Len: uint32(length), LKey: r.mr.LKey()}
}

// request is a signaled request aimed at the second half, with junk where a reused descriptor has it.
func (r *rig) request(id uint64, op driver.SendOp, sges int) driver.SendWR {
	wr := driver.SendWR{ID: id, Op: op, NumSGE: int32(sges), Flags: driver.Signaled, Imm: 0xdeadbeef}
	wr.SetRemote(r.addr(secondHalf), r.mr.RKey())
	return wr
}

func (r *rig) post(qp driver.QP, sges []driver.SGE, wrs ...driver.SendWR) {
	r.t.Helper()
	n, err := qp.PostSend(&driver.SendList{WRs: wrs, SGEs: sges, Fits: true})
	require.NoError(r.t, err)
	require.Len(r.t, wrs, n)
}

func (r *rig) receive(queue driver.Receiver, id uint64, sges ...driver.SGE) {
	r.t.Helper()
	n, err := queue.PostRecv(&driver.RecvList{WRs: []driver.RecvWR{{ID: id, NumSGE: int32(len(sges))}}, SGEs: sges})
	require.NoError(r.t, err)
	require.Equal(r.t, 1, n)
}

// poll takes count completions, with room for more so that polls run dry.
func (r *rig) poll(count int) []driver.Completion {
	r.t.Helper()
	done := make([]driver.Completion, count+4)
	got := 0
	for deadline := time.Now().Add(patience); got < count; runtime.Gosched() {
		n, err := r.cq.Poll(done[got:])
		if got += n; err != nil || time.Now().After(deadline) {
			r.t.Fatalf("%d of %d completions: %v", got, count, err)
		}
	}
	require.Equal(r.t, count, got)
	return done[:count]
}

// succeeded polls, and returns the completions by id.
func (r *rig) succeeded(count int) map[uint64]driver.Outcome {
	r.t.Helper()
	byID := make(map[uint64]driver.Outcome)
	for _, c := range r.poll(count) {
		if c.Status != driver.Success {
			r.t.Fatalf("request %d has status %d", c.ID, c.Status)
		}
		byID[c.ID] = c.Outcome
	}
	require.Len(r.t, byID, count)
	return byID
}
