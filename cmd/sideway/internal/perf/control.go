package perf

// The control connection keeps the two sides in step.
//
// A run is a series of steps. In each step both sides do some work, and then each sends one message
// and waits for the other's. While a side works it sends heartbeats, so silence means that it has
// hung or died. A side that fails sends its error in place of the message, and closes the connection.
//
// A frame is an 8-byte little-endian length and that much JSON. Package connecter has the same
// framing, and its frames share the connection between two steps.

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"
	"unicode"

	"github.com/pkg/errors"
)

const (
	// protocol changes whenever two versions of this package could not work together.
	protocol  = "sideway perf 2"
	headerLen = 8
	maxFrame  = 16 << 10
	// heartbeatInterval is how often a working side tells its peer that it is alive.
	heartbeatInterval = 250 * time.Millisecond
	// errorWait is how long a side waits for an error message to be sent, or to arrive.
	errorWait = 500 * time.Millisecond
)

// message is one frame. Each step fills in what it has to say.
type message struct {
	Heartbeat bool   `json:"beat,omitempty"`
	Error     string `json:"error,omitempty"`

	Protocol string `json:"protocol,omitempty"`
	Soft     bool   `json:"soft,omitempty"`  // the sender is on the software device
	IWARP    bool   `json:"iwarp,omitempty"` // the sender is on an iWARP device
	Host     string `json:"host,omitempty"`
	Largest  int64  `json:"largest,omitempty"` // the longest message that the sender's port can carry
	Plan     *Plan  `json:"plan,omitempty"`

	Address string      `json:"address,omitempty"` // where the server's workload listens
	Counts  roundCounts `json:"tally,omitzero"`
	Result  *Result     `json:"result,omitempty"`
}

// peerError is a failure that the other side reported.
type peerError struct{ peer, reason string }

func (e *peerError) Error() string { return "the " + e.peer + " failed: " + e.reason }

// control is the connection that keeps two sides in step.
type control struct {
	conn    net.Conn
	peer    string // "client" or "server"
	timeout time.Duration
}

// peerMessage is the message that the peer sends at the end of its work in the current step.
type peerMessage struct {
	// waiting ends with the cause errPeerDone when the message has arrived, and with another cause
	// if the step fails. The message may be read only after errPeerDone.
	waiting context.Context
	message
	// sendEarly sends our own message before our work is over. The message that the work returns
	// is then dropped.
	sendEarly func(message) error
}

var errPeerDone = errors.New("the peer has finished its part")

// step runs work while the peer runs its own, and returns the peer's message when both are
// done. If the peer fails, dies or falls silent, work's context ends with that cause.
// After an error, the connection is closed.
func (c *control) step(parent context.Context, work func(context.Context, *peerMessage) (message, error)) (message, error) {
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	waiting, endWait := context.WithCancelCause(ctx)
	theirs := &peerMessage{waiting: waiting}
	var listening sync.WaitGroup
	defer listening.Wait()
	listening.Go(func() {
		var err error
		theirs.message, err = c.receive()
		if err != nil {
			fail(err)
		}
		endWait(errPeerDone)
	})

	stopHeartbeats := every(heartbeatInterval, func() {
		if err := c.send(message{Heartbeat: true}, c.timeout); err != nil {
			waitForPeerError(waiting)
			fail(err)
		}
	})
	sent := false
	send := func(ours message) error {
		if sent {
			return nil
		}
		sent = true
		stopHeartbeats()
		err := c.send(ours, c.timeout)
		if err != nil {
			waitForPeerError(waiting)
		}
		return err
	}
	theirs.sendEarly = send
	ours, err := work(ctx, theirs)
	stopHeartbeats()
	if err == nil && ctx.Err() == nil {
		err = send(ours)
	}
	if err == nil {
		<-waiting.Done()
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err == nil {
		return theirs.message, nil
	}
	_ = c.send(message{Error: err.Error()}, errorWait) // the peer may be gone
	_ = c.conn.Close()
	return message{}, err
}

// exchange is a step with no work.
func (c *control) exchange(ctx context.Context, ours message) (message, error) {
	return c.step(ctx, func(context.Context, *peerMessage) (message, error) { return ours, nil })
}

// waitForPeerError waits until ctx ends, for at most errorWait. A peer that hangs up has often sent its
// error first, and that says more than our own failed call.
func waitForPeerError(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(errorWait):
	}
}

// every calls f at each interval on another goroutine. The function that it returns stops the calls, and
// waits for one in progress.
func every(interval time.Duration, f func()) (stop func()) {
	stopped := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				f()
			case <-stopped:
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(stopped)
		running.Wait()
	})
}

func (c *control) send(m message, limit time.Duration) error {
	body, err := json.Marshal(m)
	if err != nil {
		return errors.WithStack(err)
	}
	_ = c.conn.SetWriteDeadline(time.Now().Add(limit)) // fails only where the write does
	defer c.conn.SetWriteDeadline(time.Time{})         //nolint:errcheck // fails only where the write does
	if _, err := c.conn.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...)); err != nil {
		return c.lost(err)
	}
	return nil
}

// receive returns the next message that is not a heartbeat.
func (c *control) receive() (message, error) {
	defer c.conn.SetReadDeadline(time.Time{}) //nolint:errcheck // fails only where the next read does
	for {
		_ = c.conn.SetReadDeadline(time.Now().Add(c.timeout))
		m, err := c.read()
		switch {
		case err != nil:
			return m, err
		case m.Error != "":
			return m, &peerError{c.peer, printable(m.Error)}
		case !m.Heartbeat:
			return m, nil
		}
	}
}

func (c *control) read() (m message, err error) {
	var header [headerLen]byte
	if _, err := io.ReadFull(c.conn, header[:]); err != nil {
		return m, c.lost(err)
	}
	length := binary.LittleEndian.Uint64(header[:])
	if length > maxFrame {
		return m, c.protocolError()
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(c.conn, body); err != nil {
		return m, c.lost(err)
	}
	if err := json.Unmarshal(body, &m); err != nil {
		return m, errors.Wrap(c.protocolError(), printable(err.Error()))
	}
	return m, nil
}

// protocolError is the error for a peer that has sent something that this protocol does not allow.
func (c *control) protocolError() error {
	return errors.Errorf("the %s does not speak %q; run the same version of sideway perf on both sides, and not perftest", c.peer, protocol)
}

// lost explains a failed read or write of the control connection.
func (c *control) lost(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errors.Errorf("the %s has been silent for %v; check that it is sideway perf, still runs and serves nobody else, or raise --timeout", c.peer, c.timeout)
	}
	return errors.Errorf("the %s hung up (%v); it was killed, or is not sideway perf", c.peer, err)
}

// printable cuts a peer's text short, and removes the control characters that a terminal would act on.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text[:min(len(text), 1024)])
}
