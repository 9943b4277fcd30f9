package iwarp

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// pollStep is the most completions that one poll takes from the device.
const pollStep = 32

// cq passes the device's completions through their queues.
type cq struct {
	driver.CQ
	quirks     *driver.Quirks
	notify     func()
	timestamps bool
	exposed    atomic.Bool // Raw has been called, so others may poll it

	// mu guards what follows, and the requests of the queues.
	mu     sync.Mutex
	queues map[uint64]*queue // by tag
	ready  []completion      // for the caller, oldest first
	polled [pollStep]driver.Completion
	ticks  [pollStep]uint64
}

type completion struct {
	driver.Completion
	ticks uint64
}

func (c *cq) Raw() unsafe.Pointer {
	c.exposed.Store(true)
	return c.CQ.Raw()
}

func (c *cq) Arm(solicitedOnly bool) error {
	return c.CQ.Arm(solicitedOnly && !c.quirks.IgnoresSolicited)
}

func (c *cq) Poll(done []driver.Completion) (int, error) { return c.PollTimestamps(done, nil) }

func (c *cq) PollTimestamps(done []driver.Completion, ticks []uint64) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.ready) < len(done) {
		wanted := min(len(done)-len(c.ready), pollStep)
		n, err := c.pollDevice(wanted)
		if n == 0 && len(c.ready) == 0 {
			return 0, err
		}
		if n < wanted && len(c.ready) > 0 {
			break
		}
	}
	n := min(len(done), len(c.ready))
	for i, next := range c.ready[:n] {
		done[i] = next.Completion
		if ticks != nil {
			ticks[i] = next.ticks
		}
	}
	c.ready = slices.Delete(c.ready, 0, n)
	return n, nil
}

// pollDevice takes up to that many completions from the device, and returns how many it got.
func (c *cq) pollDevice(most int) (n int, err error) {
	if c.timestamps {
		n, err = c.CQ.PollTimestamps(c.polled[:most], c.ticks[:most])
	} else {
		n, err = c.CQ.Poll(c.polled[:most])
	}
	for i := range n {
		next := completion{c.polled[i], c.ticks[i]}
		q := c.queues[next.ID&tagMask]
		if q == nil { // of an SRQ, or posted through Raw
			c.ready = append(c.ready, next)
		} else {
			q.complete(next)
		}
	}
	return n, err
}

// collect takes what the device has now. A CQ that has failed says so at the next poll.
func (c *cq) collect() {
	for taken := 0; taken <= c.Entries(); taken += pollStep {
		n, _ := c.pollDevice(pollStep)
		if n == 0 {
			return
		}
	}
}

// update runs f under the lock, outside a poll, and wakes the CQ's waiters if that gave them something.
func (c *cq) update(f func()) {
	c.mu.Lock()
	before := len(c.ready)
	f()
	grew := len(c.ready) > before
	c.mu.Unlock()
	if grew {
		c.notify()
	}
}
