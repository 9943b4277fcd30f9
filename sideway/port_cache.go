package sideway

import (
	"sync"
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
)

// portFactsMaxAge bounds how long the cache can miss a change that raises no event, such as a smaller MTU.
const portFactsMaxAge = time.Second

// portFacts is a snapshot of a port, against which values are checked before they go to the device. It is
// never modified.
type portFacts struct {
	PortAttributes
	gids             gid.Table
	defaultPKeyIndex uint16
	readAt           time.Time

	// cannotChoose is the shortage of descriptors that left gids without their interfaces. A source GID
	// that is given can still be checked, so a server at its limit goes on accepting connections.
	cannotChoose error
}

// portCache keeps the latest portFacts of each port, since querying them would double the cost of a
// transition. Every event of the device or a port invalidates it.
type portCache struct {
	mu         sync.Mutex
	ports      map[uint8]*portFacts
	generation uint64 // counts the invalidations
}

func (c *portCache) invalidate() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.generation++
	clear(c.ports)
}

func (c *portCache) get(port uint8) (facts *portFacts, generation uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.ports[port], c.generation
}

// put stores facts, unless the cache was invalidated while they were being read.
func (c *portCache) put(facts *portFacts, generation uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ports == nil {
		c.ports = map[uint8]*portFacts{}
	}
	if c.generation == generation {
		c.ports[facts.Num] = facts
	}
}

// withPort runs check on the facts of a port. If it fails on cached facts, it runs again on fresh ones, so
// nothing is refused because the cache is out of date.
func (d *Device) withPort(port uint8, check func(*portFacts) error) error {
	if err := d.checkPortNum(port); err != nil {
		return err
	}
	facts, generation := d.ports.get(port)
	if facts != nil && time.Since(facts.readAt) < portFactsMaxAge && check(facts) == nil {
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
	gids, err := d.readGIDs(port)
	if err != nil && len(gids) == 0 {
		return err
	}
	facts = &portFacts{PortAttributes: attrs, gids: gids, cannotChoose: err, defaultPKeyIndex: d.defaultPKeyIndex(&attrs), readAt: time.Now()}
	if err == nil {
		d.ports.put(facts, generation)
	}
	return check(facts)
}

// resolve checks an address against the port, and fills in what the caller left unset.
func (p *portFacts) resolve(addr ah.Address) (ah.Address, error) {
	if addr.Global && !addr.SourceGIDSet && p.cannotChoose != nil {
		return ah.Address{}, p.cannotChoose
	}
	return addr.Resolve(ah.PortFacts{
		Num: p.Num, Ethernet: p.LinkLayer == Ethernet, NoLIDs: p.LinkLayer == OtherLink, GRHRequired: p.GRHRequired, GIDs: p.gids,
	})
}
