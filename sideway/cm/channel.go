package cm

import (
	"context"
	stderrors "errors"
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
	ids     map[*ID]int // to the number of their events that are queued
	events  []Event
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
	return event, failure("wait for event", netip.AddrPort{}, err)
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
		if show, err := event.ID.deliver(ctx, &event); err != nil {
			return Event{}, err
		} else if show {
			return event, nil
		}
	}
	return Event{}, ctx.Err()
}

// pop returns an event, or else something to wait on.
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
	event, ch.events[0] = ch.events[0], Event{}
	ch.events = ch.events[1:]
	ch.ids[event.source()]--
	return event, nil, nil
}

// source returns the id on whose behalf an event is queued.
func (e *Event) source() *ID {
	if e.Listener != nil {
		return e.Listener
	}
	return e.ID
}

func (ch *Channel) push(event Event) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if _, member := ch.ids[event.source()]; member {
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

// remove drops an id and its events. An id of the blocking style takes its channel with it.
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
	return stderrors.Join(errs...)
}
