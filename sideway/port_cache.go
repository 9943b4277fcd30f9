package sideway

import (
	"sync"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

// portFactsLife bounds how long a change goes unseen that raises no event, such as a smaller MTU.
const portFactsLife = time.Second

// portFacts are what values are held against before they go to the device. They are never changed.
type portFacts struct {
	PortAttributes
	gids             gid.Table
	defaultPKeyIndex uint16
	read             time.Time
}

// portCache spares each transition the queries that would double its cost.
type portCache struct {
	mu      sync.Mutex
	ports   map[uint8]*portFacts
	changes uint64
}

func (c *portCache) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.changes++
	clear(c.ports)
}

func (c *portCache) get(port uint8) (facts *portFacts, changes uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ports[port], c.changes
}

// put keeps facts, unless an event came while they were read.
func (c *portCache) put(facts *portFacts, changes uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ports == nil {
		c.ports = map[uint8]*portFacts{}
	}
	if c.changes == changes {
		c.ports[facts.Num] = facts
	}
}

// withPort runs check on the facts of a port. Nothing is refused on remembered facts:
// a check that fails runs again on fresh ones.
func (d *Device) withPort(port uint8, check func(*portFacts) error) error {
	if err := d.checkPortNum(port); err != nil {
		return err
	}
	facts, changes := d.ports.get(port)
	if facts != nil && time.Since(facts.read) < portFactsLife && check(facts) == nil {
		return nil
	}
	if err := d.obj.enter("query port"); err != nil {
		return err
	}
	defer d.obj.leave()
	attrs, err := d.QueryPort(port)
	if err != nil {
		return err
	}
	gids, err := d.QueryGIDs(port)
	if err != nil {
		return err
	}
	facts = &portFacts{PortAttributes: attrs, gids: gids, defaultPKeyIndex: d.defaultPKeyIndex(&attrs), read: time.Now()}
	d.ports.put(facts, changes)
	return check(facts)
}

// resolve holds an address against the port, and fills in what it leaves to us.
func (p *portFacts) resolve(addr ah.Address) (ah.Address, error) {
	return addr.Resolve(ah.PortFacts{
		Num: p.Num, Ethernet: p.LinkLayer == Ethernet, NoLIDs: p.LinkLayer == OtherLink, GRHRequired: p.GRHRequired, GIDs: p.gids,
	})
}
