package endpoint

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
)

// waitQueue is a queue that grows as needed, and for which goroutines can wait.
type waitQueue[T any] struct {
	mu    sync.Mutex
	items fifo[T]
	ready chan struct{} // holds a token while there may be items; nil until somebody waits
}

func (m *waitQueue[T]) put(item T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.items.push(item)
	if m.items.count == 1 {
		m.signal()
	}
}

func (m *waitQueue[T]) signal() {
	select {
	case m.ready <- struct{}{}:
	default:
	}
}

// take moves items to out. If there are none it returns what to wait for.
func (m *waitQueue[T]) take(out []T) (int, <-chan struct{}) {
	m.mu.Lock()
	defer m.mu.Unlock()
	n := min(len(out), m.items.count)
	for i := range n {
		out[i] = m.items.pop()
	}
	if m.ready == nil {
		m.ready = make(chan struct{}, 1)
	}
	if m.items.count > 0 {
		m.signal() // for the next waiter
	}
	return n, m.ready
}

func (m *waitQueue[T]) wait(ctx context.Context, out []T) (int, error) {
	for {
		n, ready := m.take(out)
		if n > 0 {
			return n, nil
		}
		select {
		case <-ready:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

// CompletionQueue gathers the completions of posted operations, from any number of endpoints. It
// grows as needed, so it never overruns, and needs no Close. The zero value is ready to use. All
// its methods may be called concurrently; each completion goes to one caller.
type CompletionQueue struct{ queue waitQueue[Completion] }

// Poll moves waiting completions to done, and returns their number. It never blocks.
func (q *CompletionQueue) Poll(done []Completion) int {
	n, _ := q.queue.take(done)
	return n
}

// Wait is Poll that blocks until there is a completion, or the context ends. An operation that
// failed is no error here: see Completion.Err.
func (q *CompletionQueue) Wait(ctx context.Context, done []Completion) (int, error) {
	if len(done) == 0 {
		return 0, errors.New("cannot wait with no room for a completion; pass a slice of at least one")
	}
	return q.queue.wait(ctx, done)
}

// Next is Wait for one completion.
func (q *CompletionQueue) Next(ctx context.Context) (Completion, error) {
	var done [1]Completion
	_, err := q.queue.wait(ctx, done[:])
	return done[0], err
}

func (q *CompletionQueue) put(c Completion) {
	if q != nil {
		q.queue.put(c)
	}
}

// EventType says what happened to an endpoint or a listener.
type EventType uint8

// The events. An endpoint that has connected, or started to, ends in one EventShutdown or
// EventError, after its last completion, unless it is closed first. It must still be closed.
const (
	// EventRequest brings a new endpoint from a listener, to accept or reject.
	EventRequest EventType = iota + 1
	// EventConnected follows a Connect or Accept that succeeds.
	EventConnected
	// EventShutdown tells of an orderly end, once the endpoint's last message was received.
	EventShutdown
	// EventError tells of a connection that failed or broke, or of a request that a listener refused.
	EventError
	// EventEOF tells that the peer has called CloseSend, once its last message was received.
	EventEOF
)

func (t EventType) String() string {
	if t < EventRequest || t > EventEOF {
		return fmt.Sprintf("EventType(%d)", uint8(t))
	}
	return [...]string{"request", "connected", "shutdown", "error", "EOF"}[t-EventRequest]
}

// Event is something that happened to an endpoint or a listener.
type Event struct {
	Type EventType
	// Endpoint is nil only in a listener's EventError.
	Endpoint *Endpoint
	// Listener is set in a listener's events. After an EventError its Err says whether it goes on.
	Listener *Listener
	// Err is set with EventError.
	Err error

	taken chan struct{} // Next closes it, and the listener then queues its next request
}

// EventQueue gathers the events of any number of endpoints and listeners, in order for each. It
// needs no Close, and the zero value is ready to use. Each event goes to one caller of Next.
type EventQueue struct{ queue waitQueue[Event] }

// Next waits for an event.
func (q *EventQueue) Next(ctx context.Context) (Event, error) {
	var events [1]Event
	_, err := q.queue.wait(ctx, events[:])
	event := events[0]
	if event.taken != nil {
		close(event.taken)
		event.taken = nil
	}
	return event, err
}

func (q *EventQueue) put(event Event) {
	if q != nil {
		q.queue.put(event)
	}
}

// retract removes a listener's event, and reports whether nobody had taken it.
func (q *EventQueue) retract(event Event) bool {
	q.queue.mu.Lock()
	defer q.queue.mu.Unlock()
	return q.queue.items.drop(func(other Event) bool { return other.taken == event.taken })
}

// Counter counts the operations that have ended, on any number of endpoints. The zero value is
// ready to use, and all its methods may be called concurrently.
type Counter struct {
	mu                sync.Mutex
	succeeded, failed uint64
	firstErr          error
	nearest           uint64        // the lowest threshold that is waited for
	reached           chan struct{} // nil while nobody waits
}

// Value returns how many operations have succeeded, and how many have failed or were canceled.
func (c *Counter) Value() (succeeded, failed uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.succeeded, c.failed
}

// Wait waits until so many operations have ended, well or not. It returns the error of the first
// that failed since Reset, or that of the context.
func (c *Counter) Wait(ctx context.Context, threshold uint64) error {
	c.mu.Lock()
	for c.succeeded+c.failed < threshold {
		if c.reached == nil {
			c.reached = make(chan struct{})
			c.nearest = threshold
		}
		c.nearest = min(c.nearest, threshold)
		reached := c.reached
		c.mu.Unlock()
		select {
		case <-reached:
		case <-ctx.Done():
			return ctx.Err()
		}
		c.mu.Lock()
	}
	defer c.mu.Unlock()
	return c.firstErr
}

// Reset sets the counts to zero, and forgets the error.
func (c *Counter) Reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.succeeded, c.failed, c.firstErr = 0, 0, nil
}

func (c *Counter) count(err error) {
	if c != nil {
		c.add(err)
	}
}

func (c *Counter) add(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		c.succeeded++
	} else {
		c.failed++
		c.firstErr = cmp.Or(c.firstErr, err)
	}
	if c.reached != nil && c.succeeded+c.failed >= c.nearest {
		close(c.reached)
		c.reached = nil
	}
}
