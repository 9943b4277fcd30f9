// Package throttle limits how many control calls run at once on each device, so that a burst of
// connections does not become a burst of threads. A goroutine that makes, moves or frees a
// device's objects holds a thread while it is in the kernel, where it mostly waits for the others.
//
// A call takes a slot of the device's semaphore. Calls that find none free wait in a queue. A call
// that waits for ARP, or registers gigabytes, must not hold up the rest. So if no slot comes free
// for 100 ms, the first waiter replaces the semaphore with a new one. The slow calls release their
// slots in the old one.
package throttle

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

const (
	// slots is how many control calls of a device run at once.
	slots = 2
	// slowCall is how long the first waiter waits for a slot before it replaces the semaphore.
	slowCall = 100 * time.Millisecond
)

type semaphore chan struct{}

type limit struct {
	current atomic.Pointer[semaphore]
	// firstWaiter is held by the first call in the queue, so that only one call needs a timer.
	firstWaiter semaphore
}

func newLimit() *limit {
	l := &limit{firstWaiter: make(semaphore, 1)}
	l.current.Store(new(make(semaphore, slots)))
	return l
}

// noDevice limits the calls of ids whose address has not led to a device yet.
var noDevice = newLimit()

// Do runs f in its turn among the control calls of dev, which may be nil. If the context ends
// before that, it returns the context's error at once. f must not wait for a peer, or call Do.
func Do(ctx context.Context, dev *sideway.Device, f func() error) error {
	l := noDevice
	if dev != nil {
		l = bridge.Attached(dev, newLimit)
	}
	taken, err := l.acquire(ctx)
	if err != nil {
		return err
	}
	defer func() { <-taken }()
	return f()
}

// acquire takes a slot, and returns the semaphore in which to release it.
func (l *limit) acquire(ctx context.Context) (semaphore, error) {
	current := *l.current.Load()
	select {
	case current <- struct{}{}:
		return current, nil
	default:
	}
	select {
	case l.firstWaiter <- struct{}{}:
		defer func() { <-l.firstWaiter }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for {
		current = *l.current.Load()
		select {
		case current <- struct{}{}:
			return current, nil
		case <-time.After(slowCall):
			l.current.Store(new(make(semaphore, slots)))
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
