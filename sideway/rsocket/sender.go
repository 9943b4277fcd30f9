package rsocket

import (
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	// pieceSize is how much of a large write is copied before it is sent, so that the two overlap.
	// It is also the size of io.Copy's buffer, which ReadFrom and WriteTo keep to.
	pieceSize = 32 << 10
	// maxMessage bounds a data message that joins pieces which had to wait. It is well within any port's limit.
	maxMessage = 256 << 10
	// spareCredits is how many credits are left unused. A C peer posts no receives beyond its credits,
	// and none while its program is busy. A control message that found no receive would hold up the keepalive.
	spareCredits = 32
)

// sender is the state of the stream to the peer. Its positions count bytes from the start of the
// stream, and keep this order:
//
//	acked ≤ sent ≤ taken ≤ limit
//
// The fields that are not atomic need the connection's lock.
type sender struct {
	ring []byte
	mr   *sideway.MR

	// taken is what the writer has put into the ring. The writer advances it without the lock.
	taken atomic.Uint64
	// limit is as far as both the ring and the peer have room. It is 0 while the writer must
	// take the lock: after stop or pause, and while there is an overflow.
	limit atomic.Uint64
	// sent is what has been posted.
	sent atomic.Uint64
	// merging tells the writer that a completion is on its way, whose handler will send what the
	// writer adds meanwhile. The writer then need not take the lock.
	merging atomic.Bool

	// staging is the buffer into which ReadFrom reads when the ring has less than a piece free.
	// overflow is the part of it that belongs to the stream, and has not entered the ring yet.
	staging, overflow []byte

	acked    uint64    // what has completed, so that its place in the ring is free
	inFlight int       // the data messages that have not completed
	lastPost time.Time // of a small write; see burstGap
	noDelay  bool
	blocked  bool // a writer waits for space

	targets       [slotCount]sideway.RemoteBuffer // the unwritten rest of the offer from each of our slots
	currentTarget int                             // the one that is being filled
	offers        uint64                          // how many the peer has made
	peerRoom      uint64                          // the position at the end of its last offer

	credits      int    // how many data messages may follow a grant, as in the peer's hello
	spareCredits int    // how many of those we leave unused
	messages     uint16 // the data messages sent, modulo 2^16
	uncredited   int    // the data messages sent that no grant has accounted for yet

	stopped    error   // why no more bytes are taken, or nil
	length     uint64  // the length of the stream, once it has stopped
	endMessage message // msgShutdown or msgDisconnect, while it waits to follow the data; otherwise 0
}

func (s *sender) init(mr *sideway.MR, ringSize int) {
	s.mr = mr
	s.ring = mr.Bytes()[:ringSize:ringSize]
}

// start takes the first offer and the first credits, from the peer's hello.
func (s *sender) start(peer hello) {
	s.credits = peer.credits
	s.spareCredits = min(spareCredits, peer.credits/2)
	s.targets[0] = peer.buffer
	s.offers = 1
	s.peerRoom = uint64(peer.buffer.Len())
}

func (s *sender) stagingBuffer() []byte {
	if s.staging == nil {
		s.staging = make([]byte, pieceSize)
	}
	return s.staging
}

// absorbOverflow moves as much of the overflow into the ring as both the ring and the peer have room for.
func (s *sender) absorbOverflow() {
	for len(s.overflow) > 0 {
		s.limit.Store(0)
		taken := s.taken.Load()
		rest := s.ring[taken%uint64(len(s.ring)):]
		n := copy(rest[:min(uint64(len(rest)), s.roomEnd()-taken)], s.overflow)
		if n == 0 {
			return
		}
		s.overflow = s.overflow[n:]
		s.taken.Add(uint64(n))
	}
}

// roomEnd returns the position up to which both the ring and the peer have room.
func (s *sender) roomEnd() uint64 { return min(s.peerRoom, s.acked+uint64(len(s.ring))) }

// space returns where the writer may put its next bytes. It needs no lock.
func (s *sender) space() []byte {
	limit := s.limit.Load() // This is read first, since absorbOverflow advances taken while the limit is 0.
	from := s.taken.Load()
	if from >= limit {
		return nil
	}
	rest := s.ring[from%uint64(len(s.ring)):]
	n := min(uint64(len(rest)), limit-from, pieceSize)
	return rest[:n:n]
}

// updateLimit lets the writer use the room that completions and offers have made.
func (s *sender) updateLimit() {
	limit := s.roomEnd()
	if s.stopped == nil && len(s.overflow) == 0 && limit != s.limit.Load() {
		s.limit.Store(limit)
	}
}

// pause makes writers wait while the connection ends. They learn why only after the last
// completion, which may be the peer's msgDisconnect.
func (s *sender) pause() { s.limit.Store(0) }

// stop fixes the length of the stream. A writer adds to taken and then reads merging, while stop
// clears merging and then reads taken. So either the writer's bytes are part of that length, or the
// writer takes the lock and learns that they are not.
func (s *sender) stop(why error) {
	if s.stopped == nil {
		s.merging.Store(false)
		s.limit.Store(0)
		s.stopped = why
		s.length = s.taken.Load() + uint64(len(s.overflow))
	}
}

// unsent counts the bytes of the stream that have not been posted.
func (s *sender) unsent() uint64 {
	if s.stopped != nil {
		return s.length - s.sent.Load()
	}
	return s.taken.Load() + uint64(len(s.overflow)) - s.sent.Load()
}

// unacknowledged counts the bytes that neither a completion nor the peer's grants account for.
func (s *sender) unacknowledged() uint64 {
	if s.uncredited == 0 {
		return s.unsent()
	}
	return s.unsent() + s.sent.Load() - s.acked
}

// due reports whether unsent bytes should be posted now. Merged bytes are due once nothing is in
// flight. If there are none by then, due turns merging off.
func (s *sender) due() bool {
	if !s.merging.Load() {
		return true
	}
	if s.inFlight == 0 && s.unsent() == 0 {
		s.merging.Store(false)
	}
	return s.inFlight == 0
}

// next counts the next data message as sent, and returns its source and destination. They are
// empty if there is no data, no room or no credit.
func (s *sender) next() (sideway.Buffer, sideway.RemoteBuffer) {
	target := &s.targets[s.currentTarget]
	start := int(s.sent.Load() % uint64(len(s.ring)))
	n := min(int(s.unsent())-len(s.overflow), len(s.ring)-start, target.Len(), maxMessage)
	if n == 0 || s.outOfCredits() {
		return sideway.Buffer{}, sideway.RemoteBuffer{}
	}
	to := *target
	*target = to.Range(n, to.Len()-n)
	if target.Len() == 0 {
		s.currentTarget = (s.currentTarget + 1) % slotCount
	}
	s.sent.Add(uint64(n))
	s.messages++
	s.uncredited++
	s.inFlight++
	return s.mr.Range(start, n), to
}

func (s *sender) outOfCredits() bool { return s.uncredited >= s.credits-s.spareCredits }

// stalled reports whether data waits for the peer, and not merely for the device.
func (s *sender) stalled() bool {
	wantsRoom := s.blocked || len(s.overflow) > 0
	return wantsRoom && s.taken.Load() >= s.peerRoom || s.outOfCredits() && s.unsent() > 0
}

// onCompleted takes the completion of a data message.
func (s *sender) onCompleted(length int) {
	s.acked += uint64(length)
	s.inFlight--
}

// onGrant takes a grant, which is the peer's count of our data messages plus its credits.
func (s *sender) onGrant(limit uint16) error {
	uncredited := int(s.messages + uint16(s.credits) - limit)
	if uncredited > s.uncredited {
		return violation("it grants messages up to %d, which does not fit the %d sent and its %d credits", limit, s.messages, s.credits)
	}
	s.uncredited = uncredited
	return nil
}

// nextSlot returns the slot in which the peer's next offer will arrive.
func (s *sender) nextSlot() int { return int(s.offers % slotCount) }

// onOffer takes the buffer that the peer has put in the next slot.
func (s *sender) onOffer(offered sideway.RemoteBuffer) error {
	target := &s.targets[s.nextSlot()]
	if target.Len() > 0 {
		return violation("it offers a buffer in place of one that is not yet full")
	}
	*target = offered
	s.offers++
	s.peerRoom += uint64(offered.Len())
	return nil
}
