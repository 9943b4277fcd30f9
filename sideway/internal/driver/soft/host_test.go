//go:build !rxe

package soft

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"testing"
	"time"
	"unsafe"

	"github.com/pkg/errors"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	generous  = 30 * time.Second
	hostBytes = 4 << 20
	testQKey  = 0x1234
	allRights = qpstate.LocalWrite | remoteRights | qpstate.WindowBind
)

// Host is an open device with one region and one CQ. It is exported, with methods in
// net/rpc's form, so that a test drives it alike in this process and in another.
type Host struct {
	ctx      driver.Device
	pd       driver.PD
	cq       driver.CQ
	mr       driver.MR
	memory   []byte
	source   gid.Entry
	lid      ah.LID
	qps      map[qpstate.QPNum]driver.QP
	srq      driver.SRQ // for new QPs
	opened   []driver.Object
	attached map[Contact]bool
	notified chan struct{}
	events   chan driver.EventType
}

// must is for set-up that fails only if the test is broken.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func keep[T driver.Object](h *Host, o T) T {
	h.opened = append(h.opened, o)
	return o
}

func openHost(d *Device) *Host {
	h := &Host{
		memory: make([]byte, hostBytes), qps: map[qpstate.QPNum]driver.QP{}, attached: map[Contact]bool{},
		notified: make(chan struct{}, 1), events: make(chan driver.EventType, 64),
	}
	h.ctx = keep(h, must(d.Open(func(e driver.EventType, _ uint8) { h.event(e) })))
	h.pd = keep(h, must(h.ctx.AllocPD()))
	h.cq = h.newCQ(min(1<<16, d.limits.MaxCQEntries))
	access := allRights &^ d.nic.refusedRights
	if d.features.FlushAccess {
		access |= qpstate.FlushGlobal
	}
	h.mr = keep(h, must(h.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&h.memory[0]), Len: hostBytes, Access: access})))
	h.source = must(must(h.ctx.QueryGIDs(1)).Select())
	h.lid = must(h.ctx.QueryPort(1)).LID
	return h
}

func (h *Host) newCQ(entries int) driver.CQ {
	var channel driver.Channel
	if !h.ctx.(*context).dev.nic.noCQChannel {
		channel = keep(h, must(h.ctx.CreateChannel()))
	}
	return keep(h, must(h.ctx.CreateCQ(driver.CQConfig{Entries: entries, Channel: channel, OnEvent: h.event, Notify: func() {
		select {
		case h.notified <- struct{}{}:
		default:
		}
	}})))
}

func (h *Host) event(e driver.EventType) {
	select {
	case h.events <- e:
	default:
	}
}

func (h *Host) close() (err error) {
	for c := range h.attached {
		err = cmp.Or(err, h.qps[c.Num].DetachMulticast(c.GID, c.LID))
	}
	for _, q := range h.qps {
		err = cmp.Or(err, q.Close())
	}
	for i := range h.opened {
		err = cmp.Or(err, h.opened[len(h.opened)-1-i].Close())
	}
	h.qps, h.opened, h.attached = nil, nil, nil
	return err
}

func (h *Host) addr(offset int) uint64 {
	return uint64(uintptr(unsafe.Pointer(&h.memory[0]))) + uint64(offset)
}

// Span is a part of a host's memory.
type Span struct{ Offset, Len int }

func (h *Host) sges(spans ...Span) (list []driver.SGE) {
	for _, s := range spans {
		list = append(list, driver.SGE{Addr: h.addr(s.Offset), Len: uint32(s.Len), LKey: h.mr.LKey()})
	}
	return list
}

// Contact is what a peer needs to know of a QP.
type Contact struct {
	Num  qpstate.QPNum
	GID  gid.GID
	LID  ah.LID
	Addr uint64
	RKey uint32
}

// Spec describes a QP.
type Spec struct {
	Transport qpstate.Transport
	Depth     int
}

// Create makes a QP and takes it to INIT.
func (h *Host) Create(spec Spec, c *Contact) error {
	depth, buffers, inline := cmp.Or(spec.Depth, 4096), 8, 64
	if h.ctx.(*context).dev.nic != plainNIC {
		depth, buffers, inline = cmp.Or(spec.Depth, 64), 2, 32
	}
	q, err := h.pd.CreateQP(driver.QPConfig{
		Transport: spec.Transport, SendCQ: h.cq, RecvCQ: h.cq, SRQ: h.srq, OnEvent: h.event,
		Capacity: qpstate.Capacity{MaxSendWR: depth, MaxRecvWR: depth, MaxSendSGE: buffers, MaxRecvSGE: buffers, MaxInlineData: inline},
	})
	if err != nil {
		return err
	}
	h.qps[q.Num()] = q
	*c = Contact{q.Num(), h.source.GID, h.lid, h.addr(0), h.mr.RKey()}
	return step(q, qpstate.Reset, qpstate.Attributes{State: qpstate.Init, Port: 1, Access: remoteRights | qpstate.FlushGlobal, QKey: testQKey})
}

// step makes a transition with the attributes that it requires.
func step(q driver.QP, from qpstate.State, attr qpstate.Attributes) error {
	rule, _ := qpstate.Lookup(q.(*qp).transport, from, attr.State)
	return q.Modify(&attr, rule.Required|qpstate.MaskState)
}

func (h *Host) addressOf(peer Contact) ah.Address {
	return ah.Address{
		Port: 1, DestLID: peer.LID, Global: true, DestGID: peer.GID,
		SourceGIDIndex: h.source.Index, SourceGIDSet: true, HopLimit: 64,
	}
}

// Connection takes a QP from INIT to RTS. Attr's address is filled in from Peer.
type Connection struct {
	Num  qpstate.QPNum
	Peer Contact
	Attr qpstate.Attributes
}

// usual has a PSN that soon wraps, and timers that fail within milliseconds.
var usual = qpstate.Attributes{
	PathMTU: mtu.MTU1024, RQPSN: qpstate.MaxPSN - 5, SQPSN: qpstate.MaxPSN - 5, MinRNRTimer: 12,
	MaxReadAtomic: 4, MaxDestReadAtomic: 4, Timeout: 8, RetryCount: 7, RNRRetry: 7,
}

func (h *Host) Connect(c Connection, _ *bool) error {
	attr := c.Attr
	attr.State, attr.DestQPNum, attr.AddressVector = qpstate.RTR, c.Peer.Num, h.addressOf(c.Peer)
	if err := step(h.qps[c.Num], qpstate.Init, attr); err != nil {
		return err
	}
	attr.State = qpstate.RTS
	return step(h.qps[c.Num], qpstate.RTR, attr)
}

// Receives are Count receives with ids from 0, each Stride bytes after the last.
type Receives struct {
	Num           qpstate.QPNum
	Spans         []Span
	Count, Stride int
}

func (h *Host) Receive(r Receives, _ *bool) error {
	var list driver.RecvList
	for i := range max(1, r.Count) {
		list.WRs = append(list.WRs, driver.RecvWR{ID: uint64(i), NumSGE: int32(len(r.Spans))})
		for _, s := range r.Spans {
			list.SGEs = append(list.SGEs, h.sges(Span{s.Offset + i*r.Stride, s.Len})...)
		}
	}
	var to driver.Receiver = h.qps[r.Num]
	if h.srq != nil {
		to = h.srq
	}
	_, err := to.PostRecv(&list)
	return err
}

// Request is a send-queue request, signaled unless Quiet. For UD, Key is the Q_Key.
type Request struct {
	Num           qpstate.QPNum
	ID            uint64
	Op            driver.SendOp
	Spans         []Span
	Peer          Contact
	At            int
	Key           uint32
	Flags         driver.SendFlags
	Quiet         bool
	Imm           uint32
	Operand, Swap uint64
}

func (h *Host) list(r Request) *driver.SendList {
	wr := driver.SendWR{ID: r.ID, Op: r.Op, NumSGE: int32(len(r.Spans)), Flags: r.Flags, Imm: r.Imm}
	if !r.Quiet {
		wr.Flags |= driver.Signaled
	}
	switch addr, key := r.Peer.Addr+uint64(r.At), cmp.Or(r.Key, r.Peer.RKey); {
	case h.qps[r.Num].(*qp).transport == qpstate.UD:
		handle := keep(h, must(h.pd.CreateAH(h.addressOf(r.Peer)))).Handle()
		wr.SetDestination(handle, uint32(r.Peer.Num), cmp.Or(r.Key, testQKey))
	case isAtomic(r.Op), isPlacement(r.Op):
		wr.SetAtomic(addr, key, r.Operand, r.Swap)
	default:
		wr.SetRemote(addr, key)
	}
	return &driver.SendList{WRs: []driver.SendWR{wr}, SGEs: h.sges(r.Spans...)}
}

func (h *Host) Post(r Request, _ *bool) error {
	_, err := h.qps[r.Num].PostSend(h.list(r))
	return err
}

// Await waits for n completions, parked as sideway's Wait is.
func (h *Host) Await(n int, done *[]driver.Completion) error {
	*done = make([]driver.Completion, n)
	timeout := time.After(generous)
	for got, armed := 0, false; got < n; {
		polled, err := h.cq.Poll((*done)[got:])
		got += polled
		switch {
		case err != nil:
			return err
		case polled > 0:
		case !armed:
			armed = h.cq.Arm(false) == nil
		default:
			select {
			case <-h.notified:
				armed = false
			case <-timeout:
				return errors.Errorf("got %d completions of %d", got, n)
			}
		}
	}
	return nil
}

func (h *Host) Read(s Span, data *[]byte) error {
	*data = bytes.Clone(h.memory[s.Offset:][:s.Len])
	return nil
}

// Scramble fills a span with bytes that its offset determines.
func (h *Host) Scramble(s Span, _ *bool) error {
	copy(h.memory[s.Offset:], pattern(s))
	return nil
}

func pattern(s Span) []byte {
	data := make([]byte, s.Len)
	_, _ = rand.NewChaCha8([32]byte{byte(s.Offset), byte(s.Offset >> 8), byte(s.Offset >> 16)}).Read(data)
	return data
}

func (h *Host) Query(num qpstate.QPNum, attr *qpstate.Attributes) (err error) {
	*attr, err = h.qps[num].Query()
	return err
}

func (h *Host) Counter(name string, n *uint64) error {
	all, err := h.ctx.Counters(1)
	*n = all[name]
	return err
}

// Attach joins the QP to the group that is its GID.
func (h *Host) Attach(c Contact, _ *bool) error {
	h.attached[c] = true
	return h.qps[c.Num].AttachMulticast(c.GID, c.LID)
}

// peer is a host in this process or another, with its calls checked.
type peer struct {
	t      testing.TB
	*Host  // nil if in another process
	remote func(method string, arg, result any) error
}

func newPeer(t testing.TB, d *Device) *peer {
	h := openHost(d)
	t.Cleanup(func() { require.NoError(t, h.close()) })
	return &peer{t: t, Host: h}
}

// shaped returns a peer on a device of its own.
func shaped(t testing.TB, shape Shape) (*peer, *Device) {
	d, err := New(shape)
	require.NoError(t, err)
	return newPeer(t, d), d
}

func call[A, R any](p *peer, name string, method func(*Host, A, *R) error, arg A) (result R) {
	p.t.Helper()
	if p.Host != nil {
		require.NoError(p.t, method(p.Host, arg, &result))
	} else {
		require.NoError(p.t, p.remote("Host."+name, arg, &result))
	}
	return result
}

func (p *peer) read(s Span) []byte         { return call(p, "Read", (*Host).Read, s) }
func (p *peer) scramble(s Span)            { call(p, "Scramble", (*Host).Scramble, s) }
func (p *peer) counter(name string) uint64 { return call(p, "Counter", (*Host).Counter, name) }

func (p *peer) await(n int) []driver.Completion {
	p.t.Helper()
	return call(p, "Await", (*Host).Await, n)
}

// expect waits for completions with these statuses, in order.
func (p *peer) expect(want ...driver.Status) []driver.Completion {
	p.t.Helper()
	done := p.await(len(want))
	for i, c := range done {
		require.Equal(p.t, want[i], c.Status, "completion %d", i)
	}
	return done
}

func (p *peer) succeed(n int) []driver.Completion {
	p.t.Helper()
	return p.expect(make([]driver.Status, n)...)
}

func (p *peer) expectNone() {
	p.t.Helper()
	require.Zero(p.t, must(p.cq.Poll(make([]driver.Completion, 1))))
}

// expectEvents checks all the events since it was last called.
func (p *peer) expectEvents(want ...driver.EventType) {
	p.t.Helper()
	var got []driver.EventType
	for len(p.events) > 0 {
		got = append(got, <-p.events)
	}
	require.Equal(p.t, want, got)
}

// end is a QP of a peer.
type end struct {
	*peer
	Contact
	other Contact
}

func (p *peer) create(spec Spec) *end {
	return &end{peer: p, Contact: call(p, "Create", (*Host).Create, spec)}
}

func (e *end) qp() driver.QP { return e.qps[e.Num] }

func (e *end) connect(to Contact, attr qpstate.Attributes) *end {
	e.other = to
	call(e.peer, "Connect", (*Host).Connect, Connection{e.Num, to, attr})
	return e
}

func pair(a, b *peer, transport qpstate.Transport) (x, y *end) {
	x, y = a.create(Spec{Transport: transport}), b.create(Spec{Transport: transport})
	return x.connect(y.Contact, usual), y.connect(x.Contact, usual)
}

func (e *end) request(r Request) Request {
	r.Num, r.Peer = e.Num, cmp.Or(r.Peer, e.other)
	return r
}

func (e *end) post(r Request) {
	e.t.Helper()
	call(e.peer, "Post", (*Host).Post, e.request(r))
}

func (e *end) send(spans ...Span) { e.post(Request{Op: driver.OpSend, Spans: spans}) }

func (e *end) receive(spans ...Span) { e.receiveMany(1, 0, spans...) }

func (e *end) receiveMany(count, stride int, spans ...Span) {
	call(e.peer, "Receive", (*Host).Receive, Receives{e.Num, spans, count, stride})
}

func (e *end) query() qpstate.Attributes { return call(e.peer, "Query", (*Host).Query, e.Num) }

func (e *end) moveTo(state qpstate.State) {
	e.t.Helper()
	require.NoError(e.t, step(e.qp(), e.query().State, qpstate.Attributes{State: state}))
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(generous); !condition(); time.Sleep(time.Millisecond) {
		require.True(t, time.Now().Before(deadline), "the condition never held")
	}
}
