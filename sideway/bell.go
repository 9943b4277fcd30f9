package sideway

import (
	"context"
	"sync/atomic"
	"time"
)

// bell wakes the goroutines that wait for one thing, one at a time and without
// allocating. A waiter joins, and then looks before each sleep. When it leaves it
// rings for the next, who looks again; so no ring is lost and no herd wakes.
type bell struct {
	token   chan struct{}
	waiters atomic.Int32
}

func (b *bell) init() { b.token = make(chan struct{}, 1) }

func (b *bell) ring() {
	select {
	case b.token <- struct{}{}:
	default:
	}
}

func (b *bell) join() { b.waiters.Add(1) }

func (b *bell) leave() {
	if b.waiters.Add(-1) > 0 {
		b.ring()
	}
}

func (b *bell) sleep(ctx context.Context) error {
	done := ctx.Done()
	if done == nil {
		<-b.token
		return nil
	}
	select {
	case <-b.token:
		return nil
	case <-done:
		return ctx.Err()
	}
}

// until asks at growing intervals, for the few things that no device reliably announces.
func until(ctx context.Context, done func() (bool, error)) error {
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
