package cm

import "sync"

// janitor makes the driver calls that events require and that no caller may be there to make.
var janitor chores

// chores runs jobs in turn, on a goroutine that lives only while there are some. A thousand
// peers that leave at once thus cost one thread.
type chores struct {
	mu      sync.Mutex
	queue   []chore
	running bool
}

// chore is a job that needs its id's op lock.
type chore struct {
	id *ID
	do func()
}

func (c *chores) add(id *ID, do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.queue = append(c.queue, chore{id, do})
	if !c.running {
		c.running = true
		go c.run()
	}
}

func (c *chores) run() {
	for {
		c.mu.Lock()
		jobs := c.queue
		c.queue, c.running = nil, len(jobs) > 0
		c.mu.Unlock()
		if len(jobs) == 0 {
			return
		}
		for _, job := range jobs {
			if job.id.op.TryLock() {
				job.finish()
				continue
			}
			go func() { // its caller may be a second away, in ARP
				job.id.op.Lock()
				job.finish()
			}()
		}
	}
}

func (c chore) finish() {
	defer c.id.op.Unlock()
	c.do()
}
