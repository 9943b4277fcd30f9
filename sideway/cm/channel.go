package cm

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/rdma/rdma/sideway"
)

var errChannelClosed = fmt.Errorf("the channel is %w", sideway.ErrClosed)

// Channel gathers the events of any number of ids, in order for each. All its methods may be
// called concurrently; each event goes to one caller of Next. The zero value is ready to use.
type Channel struct {
	mu      sync.Mutex
	closed  bool
	ids     map[*ID]int   // its ids, each with the number of its events that are queued
	events  []Event       // oldest first
	arrival chan struct{} // closed at the next event; nil while nobody waits
}

// NewChannel makes an event channel. It holds no descriptor.
func NewChannel() *Channel { return &Channel{} }

// NewID makes an id for the event style, whose events come from Next.
func (ch *Channel) NewID(cfg Config) (*ID, error) { return cfg.newID(ch) }

// Next waits for an event. An id that has been closed has none. A failed step is an event,
// not an error: that is for a context that has ended, a closed channel, or a request whose
// device could not be opened and which was rejected.
//
// When a peer accepts, it is Next that moves the id's QP to RTS, so keep calling it.
func (ch *Channel) Next(ctx context.Context) (Event, error) {
	event, err := ch.next(ctx)
	return event, newError("wait for event", netip.AddrPort{}, err)
}

func (ch *Channel) next(ctx context.Context) (Event, error) {
	for ctx.Err() == nil {
		event, arrival, err := ch.pop()
		if err != nil {
			return Event{}, err
		}
		if arrival != nil {
			select {
			case <-arrival:
			case <-ctx.Done():
			}
			continue
		}
		forProgram, err := event.ID.deliver(ctx, &event)
		if err != nil {
			return Event{}, err
		}
		if forProgram {
			return event, nil
		}
	}
	return Event{}, ctx.Err()
}

// pop takes the oldest event. If there is none, it returns a Go channel that is closed at the next one.
func (ch *Channel) pop() (event Event, arrival <-chan struct{}, err error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed {
		return event, nil, errChannelClosed
	}
	if len(ch.events) == 0 {
		if ch.arrival == nil {
			ch.arrival = make(chan struct{})
		}
		return event, ch.arrival, nil
	}
	event = ch.events[0]
	ch.events[0] = Event{} // so that the slice does not keep its id alive
	ch.events = ch.events[1:]
	ch.ids[event.source()]--
	return event, nil, nil
}

// source returns the id that an event is counted for. That of a request is its listener.
func (e *Event) source() *ID {
	if e.Listener != nil {
		return e.Listener
	}
	return e.ID
}

// push queues an event, unless its id has been closed.
func (ch *Channel) push(event Event) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	_, member := ch.ids[event.source()]
	if member {
		ch.ids[event.source()]++
		ch.events = append(ch.events, event)
		ch.wake()
	}
}

func (ch *Channel) wake() {
	if ch.arrival != nil {
		close(ch.arrival)
		ch.arrival = nil
	}
}

func (ch *Channel) add(id *ID) error {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.closed {
		return errChannelClosed
	}
	if ch.ids == nil {
		ch.ids = map[*ID]int{}
	}
	ch.ids[id] = 0
	return nil
}

// remove drops an id and its events. It closes the private channel of an id of the blocking style.
func (ch *Channel) remove(id *ID) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.ids[id] > 0 {
		ch.events = slices.DeleteFunc(ch.events, func(e Event) bool { return e.source() == id })
	}
	delete(ch.ids, id)
	if id.blocking {
		ch.closed = true
		ch.wake()
	}
}

// Close closes the channel's ids, and wakes those who wait in Next.
func (ch *Channel) Close() error {
	if ch == nil {
		return nil
	}
	ch.mu.Lock()
	ch.closed = true
	ch.wake()
	ids := slices.Collect(maps.Keys(ch.ids))
	ch.mu.Unlock()
	var errs []error
	for _, id := range ids {
		errs = append(errs, id.Close())
	}
	return errors.Join(errs...)
}
