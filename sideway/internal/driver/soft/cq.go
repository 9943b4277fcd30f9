package soft

import (
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// cacheLine is padding that keeps the hot words of unrelated objects apart.
type cacheLine [64]byte

// slots counts the requests that occupy a work queue. As on a NIC, a request leaves only when its completion,
// or a later one of its queue, is polled.
type slots struct {
	used atomic.Int32
	_    cacheLine
}

// entry is a completion, and the slots that polling it frees.
type entry struct {
	driver.Completion
	queue   *slots
	frees   int32
	receive bool
}

// arming says which completions make a CQ notify its user.
type arming uint8

const (
	armedForNone arming = iota
	armedForSolicited
	armedForAll
)

type channel struct{ object }

func (c *context) CreateChannel() (driver.Channel, error) {
	if err := c.dev.beginCall(CallCreateChannel); err != nil {
		return nil, err
	}
	return &channel{c.object}, nil
}

func (c *channel) Close() error { return c.dev.beginCall(CallClose) }

type cq struct {
	object
	node    *node
	strict  bool
	notify  func()
	onEvent func(driver.EventType)

	mu sync.Mutex
	// filled says whether entries holds any. It lets a poll of an empty CQ take no lock.
	filled  atomic.Bool
	entries fifo[entry]
	size    int
	armed   arming
	overrun bool
	_       cacheLine
}

func (c *context) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	d := c.dev
	if err := d.beginCall(CallCreateCQ); err != nil {
		return nil, err
	}
	if config.Timestamps || config.Channel != nil && d.nic.noCQChannel {
		return nil, syscall.EOPNOTSUPP
	}
	if !within(config.Entries, 1, d.limits.MaxCQEntries) || !within(config.Vector, 0, d.limits.CompletionVectors-1) {
		return nil, syscall.EINVAL
	}
	if !d.cqs.acquire(d.limits.MaxCQ) {
		return nil, syscall.ENOMEM
	}
	made := &cq{object: c.object, node: c.node, strict: c.strict != nil, onEvent: config.OnEvent, size: d.grantCQ(config.Entries)}
	if !d.nic.noCQChannel {
		made.notify = config.Notify
	}
	return made, nil
}

func (d *Device) grantCQ(entries int) int {
	if d.nic.grantCQ == nil {
		return entries
	}
	return d.nic.grantCQ(entries)
}

func (c *cq) Close() error {
	if err := c.dev.beginCall(CallClose); err != nil {
		return err
	}
	c.dev.cqs.release()
	return nil
}

func (c *cq) Entries() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.size
}

func (c *cq) Resize(entries int) error {
	if err := c.dev.beginCall(CallResizeCQ); err != nil {
		return err
	}
	if c.dev.nic.noCQResize {
		return syscall.EOPNOTSUPP
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !within(entries, max(1, c.entries.len), c.dev.limits.MaxCQEntries) {
		return syscall.EINVAL
	}
	c.size = c.dev.grantCQ(entries)
	return nil
}

func (c *cq) Arm(solicitedOnly bool) error {
	if err := c.dev.beginCall(CallArm); err != nil {
		return err
	}
	want := armedForAll
	if solicitedOnly {
		want = armedForSolicited
	}
	c.mu.Lock()
	c.armed = max(c.armed, want)
	c.mu.Unlock()
	for _, l := range c.node.allLinks() {
		l.leavePollingMode()
	}
	return nil
}

func (c *cq) Poll(done []driver.Completion) (int, error) {
	if err := c.dev.beginCall(CallPoll); err != nil {
		return 0, err
	}
	if !c.filled.Load() {
		for _, l := range c.node.allLinks() {
			l.workForPoller()
		}
		if !c.filled.Load() {
			return 0, nil
		}
	}
	return c.take(done), nil
}

func (c *cq) PollTimestamps([]driver.Completion, []uint64) (int, error) {
	return 0, syscall.EOPNOTSUPP
}

// take moves the oldest completions to done, and frees their slots.
func (c *cq) take(done []driver.Completion) int {
	c.mu.Lock()
	n := min(len(done), c.entries.len)
	if c.strict {
		c.releaseBuffers(n)
	}
	var frees int32
	for i := range n {
		e := c.entries.at(0)
		done[i] = e.Completion
		frees += e.frees
		c.entries.pop()
		if i == n-1 || c.entries.at(0).queue != e.queue {
			e.queue.used.Add(-frees)
			frees = 0
		}
	}
	if c.entries.len == 0 {
		c.filled.Store(false)
	}
	c.mu.Unlock()
	return n
}

// releaseBuffers ends the tracking of the buffers of the n oldest completions. Their QPs are still open,
// since closing a QP drops its completions first.
func (c *cq) releaseBuffers(n int) {
	for i := range n {
		e := c.entries.at(i)
		qps.get(e.QPNum).tracker.releasePolled(e)
	}
}

// drop removes the completions of a QP, as a provider does when the QP is reset or closed.
func (c *cq) drop(qpNum uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := 0
	for i := range c.entries.len {
		e := c.entries.at(i)
		if e.QPNum == qpNum {
			e.queue.used.Add(-e.frees) // an SRQ outlives the QP, and needs its slots back
			continue
		}
		*c.entries.at(kept) = *e
		kept++
	}
	c.entries.len = kept
	c.filled.Store(kept > 0)
}

// add appends a completion, and reports whether there was room. After one overrun the CQ takes no more.
func (c *cq) add(e *entry, solicited bool, deferred *deferredWork) bool {
	c.mu.Lock()
	if c.overrun || c.entries.len == c.size {
		first := !c.overrun
		c.overrun = true
		c.mu.Unlock()
		e.queue.used.Add(-e.frees)
		if first {
			raise(c.onEvent, driver.EventCQError)
		}
		return false
	}
	*c.entries.push() = *e
	if c.entries.len == 1 {
		c.filled.Store(true)
	}
	if c.armed == armedForAll || c.armed == armedForSolicited && (solicited || e.Status != driver.Success) {
		c.armed = armedForNone
		deferred.notify = append(deferred.notify, c)
	}
	c.mu.Unlock()
	return true
}

func raise(onEvent func(driver.EventType), event driver.EventType) {
	if onEvent != nil {
		onEvent(event)
	}
}
