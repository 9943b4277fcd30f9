package soft

// This file impairs a port's wire: it loses packets, delays them, and limits their rate. The
// requester applies the wires of both ends to what it sends. No packet is queued or copied for that:
//
//  1. The requester reserves time for the next slice of a message, on the wire that the data leaves
//     by and on the one that it arrives by.
//  2. A timer wakes it when the slice would have arrived, and only then is the slice executed.
//  3. The request completes one delay later, when its acknowledgement would be back.
//
// A reservation starts when the slice was ready, which may be in the past. So requests that
// were posted together share one delay, and a timer that fires late costs no bandwidth.

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	// sliceTime is how long one QP keeps a wire to itself. Go's timers are no finer in an idle process.
	sliceTime = time.Millisecond
	// burstTime is how far a QP may run ahead of the wire, so that a small message on an
	// idle wire needs no timer.
	burstTime = 50 * time.Microsecond
	// maxCatchUp is how far in the past a reservation may start. It limits the burst of a QP that was kept
	// from sending.
	maxCatchUp = 20 * time.Millisecond
)

// wire is the state of a port's cable. No other lock is taken under its own.
type wire struct {
	mu     sync.Mutex
	loss   float64
	random *rand.Rand
	delay  time.Duration
	mbps   int          // 0 for no limit
	free   [2]time.Time // when each direction has carried all that was reserved
}

type direction int

const (
	outbound direction = iota
	inbound
)

// SetLoss makes a port lose each packet, in or out, with a probability. The same seed and
// the same traffic lose the same packets.
func (d *Device) SetLoss(port uint8, rate float64, seed uint64) error {
	if !(rate >= 0 && rate <= 1) {
		return errors.Errorf("the rate of loss is %v: use 0 to 1, such as 0.02 for 2%%", rate)
	}
	return d.changeWire(port, func(w *wire) { w.loss, w.random = rate, rand.New(rand.NewPCG(seed, 0)) })
}

// SetDelay sets how long each packet takes to get in or out of a port.
func (d *Device) SetDelay(port uint8, delay time.Duration) error {
	if delay < 0 {
		return errors.Errorf("the delay is %v: use a positive one, or 0 for none", delay)
	}
	return d.changeWire(port, func(w *wire) { w.delay = delay })
}

// SetSpeed limits the payload that a port carries in each direction, in megabits a second.
func (d *Device) SetSpeed(port uint8, mbps int) error {
	if mbps < 0 {
		return errors.Errorf("the speed is %d Mb/s: use a positive one, or 0 for no limit", mbps)
	}
	return d.changeWire(port, func(w *wire) { w.mbps = mbps })
}

func (d *Device) changeWire(port uint8, change func(*wire)) error {
	p, err := d.findPort(port)
	if err != nil {
		return err
	}
	p.wire.mu.Lock()
	defer p.wire.mu.Unlock()
	change(&p.wire)
	d.impaired.Store(true)
	return nil
}

func (w *wire) settings() (delay time.Duration, mbps int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.delay, w.mbps
}

// reserve books the wire for bytes that are ready at the given time, and returns when it will have carried
// them.
func (w *wire) reserve(way direction, ready time.Time, bytes uint32) time.Time {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.mbps == 0 {
		return ready
	}
	const bitsPerByte = 8
	busy := time.Duration(bytes) * bitsPerByte * time.Microsecond / time.Duration(w.mbps)
	w.free[way] = later(w.free[way], ready).Add(busy)
	return w.free[way]
}

// passes draws the fate of that many packets, and returns how many get through before the first is lost.
func (w *wire) passes(packets uint32) uint32 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.loss == 0 {
		return packets
	}
	for i := range packets {
		if w.random.Float64() < w.loss {
			return i
		}
	}
	return packets
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}

// path is the wires between two QPs. far is nil if the peer is on the same port or in another process, and
// for a multicast.
type path struct{ near, far *wire }

func (q *qp) pathTo(peer *qp, r *route) path {
	way := path{near: &q.port.wire}
	if peer == nil {
		return way
	}
	for _, p := range peer.dev.ports {
		if p != q.port && p.isDestination(r) {
			way.far = &p.wire
		}
	}
	return way
}

// settings returns the delay of the whole path, and the size of a slice on it, which is at most limit.
func (p path) settings(limit uint32) (total time.Duration, slice uint32) {
	for _, w := range [...]*wire{p.near, p.far} {
		if w == nil {
			continue
		}
		delay, mbps := w.settings()
		total += delay
		if mbps > 0 {
			bytes := min(int64(mbps), int64(limit)) * sliceTime.Microseconds() / 8
			limit = uint32(min(int64(limit), max(bytes, int64(mtu.MTU4096.Bytes()))))
		}
	}
	return total, limit
}

func (p path) reserve(op driver.SendOp, ready time.Time, bytes uint32) time.Time {
	near := outbound
	far := inbound
	if op == driver.OpRead {
		near = inbound
		far = outbound
	}
	carried := p.near.reserve(near, ready, bytes)
	if p.far != nil {
		carried = later(carried, p.far.reserve(far, ready, bytes))
	}
	return carried
}

func (p path) passes(packets uint32) uint32 {
	packets = p.near.passes(packets)
	if p.far != nil {
		packets = p.far.passes(packets)
	}
	return packets
}

// pacer is the state of a send queue on an impaired path.
type pacer struct {
	reserved bool          // the queue holds a reservation
	credit   uint32        // bytes that are left of the reservation
	arrival  time.Time     // when those bytes arrive
	delay    time.Duration // the path's delay when they were reserved
	ready    time.Time     // the earliest start of the next reservation
	loseNext bool          // the next packet has been drawn to be lost
	resent   bool          // the next packet has been lost before

	timer  *time.Timer
	wakeAt time.Time // zero while the timer is not running
}

// timing is when a request was posted, and when its acknowledgement is back, on an impaired path.
type timing struct{ postedAt, ackAt time.Time }

// transmitImpaired is transmit for wires that may lose packets, delay them or limit their rate.
func (q *qp) transmitImpaired(w *sendWQE, p *packet, peer *qp, limit uint32) bool {
	sq := &q.sq
	pace := &q.sq.pace
	way := q.pathTo(peer, p.route)
	now := time.Now()
	q.notePosts(w, now)
	if !pace.reserved {
		q.reserve(w, way, limit, now)
	}
	if pace.arrival.After(now) {
		q.wakeAt(pace.arrival)
		return false
	}

	size := min(pace.credit, p.total-p.offset)
	if w.Flags&driver.Inline == 0 && q.transport != qpstate.UD {
		size = min(size, w.from(p.offset).Len)
	}
	packetSize := uint32(p.mtu.Bytes())
	count := packets(size, p.mtu)
	passed := uint32(0)
	if !pace.loseNext {
		passed = way.passes(count)
	}
	pace.loseNext = passed > 0 && passed < count
	size = min(size, max(passed, 1)*packetSize)
	// Only a later packet can tell the responder of a loss, or stand in for a lost acknowledgement.
	lastOut := p.offset+size == p.total && sq.sent+1 == sq.wqes.len

	lose := loseNothing
	switch {
	case passed == 0 && q.transport == qpstate.RC:
		sq.counts[discarded]++
		q.resend(lastOut, now)
		return true
	case passed == 0:
		sq.counts[discarded]++
		lose = losePacket
	case lastOut && q.transport == qpstate.RC && w.Op != driver.OpRead && way.passes(1) == 0:
		sq.counts[discarded]++
		lose = loseReply
	}

	attempt := sq.attempt
	if !q.deliver(w, p, peer, size, lose) {
		return false
	}
	if sq.attempt != attempt {
		return true // the reply has made the queue start again
	}
	if pace.resent {
		pace.resent = false
		sq.timeouts = 0
	}
	pace.credit -= size
	pace.reserved = pace.credit > 0
	if w.done && q.transport == qpstate.RC && pace.delay > 0 {
		w.awaitsAck = true
		w.ackAt = pace.arrival.Add(pace.delay)
	}
	return true
}

// notePosts records now as the time of posting for w, and for the requests that were posted since the last
// call.
func (q *qp) notePosts(w *sendWQE, now time.Time) {
	wqes := &q.sq.wqes
	for i := wqes.len - 1; i >= 0 && !wqes.at(i).hasPostTime; i-- {
		wqes.at(i).hasPostTime = true
		wqes.at(i).postedAt = now
	}
	if !w.hasPostTime {
		w.hasPostTime = true
		w.postedAt = now
	}
}

// reserve books the path for the next slice of w.
func (q *qp) reserve(w *sendWQE, way path, limit uint32, now time.Time) {
	pace := &q.sq.pace
	delay, slice := way.settings(limit)
	ready := later(later(pace.ready, w.postedAt), now.Add(-delay-maxCatchUp))
	pace.reserved = true
	pace.delay = delay
	pace.credit = min(slice, uint32(w.total)-q.sq.offset)
	pace.ready = way.reserve(w.Op, ready, pace.credit)
	pace.arrival = later(ready, pace.ready.Add(-burstTime)).Add(delay)
}

// resend arranges for a lost RC packet to be sent again. A responder asks for that when the next packet
// arrives, but only once. If there is no next packet (lastOut), or the packet is lost again, the requester
// waits out its timeout.
func (q *qp) resend(lastOut bool, now time.Time) {
	sq := &q.sq
	pace := &q.sq.pace
	if lastOut || pace.resent {
		pace.reserved = false
		pace.ready = now.Add(q.ackTimeout())
		q.awaitTimeout()
	} else {
		sq.counts[retries]++
		pace.arrival = later(pace.arrival, now.Add(-maxCatchUp)).Add(2 * pace.delay)
		pace.ready = pace.ready.Add(2 * pace.delay)
	}
	pace.resent = true
}

// ackIsBack reports whether the delayed acknowledgement of w has arrived. If not, it sets a timer for then.
func (q *qp) ackIsBack(w *sendWQE) bool {
	if time.Until(w.ackAt) <= 0 {
		return true
	}
	q.wakeAt(w.ackAt)
	return false
}

// wakeAt makes sure that processSends runs at the given time or before.
func (q *qp) wakeAt(when time.Time) {
	pace := &q.sq.pace
	if !pace.wakeAt.IsZero() && !pace.wakeAt.After(when) {
		return
	}
	pace.wakeAt = when
	if pace.timer != nil {
		pace.timer.Reset(time.Until(when))
		return
	}
	pace.timer = time.AfterFunc(time.Until(when), func() {
		q.sq.mu.Lock()
		pace.wakeAt = time.Time{}
		q.processSendsAndUnlock()
	})
}

// stop stops the timer and forgets the reservation.
func (p *pacer) stop() {
	if p.timer != nil {
		p.timer.Stop()
	}
	*p = pacer{timer: p.timer}
}
