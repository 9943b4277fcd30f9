package rsocket

import (
	"errors"
	"io"
	"time"
)

const (
	// mergeSize is as many bytes as are worth a message of their own.
	mergeSize = 16 << 10
	// eagerMessages go out with no look at those before, so that a header and its body, or a
	// request whose forerunner's ACK is late, never wait.
	eagerMessages = 2
	// Writes that follow a post this closely are a burst.
	burstGap = 20 * time.Microsecond
)

// Write copies p to the send buffer, and waits while the peer has no room for it. When it returns
// the bytes are on their way; Close tells whether they arrived.
func (c *Conn) Write(p []byte) (int, error) { return c.write(p, true) }

// TryWrite is Write that takes what fits now. If that is not all of p, it returns the count and
// ErrWouldBlock. See WaitWritable.
func (c *Conn) TryWrite(p []byte) (int, error) { return c.write(p, false) }

func (c *Conn) write(p []byte, block bool) (n int, err error) {
	if err := c.writing.enter(block); err != nil {
		return 0, c.opError("write", err)
	}
	defer c.writing.leave()
	for n < len(p) {
		space, err := c.awaitSpace(block)
		if err != nil {
			return n, c.opError("write", err)
		}
		copied := copy(space, p[n:])
		if err := c.commit(copied, len(p) < mergeSize); err != nil {
			return n, c.opError("write", err)
		}
		n += copied
	}
	return n, nil
}

// ReadFrom writes what r gives, until io.EOF. Other writes wait meanwhile. An error of r's is
// returned as it is.
//
// Like io.Copy, it offers r 32 KiB each time, so a source of packets keeps them whole. A deadline
// loses none of r's bytes: all that were read are counted, and go out as the peer makes room.
func (c *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	if err := c.writing.enter(true); err != nil {
		return 0, c.opError("readfrom", err)
	}
	defer c.writing.leave()
	for {
		space, err := c.awaitSpace(true)
		if total > 0 && errors.Is(err, errPeerClosed) && exhausted(r) {
			return total, nil // a peer that knows the length may close before r has told its end
		} else if err != nil {
			return total, c.opError("readfrom", err)
		}
		commit := c.commitRead
		if len(space) < pieceSize {
			space, commit = c.out.stagingBuffer(), c.commitStaged
		}
		n, readErr := r.Read(space)
		if n < 0 || n > len(space) {
			return total, c.opError("readfrom", errBadCount)
		}
		if err := commit(n); err != nil {
			return total, c.opError("readfrom", err)
		}
		total += int64(n)
		if readErr == io.EOF { // a wrapped one is a failure, as in io.Copy
			return total, nil
		}
		if readErr != nil {
			return total, readErr
		}
	}
}

// commitRead adds n bytes that ReadFrom has read straight into the ring.
func (c *Conn) commitRead(n int) error { return c.commit(n, n < mergeSize) }

// commitStaged adds the first n bytes of the staging buffer to the stream, whether they fit or not.
func (c *Conn) commitStaged(n int) error {
	staged := c.out.staging[:n]
	if space := c.out.space(); n <= len(space) {
		return c.commitRead(copy(space, staged))
	}
	c.rc.Lock()
	defer c.rc.Unlock()
	if c.out.stopped != nil {
		return c.out.stopped
	}
	c.out.overflow = staged
	c.out.merging.Store(false)
	c.transmit(true)
	return nil
}

// exhausted reports whether r is at its end, and otherwise takes a byte of it.
func exhausted(r io.Reader) bool {
	_, err := io.ReadFull(r, make([]byte, 1))
	return err == io.EOF
}

// awaitSpace returns some space or an error.
func (c *Conn) awaitSpace(block bool) ([]byte, error) {
	if space := c.out.space(); len(space) > 0 {
		return space, c.writing.err()
	}
	c.rc.Lock()
	defer c.rc.Unlock()
	c.flush()
	if block {
		c.setBlocked(true)
		c.rc.Wait((*writable)(c), nil)
		c.setBlocked(false)
	} else {
		c.rc.Poll()
	}
	switch space, err := c.out.space(), c.writing.err(); {
	case err != nil || len(space) > 0:
		return space, err
	case c.out.stopped != nil:
		return nil, c.out.stopped
	}
	return nil, ErrWouldBlock
}

func (c *Conn) setBlocked(blocked bool) {
	c.out.blocked = blocked
	c.rc.Stall(c.out.stalled())
}

// commit adds the first n bytes of the space to the stream. Small ones may be merged, which
// takes no lock, so the writer goes on while another goroutine posts.
func (c *Conn) commit(n int, small bool) error {
	out := &c.out
	end := out.taken.Add(uint64(n))
	mergeable := small && end-out.sent.Load() < mergeSize
	if n == 0 || mergeable && out.merging.Load() {
		return nil
	}
	c.rc.Lock()
	defer c.rc.Unlock()
	switch {
	case out.stopped != nil && end > out.final && c.closed.Load():
		return c.writing.err()
	case out.stopped != nil && end > out.final:
		return out.stopped
	case out.stopped != nil || end == out.sent.Load():
	case mergeable && !out.noDelay && out.inFlight >= eagerMessages:
		c.merge()
	default:
		if !small {
			out.merging.Store(false)
		}
		c.transmit(true)
		if out.unsent() > 0 {
			c.rc.Poll() // for room in the queue, or credits
		}
		if small && out.inFlight >= eagerMessages {
			out.lastPost = time.Now()
		}
	}
	return nil
}

// merge holds a small write back until those in flight have completed, which they may have already.
func (c *Conn) merge() {
	out := &c.out
	out.merging.Store(true)
	c.rc.Attend(true)
	if time.Since(out.lastPost) < burstGap {
		// Some devices finish a message within its post, so a writer that polled would never merge.
		c.rc.Kick()
		return
	}
	c.rc.Poll()
	if out.unsent() == 0 {
		c.flush()
	}
	out.lastPost = time.Now()
}

// writable is the condition that a write would not wait.
type writable Conn

func (c *writable) Ready() bool {
	return c.out.taken.Load() < c.out.limit.Load() || c.out.stopped != nil || c.writing.err() != nil
}
