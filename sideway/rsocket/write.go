package rsocket

// A post costs far more than copying a few bytes, so small writes are merged. While two data
// messages are in flight, a small write only adds its bytes to the send ring, without the lock.
// They are posted as one message when those in flight have completed, when mergeSize bytes have
// gathered, or when this end waits for the peer. No timer is involved.

import (
	"errors"
	"io"
	"time"
)

const (
	// mergeSize is the size from which bytes get a message of their own.
	mergeSize = 16 << 10
	// eagerMessages is how many messages may be in flight before small writes are merged. With two,
	// the body after a header does not wait, nor does a request while the ACK of the last one is late.
	eagerMessages = 2
	// burstGap is how soon after a post a small write counts as part of a burst.
	burstGap = 20 * time.Microsecond
)

// Write copies p to the send buffer, and waits while the peer has no room for it. When it returns
// the bytes are on their way; Close tells whether they arrived.
func (c *Conn) Write(p []byte) (int, error) { return c.write(p, true) }

// TryWrite is Write that takes what fits now. If that is not all of p, it returns the count and
// ErrWouldBlock. See WaitWritable.
func (c *Conn) TryWrite(p []byte) (int, error) { return c.write(p, false) }

func (c *Conn) write(p []byte, block bool) (n int, err error) {
	if err := c.writing.acquire(block); err != nil {
		return 0, c.opError("write", err)
	}
	defer c.writing.release()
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
	if err := c.writing.acquire(true); err != nil {
		return 0, c.opError("readfrom", err)
	}
	defer c.writing.release()
	for {
		space, err := c.awaitSpace(true)
		if total > 0 && errors.Is(err, errPeerClosed) && atEOF(r) {
			return total, nil // a peer that knows the length may close before r has returned io.EOF
		}
		if err != nil {
			return total, c.opError("readfrom", err)
		}
		commit := c.commitRead
		if len(space) < pieceSize {
			space = c.out.stagingBuffer()
			commit = c.commitStaged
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
	space := c.out.space()
	if n <= len(space) {
		return c.commitRead(copy(space, staged))
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	if c.out.stopped != nil {
		return c.out.stopped
	}
	c.out.overflow = staged
	c.out.merging.Store(false)
	c.transmit(atOnce)
	return nil
}

// atEOF reports whether r is at its end. If not, it consumes a byte of r.
func atEOF(r io.Reader) bool {
	_, err := io.ReadFull(r, make([]byte, 1))
	return err == io.EOF
}

// awaitSpace returns some space or an error.
func (c *Conn) awaitSpace(block bool) ([]byte, error) {
	space := c.out.space()
	if len(space) > 0 {
		return space, c.writing.err()
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	c.flush()
	if block {
		c.setBlocked(true)
		c.transport.Wait((*writable)(c), nil)
		c.setBlocked(false)
	} else {
		c.transport.Poll()
	}
	space = c.out.space()
	err := c.writing.err()
	switch {
	case err != nil || len(space) > 0:
		return space, err
	case c.out.stopped != nil:
		return nil, c.out.stopped
	}
	return nil, ErrWouldBlock
}

func (c *Conn) setBlocked(blocked bool) {
	c.out.blocked = blocked
	c.transport.Stall(c.out.stalled())
}

// commit adds the first n bytes of the space to the stream, and posts them. Those of a small write
// may be merged instead, which takes no lock, so the writer goes on while another goroutine posts.
func (c *Conn) commit(n int, small bool) error {
	out := &c.out
	end := out.taken.Add(uint64(n))
	mergeable := small && end-out.sent.Load() < mergeSize
	if n == 0 || mergeable && out.merging.Load() {
		return nil
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	switch {
	case out.stopped != nil && end > out.length && c.closed.Load():
		return c.writing.err()
	case out.stopped != nil && end > out.length:
		return out.stopped
	case out.stopped != nil || end == out.sent.Load():
		// Another goroutine has posted the bytes, or will as it ends the stream.
	case mergeable && !out.noDelay && out.inFlight >= eagerMessages:
		c.merge()
	default:
		if !small {
			out.merging.Store(false)
		}
		c.transmit(atOnce)
		if out.unsent() > 0 {
			c.transport.Poll() // a completion may bring room in the send queue, or credits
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
	c.transport.ArmPromptly(true)
	if time.Since(out.lastPost) < burstGap {
		// Polling is left to the connection's goroutine. Some devices complete a message during its
		// post, so a writer that polled for itself would never merge.
		c.transport.Kick()
		return
	}
	c.transport.Poll()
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
