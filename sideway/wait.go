package sideway

import (
	"context"
	"sync/atomic"
	"time"
)

// waitQueue wakes the goroutines that wait for one CQ or channel, one at a time and without allocating.
//
// A waiter calls join, checks for work before each sleep, and calls leave when it is done. A wake-up
// that finds nobody asleep is kept for the next sleep. A waiter that leaves wakes the next one,
// which checks again. So no wake-up is lost, although each wakes only one goroutine.
type waitQueue struct {
	token chan struct{}
	count atomic.Int32
}

func (b *waitQueue) init() { b.token = make(chan struct{}, 1) }

func (b *waitQueue) wake() {
	select {
	case b.token <- struct{}{}:
	default:
	}
}

func (b *waitQueue) join() { b.count.Add(1) }

func (b *waitQueue) leave() {
	if b.count.Add(-1) > 0 {
		b.wake()
	}
}

func (b *waitQueue) sleep(ctx context.Context) error {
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

// pollUntil calls done at growing intervals, until that returns true or an error, or the context ends.
// It is for the few things for which no device reliably gives an event.
func pollUntil(ctx context.Context, done func() (bool, error)) error {
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		ok, err := done()
		if ok || err != nil {
			return err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
