package rsocket

import (
	"errors"
	"io"
)

var errBadCount = errors.New("the io.Reader or io.Writer returned a count outside its buffer")

// Read waits until there are bytes, and reads as many as have arrived and fit.
func (c *Conn) Read(p []byte) (int, error) { return c.read(p, true) }

// TryRead is Read that returns ErrWouldBlock where that would wait. See WaitReadable.
func (c *Conn) TryRead(p []byte) (int, error) { return c.read(p, false) }

func (c *Conn) read(p []byte, block bool) (n int, err error) {
	if err := c.reading.acquire(block); err != nil {
		return 0, c.opError("read", err)
	}
	defer c.reading.release()
	if len(p) == 0 {
		return 0, nil
	}
	data, err := c.awaitData(block)
	if err != nil {
		return 0, c.opError("read", err)
	}
	for len(data) > 0 {
		copied := copy(p[n:], data)
		c.consume(data, copied)
		n += copied
		if n == len(p) {
			break
		}
		data = c.in.unread()
	}
	return n, nil
}

// WriteTo writes the stream to w, straight from the receive buffer, until it ends. Other reads
// wait meanwhile. An error of w's is returned as it is.
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	if err := c.reading.acquire(true); err != nil {
		return 0, c.opError("writeto", err)
	}
	defer c.reading.release()
	for {
		data, err := c.awaitData(true)
		if errors.Is(err, io.EOF) {
			return total, nil
		}
		if err != nil {
			return total, c.opError("writeto", err)
		}
		// A writer that sends each call as one packet may take no more than io.Copy would give it.
		size := min(len(data), pieceSize)
		n, err := w.Write(data[:size:size])
		if n < 0 || n > size {
			return total, c.opError("writeto", errBadCount)
		}
		c.consume(data, n)
		total += int64(n)
		if err != nil {
			return total, err
		}
		if n < size {
			return total, io.ErrShortWrite
		}
	}
}

// awaitData returns some bytes or an error.
func (c *Conn) awaitData(block bool) ([]byte, error) {
	data := c.in.unread()
	if len(data) > 0 {
		return data, c.reading.err()
	}
	c.transport.Lock()
	defer c.transport.Unlock()
	if block {
		c.flush() // the peer may be waiting for those bytes before it answers
		c.transport.Wait((*readable)(c), nil)
	} else {
		c.transport.Poll()
	}
	data = c.in.unread()
	err := c.reading.err()
	switch {
	case err != nil || len(data) > 0:
		return data, err
	case c.in.eof:
		return nil, io.EOF
	case c.ended != nil:
		return nil, c.ended
	}
	return nil, ErrWouldBlock
}

// consume frees the first n bytes of what unread has returned. If that empties a half of the ring,
// the half is offered to the peer again.
func (c *Conn) consume(data []byte, n int) {
	c.in.consumed.Add(uint64(n))
	if n == cap(data) {
		c.transport.Lock()
		c.transmit(whenDue)
		c.transport.Unlock()
	}
}

// readable is the condition that a read would not wait. A broken connection counts only after its
// last completion, since the peer's disconnect can overtake its data and its msgDisconnect.
type readable Conn

func (c *readable) Ready() bool {
	return c.in.received.Load() > c.in.consumed.Load() || c.in.eof || c.ended != nil || c.reading.err() != nil
}
