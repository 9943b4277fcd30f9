package perf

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
	protocol = "sideway perf 2"
	// A frame is an 8-byte little-endian length and that much JSON, as in package connecter,
	// whose own frames share the connection.
	headerLen = 8
	maxFrame  = 16 << 10
	// beatEvery is how often a busy side shows that it lives.
	beatEvery = 250 * time.Millisecond
	// farewell bounds the wait for the reason of a failure to be sent, or to arrive.
	farewell = 500 * time.Millisecond
)

// message is one frame. Each step fills in what it has to say.
type message struct {
	Beat  bool   `json:"beat,omitempty"`
	Error string `json:"error,omitempty"`

	Protocol string `json:"protocol,omitempty"`
	Soft     bool   `json:"soft,omitempty"` // the sender is on the software device
	Host     string `json:"host,omitempty"`
	Largest  int64  `json:"largest,omitempty"` // message that the sender's port takes
	Plan     *Plan  `json:"plan,omitempty"`

	Address string  `json:"address,omitempty"` // where a stream or endpoint server listens
	Tally   tally   `json:"tally,omitzero"`
	Result  *Result `json:"result,omitempty"`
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

// answer is the peer's message of a step. It may be read once arrived has ended with errArrived.
type answer struct {
	arrived context.Context
	message
	// sendEarly sends our own message before our work is over, in place of the one that it returns.
	sendEarly func(message) error
}

var errArrived = errors.New("the peer has finished its part")

// step runs work while the peer runs its own, and returns the peer's message when both are
// done. If the peer fails, dies or falls silent, work's context ends with that cause.
// After an error, the connection is closed.
func (c *control) step(parent context.Context, work func(context.Context, *answer) (message, error)) (message, error) {
	ctx, fail := context.WithCancelCause(parent)
	defer fail(nil)
	arrived, arrive := context.WithCancelCause(ctx)
	theirs := &answer{arrived: arrived}
	var listening sync.WaitGroup
	defer listening.Wait()
	listening.Go(func() {
		var err error
		if theirs.message, err = c.receive(); err != nil {
			fail(err)
		}
		arrive(errArrived)
	})

	stopBeats := every(beatEvery, func() {
		if err := c.send(message{Beat: true}, c.timeout); err != nil {
			awaitReason(arrived)
			fail(err)
		}
	})
	sent := false
	send := func(ours message) error {
		if sent {
			return nil
		}
		sent = true
		stopBeats()
		err := c.send(ours, c.timeout)
		if err != nil {
			awaitReason(arrived)
		}
		return err
	}
	theirs.sendEarly = send
	ours, err := work(ctx, theirs)
	stopBeats()
	if err == nil && ctx.Err() == nil {
		err = send(ours)
	}
	if err == nil {
		<-arrived.Done()
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err == nil {
		return theirs.message, nil
	}
	_ = c.send(message{Error: err.Error()}, farewell) // the peer may be gone
	_ = c.conn.Close()
	return message{}, err
}

// awaitReason gives a peer that has hung up the time for its last words to be read.
func awaitReason(arrived context.Context) {
	select {
	case <-arrived.Done():
	case <-time.After(farewell):
	}
}

// every calls f at intervals, until stop returns.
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
	defer c.conn.SetWriteDeadline(time.Time{})         //nolint:errcheck // likewise
	if _, err := c.conn.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...)); err != nil {
		return c.lost(err)
	}
	return nil
}

// receive returns the next message that is no beat.
func (c *control) receive() (message, error) {
	defer c.conn.SetReadDeadline(time.Time{}) //nolint:errcheck // fails only where the next read does
	for {
		_ = c.conn.SetReadDeadline(time.Now().Add(c.timeout))
		switch m, err := c.read(); {
		case err != nil:
			return m, err
		case m.Error != "":
			return m, &peerError{c.peer, printable(m.Error)}
		case !m.Beat:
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
		return m, c.stranger()
	}
	body := make([]byte, length)
	if _, err := io.ReadFull(c.conn, body); err != nil {
		return m, c.lost(err)
	}
	if err := json.Unmarshal(body, &m); err != nil {
		return m, errors.Wrap(c.stranger(), printable(err.Error()))
	}
	return m, nil
}

func (c *control) stranger() error {
	return errors.Errorf("the %s does not speak %q; run the same version of sideway perf on both sides, and not perftest", c.peer, protocol)
}

func (c *control) lost(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return errors.Errorf("the %s has been silent for %v; check that it is sideway perf, still runs and serves nobody else, or raise --timeout", c.peer, c.timeout)
	}
	return errors.Errorf("the %s hung up (%v); it was killed, or is not sideway perf", c.peer, err)
}

// printable keeps a peer's text from steering the terminal.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text[:min(len(text), 1024)])
}
