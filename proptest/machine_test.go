//go:build rxe || model

package proptest_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	remoteRights = qpstate.RemoteRead | qpstate.RemoteWrite | qpstate.RemoteAtomic
	programQKey  = qpstate.QKey(0x5eed)
	// rnrTimer is 1.28 ms: one tick of the kernel's clock, as any shorter one would be.
	rnrTimer   = qpstate.RNRTimer(14)
	threeTicks = 12 * time.Millisecond
)

// freshMemory is what each side starts with.
var freshMemory = func() (memory [2][3 * areaLen]byte) {
	for s := range memory {
		_, _ = rand.NewChaCha8([32]byte{byte(s)}).Read(memory[s][:]) // never fails
	}
	return memory
}()

// machine runs programs on a device, one after another.
type machine struct {
	*testDevice
	extendedCQ *sideway.CQ
	ends       [2]end
	rights     qpstate.Access // all the remote ones that the device has

	// ignoreWireLen is set if the real device is on InfiniBand, whose header is not the IPv4 one that soft0 writes.
	ignoreWireLen bool

	layout
	link
	receives map[uint64]receive
}

// end is one side of a machine.
type end struct {
	memory  []byte
	local   *sideway.MR
	regions map[keyName]*sideway.MR

	qp     *sideway.QP // nil once closed
	num    qpstate.QPNum
	srq    *sideway.SRQ
	window *sideway.MW // nil on a device that has none
	id     *cm.ID      // on iWARP
}

func newMachine(t *testing.T, dev *sideway.Device) *machine {
	m := &machine{testDevice: newTestDevice(t, dev), rights: remoteRights}
	bindRight := qpstate.WindowBind
	if dev.Transport() == sideway.TransportIWARP {
		m.rights &^= qpstate.RemoteAtomic
		bindRight = 0
	} else {
		m.extendedCQ = must(m.dev.CQBuilder().Entries(1024).Extended(true).Build())(t)
	}
	otherPD := must(m.dev.AllocPD())(t)
	for s := range m.ends {
		e := &m.ends[s]
		e.local = must(m.pd.AllocMR(len(freshMemory[s]), qpstate.LocalWrite))(t)
		e.memory = e.local.Bytes()
		target := e.memory[targetAt:]
		e.regions = map[keyName]*sideway.MR{
			keyRight:      must(m.pd.RegisterMR(target, m.rights|bindRight))(t),
			keyReadOnly:   must(m.pd.RegisterMR(target, qpstate.RemoteRead))(t),
			keyWriteOnly:  must(m.pd.RegisterMR(target, qpstate.RemoteWrite))(t),
			keyAtomicOnly: must(m.pd.RegisterMR(target, m.rights&qpstate.RemoteAtomic))(t),
			keyOtherPD:    must(otherPD.RegisterMR(target, m.rights))(t),
			keySpare:      must(m.pd.RegisterMR(e.memory, m.rights))(t),
		}
		must(s, replaceSpare{side(s)}.run(m))(t)
	}
	return m
}

func (m *machine) completions() *sideway.CQ {
	if m.extended {
		return m.extendedCQ
	}
	return m.cq
}

// start readies the machine for a program, whose first step must connect. finish must follow.
func (m *machine) start(l layout) (err error) {
	m.layout = l
	m.receives = map[uint64]receive{}
	for s := range m.ends {
		e := &m.ends[s]
		copy(e.memory, freshMemory[s][:])
		if l.shared {
			e.srq, err = m.pd.SRQBuilder().MaxWR(queueDepth).MaxSGE(maxPieces).Build()
			if err != nil {
				return err
			}
		}
		e.window, err = m.newWindow()
		if err != nil {
			return err
		}
	}
	return nil
}

// The programs keep within their windows where a device would not check.
func (m *machine) newWindow() (*sideway.MW, error) {
	if !m.dev.Attributes().Features.MemoryWindows {
		return nil, nil
	}
	window, err := m.pd.AllocMW()
	if err == nil {
		window.AllowWholeRegion(true)
	}
	return window, err
}

func (m *machine) finish() error {
	err := errors.Join(m.ends[0].window.Close(), m.ends[1].window.Close(), m.closeQPs())
	for s := range m.ends {
		e := &m.ends[s]
		if e.srq != nil {
			err = errors.Join(err, e.srq.Close())
		}
		e.srq = nil
	}
	return err
}

// closeQPs closes both queue pairs and their ids, and discards the completions that they leave.
func (m *machine) closeQPs() (err error) {
	for s := range m.ends {
		e := &m.ends[s]
		if e.id != nil {
			err = errors.Join(err, e.id.Close())
		}
		if e.qp != nil {
			err = errors.Join(err, e.qp.Close())
		}
		e.id = nil
		e.qp = nil
	}
	for done := make([]sideway.Completion, queueDepth); ; {
		n, pollErr := m.completions().Poll(done)
		if n == 0 {
			return errors.Join(err, pollErr)
		}
	}
}

func (o connect) run(m *machine) (err error) {
	m.link = o.link
	for s := range m.ends {
		e := &m.ends[s]
		if e.qp != nil {
			err = m.moveTo(side(s), qpstate.Reset)
		} else {
			e.qp, err = m.newQP(e.srq)
		}
		if err != nil {
			return err
		}
		e.num = e.qp.Num()
	}
	if o.waitInReset {
		time.Sleep(threeTicks)
	}
	for s, last := range o.upTo {
		for to := qpstate.Init; to <= last; to++ {
			err = errors.Join(err, m.moveTo(side(s), to))
		}
	}
	return err
}

func (m *machine) newQP(srq *sideway.SRQ) (*sideway.QP, error) {
	b := m.pd.QPBuilder().Transport(m.transport).SendCQ(m.completions()).RecvCQ(m.completions()).Extended(m.extended).
		MaxSendWR(queueDepth).MaxSendSGE(maxPieces).MaxInlineData(maxInline)
	if srq != nil {
		return b.SRQ(srq).Build()
	}
	return b.MaxRecvWR(queueDepth).MaxRecvSGE(maxPieces).Build()
}

func (m *machine) moveTo(s side, to qpstate.State) error {
	mask := qpstate.MaskState
	if to >= qpstate.Init && to <= qpstate.RTS {
		rule, _ := qpstate.Lookup(m.transport, to-1, to)
		mask = rule.Required
	}
	return m.ends[s].qp.Modify(qpstate.FromAttributes(qpstate.Attributes{
		State: to, Port: m.port.Num, Access: m.access[s], QKey: programQKey,
		AddressVector: m.self, PathMTU: m.mtu, DestQPNum: m.ends[s.peer()].num, RQPSN: m.psn[s.peer()], SQPSN: m.psn[s],
		MaxDestReadAtomic: m.served[s], MaxReadAtomic: m.reads,
		Timeout: m.timeout, MinRNRTimer: rnrTimer, RNRRetry: m.rnrRetry, RetryCount: m.retries,
	}, mask))
}

func (o modify) run(m *machine) error {
	if err := m.moveTo(o.side, o.to); err != nil || o.to != qpstate.SQD {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	return m.ends[o.side].qp.WaitPaused(ctx)
}

func (o grant) run(m *machine) error {
	return m.ends[o.side].qp.Modify(qpstate.NewQueuePairAttribute().Access(o.access))
}

func (o closeQP) run(m *machine) error {
	e := &m.ends[o.side]
	qp := e.qp
	e.qp = nil
	return errors.Join(replaceWindow(o).run(m), qp.Close())
}

func (o replaceSpare) run(m *machine) (err error) {
	e := &m.ends[o.side]
	e.regions[keyClosed] = e.regions[keySpare]
	e.regions[keySpare], err = m.pd.RegisterMR(e.memory, m.rights)
	return errors.Join(err, e.regions[keyClosed].Close())
}

func (o replaceWindow) run(m *machine) (err error) {
	e := &m.ends[o.side]
	old := e.window
	e.window, err = m.newWindow()
	return errors.Join(err, old.Close())
}

func (o postReceives) run(m *machine) error {
	e := &m.ends[o.side]
	var batch *sideway.RecvBatch
	if m.shared {
		batch = e.srq.RecvBatch()
	} else {
		batch = e.qp.RecvBatch()
	}
	for _, r := range o.receives {
		m.receives[r.id] = r
		if m.transport == qpstate.UD {
			e.takeHeader(r) // so that the memory is the same whether or not the receive completes
		}
		added := batch.Recv(r.id, e.buffer(r.buffers, 0))
		for i := 1; i < len(r.pieces); i++ {
			added.Add(e.buffer(r.buffers, i))
		}
	}
	if err := batch.Post(); err != nil || !o.flush {
		return err
	}
	state, err := e.qp.QueryState()
	if err != nil || state != qpstate.Err {
		return err
	}
	return m.moveTo(o.side, qpstate.Err)
}

func (o postSends) run(m *machine) (err error) {
	qp := m.ends[o.side].qp
	attr := qpstate.NewQueuePairAttribute()
	if o.giveUp {
		err = errors.Join(modify{o.side, qpstate.SQD}.run(m), qp.Modify(attr.Timeout(1).RetryCount(o.retries)))
	}
	if o.giveUp || o.resume {
		err = errors.Join(err, qp.Modify(attr.State(qpstate.RTS)))
	}
	batch := qp.Batch()
	for _, r := range o.requests {
		added := m.add(batch, o.side, r)
		for i := 1; i < len(r.pieces); i++ {
			added.Add(m.ends[o.side].buffer(r.buffers, i))
		}
		for _, flag := range []struct {
			set   bool
			apply func() sideway.Request
		}{{r.inline, added.Inline}, {r.fence, added.Fence}, {r.solicited, added.Solicited}, {r.unsignaled, added.Unsignaled}} {
			if flag.set {
				flag.apply()
			}
		}
	}
	return errors.Join(err, batch.Post())
}

func (m *machine) add(batch *sideway.Batch, s side, r request) (added sideway.Request) {
	own := &m.ends[s]
	peer := &m.ends[s.peer()]
	buf := own.buffer(r.buffers, 0)
	switch {
	case m.transport == qpstate.UD:
		to := sideway.Destination{AH: m.selfAH, QPNum: peer.num, QKey: programQKey}
		if r.key == keyWrong {
			to.QKey++
		}
		added = batch.SendTo(r.id, buf, to)
	case r.verb == verbSendInvalidate:
		return batch.Send(r.id, buf).Invalidate(peer.remote(r).Key())
	case r.sends():
		added = batch.Send(r.id, buf)
	case r.writes():
		added = batch.Write(r.id, buf, peer.remote(r))
	case r.verb == verbRead:
		return batch.Read(r.id, buf, peer.remote(r))
	case r.verb == verbFetchAdd:
		return batch.FetchAdd(r.id, buf, peer.remote(r), r.value)
	case r.verb == verbCompareSwap:
		return batch.CompareSwap(r.id, buf, peer.remote(r), r.compare, r.value)
	case r.verb == verbBind:
		return batch.Bind(r.id, own.window, own.regions[keyRight].Range(buf.Offset()-targetAt, buf.Len()), r.access)
	default:
		return batch.Invalidate(r.id, own.remote(r).Key())
	}
	if r.verb == verbSendImm || r.verb == verbWriteImm {
		added.Imm(uint32(r.value))
	}
	return added
}

func (e *end) buffer(b buffers, i int) sideway.Buffer {
	switch {
	case len(b.pieces) == 0:
		return sideway.Buffer{}
	case b.spare:
		return e.regions[keySpare].Range(b.pieces[i].at, b.pieces[i].len)
	}
	return e.local.Range(b.pieces[i].at, b.pieces[i].len)
}

// remote is the range of e that a request names. It is made up, so only the device can refuse it.
func (e *end) remote(r request) sideway.RemoteBuffer {
	const flippedBit = 0x80 // in the byte that a bind counts up
	from := e.regions[keyRight].Remote()
	key := from.Key() ^ flippedBit
	switch r.key {
	case keyWrong:
	case keyWindow:
		from = e.window.Remote()
		key = from.Key()
	case keyWrongWindow:
		key = e.window.Remote().Key() ^ flippedBit
	default:
		key = e.regions[r.key].Remote().Key()
	}
	return sideway.NewRemoteBuffer(from.Addr()+uint64(r.offset), r.total(), key)
}

// poll adds all the completions that there are to seen.
func (m *machine) poll(seen *[2]observation) error {
	for done := make([]sideway.Completion, m.pollLen); ; {
		n, err := m.completions().Poll(done)
		if n == 0 {
			return err
		}
		for _, c := range done[:n] {
			s, q := queueOf(c.ID)
			o, err := m.outcome(c, s, q)
			if err != nil {
				return fmt.Errorf("%v: %w", c, err)
			}
			seen[s].done[q] = append(seen[s].done[q], o)
		}
	}
}

// outcome checks the numbers that are the device's own, and keeps the rest.
func (m *machine) outcome(c sideway.Completion, s side, q queue) (outcome, error) {
	e := &m.ends[s]
	o := outcome{ID: c.ID, Status: c.Status(), Opcode: c.Opcode(), Len: c.Len()}
	o.Imm, o.HasImm = c.Imm()
	key, invalidated := c.Invalidated()
	o.Invalidated = invalidated
	switch {
	case c.QPNum() != e.num:
		return o, fmt.Errorf("it is not of QP %d", e.num)
	case invalidated && key != e.window.Remote().Key():
		return o, fmt.Errorf("it invalidated %#x, not the window", key)
	case q == sendQueue || m.transport != qpstate.UD:
		return o, nil
	}
	buf := e.takeHeader(m.receives[c.ID])
	if c.Err() != nil {
		return o, nil
	}
	d, err := c.Datagram(buf)
	own := m.self.DestGID
	if err == nil && (d.SourceQPNum != m.ends[s.peer()].num || d.Header.SourceGID != own || d.Header.DestGID != own) {
		err = fmt.Errorf("it is from QP %d with header %+v", d.SourceQPNum, d.Header)
	}
	if !m.ignoreWireLen {
		o.WireLen = d.Header.PayloadLength
	}
	return o, err
}

// takeHeader returns the bytes of a UD receive, and wipes the header with its addresses from memory.
func (e *end) takeHeader(r receive) (buf []byte) {
	for _, p := range r.pieces {
		memory := e.memory[p.at:][:p.len]
		header := max(0, ah.GRHLen-len(buf))
		buf = append(buf, memory...)
		clear(memory[:min(header, p.len)])
	}
	return buf
}

// connected asks the context of the id, which ends only after the library has stopped the queue pair.
func (m *machine) connected(s side) bool {
	id := m.ends[s].id
	return id != nil && id.Context().Err() == nil
}

// observe records the completions, states and memory of both sides. The memory is not copied.
func (m *machine) observe(seen *[2]observation) error {
	err := m.poll(seen)
	for s, e := range m.ends {
		seen[s].state = closed
		seen[s].memory = e.memory
		seen[s].connected = m.connected(side(s))
		if e.qp != nil && err == nil {
			seen[s].state, err = e.qp.QueryState()
		}
	}
	return err
}
