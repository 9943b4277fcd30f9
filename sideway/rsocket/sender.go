package rsocket

import (
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine"
)

const (
	// pieceSize is how much of a large write is copied before it is sent, so that the two overlap.
	// It is also the size of io.Copy's buffer, which ReadFrom and WriteTo keep to.
	pieceSize = 32 << 10
	// maxMessage bounds one made of pieces that had to wait, well within any port's limit.
	maxMessage = 256 << 10
	// spareCredits are left unused. A C peer posts no receives beyond its credits and none while
	// its program is busy, and a control message that found none would hold up the keepalive.
	spareCredits = 32
)

// sender is the state of the stream to the peer. Positions count bytes from its start:
// acked ≤ sent ≤ taken ≤ limit.
type sender struct {
	ring []byte
	mr   *sideway.MR // the ring, then our offers

	taken atomic.Uint64 // moved by the writer, without the lock
	limit atomic.Uint64 // as far as both the ring and the peer have room; 0 once stopped
	sent  atomic.Uint64
	// merging promises the writer that a completion is to come, which will send what it adds.
	merging atomic.Bool

	// staging is where ReadFrom reads when the ring has less than a piece free. overflow is the
	// part of it that belongs to the stream and has yet to enter the ring; the limit is 0 meanwhile.
	staging, overflow []byte

	acked    uint64
	inFlight int // data messages
	lastPost time.Time
	noDelay  bool
	blocked  bool // a writer waits for space

	parts   [slotCount]sideway.RemoteBuffer // what is left of the peer's offers, as in our slots
	current int                             // the one being filled
	offers  uint64
	room    uint64 // the position at the end of the last offer

	credits    int    // as in the peer's hello
	messages   uint16 // data messages sent
	uncredited int    // of those, how many the peer's grants do not yet account for

	stopped  error   // why no more is taken
	final    uint64  // what was taken by then
	farewell message // to follow the data, unless 0
}

func (s *sender) init(l *engine.Conn, size int) (err error) {
	s.mr, err = register(l, size+slotCount*slotSize, 0)
	if err != nil {
		return err
	}
	s.ring = s.mr.Bytes()[:size:size]
	return nil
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
func (s *sender) roomEnd() uint64 { return min(s.room, s.acked+uint64(len(s.ring))) }

func (s *sender) meet(peer hello) {
	s.credits = peer.credits
	s.parts[0], s.offers, s.room = peer.buffer, 1, uint64(peer.buffer.Len())
}

// space returns where the writer may put its next bytes. It needs no lock.
func (s *sender) space() []byte {
	limit := s.limit.Load() // first, since an overflow moves taken until the limit is set again
	from := s.taken.Load()
	if from >= limit {
		return nil
	}
	rest := s.ring[from%uint64(len(s.ring)):]
	n := min(uint64(len(rest)), limit-from, pieceSize)
	return rest[:n:n]
}

func (s *sender) updateLimit() {
	limit := s.roomEnd()
	if s.stopped == nil && len(s.overflow) == 0 && limit != s.limit.Load() {
		s.limit.Store(limit)
	}
}

// pause makes writers wait while the connection ends. They learn why only after the last
// completion, which may be the peer's farewell.
func (s *sender) pause() { s.limit.Store(0) }

// stop fixes the length of the stream. A writer adds to taken and then reads merging, so either
// its bytes count here, or it comes for the lock and learns that they do not.
func (s *sender) stop(why error) {
	if s.stopped == nil {
		s.merging.Store(false)
		s.limit.Store(0)
		s.stopped, s.final = why, s.taken.Load()+uint64(len(s.overflow))
	}
}

func (s *sender) unsent() uint64 {
	if s.stopped != nil {
		return s.final - s.sent.Load()
	}
	return s.taken.Load() + uint64(len(s.overflow)) - s.sent.Load()
}

// undelivered counts the bytes that neither the peer's device nor its grants have confirmed.
func (s *sender) undelivered() uint64 {
	if s.uncredited == 0 {
		return s.unsent()
	}
	return s.unsent() + s.sent.Load() - s.acked
}

// due reports whether unsent bytes have nothing to wait for, and ends a merge that has run dry.
func (s *sender) due() bool {
	if !s.merging.Load() {
		return true
	}
	if s.inFlight == 0 && s.unsent() == 0 {
		s.merging.Store(false)
	}
	return s.inFlight == 0
}

// next returns the next data message, which is empty if there can be none now.
func (s *sender) next() (sideway.Buffer, sideway.RemoteBuffer) {
	part := &s.parts[s.current]
	start := int(s.sent.Load() % uint64(len(s.ring)))
	n := min(int(s.unsent())-len(s.overflow), len(s.ring)-start, part.Len(), maxMessage)
	if n == 0 || s.outOfCredits() {
		return sideway.Buffer{}, sideway.RemoteBuffer{}
	}
	to := *part
	*part = to.Range(n, to.Len()-n)
	if part.Len() == 0 {
		s.current = (s.current + 1) % slotCount
	}
	s.sent.Add(uint64(n))
	s.messages++
	s.uncredited++
	s.inFlight++
	return s.mr.Range(start, n), to
}

func (s *sender) outOfCredits() bool { return s.uncredited >= s.credits-min(spareCredits, s.credits/2) }

// stalled reports whether data waits for the peer, and not merely for the device.
func (s *sender) stalled() bool {
	wantsRoom := s.blocked || len(s.overflow) > 0
	return wantsRoom && s.taken.Load() >= s.room || s.outOfCredits() && s.unsent() > 0
}

func (s *sender) completed(length int) {
	s.acked += uint64(length)
	s.inFlight--
}

// credit takes a grant, which is the peer's count of our messages plus its credits.
func (s *sender) credit(limit uint16) error {
	uncredited := int(s.messages + uint16(s.credits) - limit)
	if uncredited > s.uncredited {
		return violation("it grants messages up to %d, which does not fit the %d sent and its %d credits", limit, s.messages, s.credits)
	}
	s.uncredited = uncredited
	return nil
}

func (s *sender) nextSlot() int { return int(s.offers % slotCount) }

// offered takes the part that the peer has put in the next slot.
func (s *sender) offered(part sideway.RemoteBuffer) error {
	slot := &s.parts[s.nextSlot()]
	if slot.Len() > 0 {
		return violation("it offers a buffer in place of one that is not yet full")
	}
	*slot = part
	s.offers++
	s.room += uint64(part.Len())
	return nil
}
