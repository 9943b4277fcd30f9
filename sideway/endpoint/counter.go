package endpoint

import (
	"cmp"
	"context"
	"sync"
)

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
			c.reached, c.nearest = make(chan struct{}), threshold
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
