package iwarp

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

type pd struct {
	driver.PD
	quirks *driver.Quirks

	mu         sync.Mutex
	unwritable map[uint32]*mr // the regions that a read cannot land in, by local key
}

// mr is a region that the device may write, but a peer may not.
type mr struct {
	driver.MR
	pd       *pd
	config   driver.MRConfig
	readKeys map[*readKey]struct{} // guarded by pd.mu
}

// readKey lets a peer write one local buffer of a read.
type readKey struct {
	driver.MR
	lkey   uint32
	region *mr
}

func (p *pd) RegisterMR(config driver.MRConfig) (driver.MR, error) {
	inner, err := p.PD.RegisterMR(config)
	onlyLocal := config.Access&(qpstate.LocalWrite|qpstate.RemoteWrite) == qpstate.LocalWrite
	if err != nil || !onlyLocal {
		return inner, err
	}
	region := &mr{MR: inner, pd: p, config: config, readKeys: map[*readKey]struct{}{}}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.unwritable[inner.LKey()] = region
	return region, nil
}

// Close also revokes the keys of reads in flight, which then fail.
func (m *mr) Close() error {
	m.pd.mu.Lock()
	defer m.pd.mu.Unlock()
	for key := range m.readKeys {
		if err := key.Close(); err != nil {
			return err
		}
		delete(m.readKeys, key)
	}
	lkey := m.LKey()
	if err := m.MR.Close(); err != nil {
		return err
	}
	delete(m.pd.unwritable, lkey)
	return nil
}

// openForRead makes the local buffers of a read writable by the peer. It changes the keys in
// sges where that is needed, and returns the new ones.
func (p *pd) openForRead(sges []driver.SGE) ([]*readKey, error) {
	var keys []*readKey
	for i := range sges {
		key, err := p.newReadKey(sges[i])
		if err != nil {
			p.revoke(keys)
			return nil, err
		}
		if key != nil {
			keys = append(keys, key)
			sges[i].LKey = key.lkey
		}
	}
	return keys, nil
}

// A dma-buf cannot be registered again, since its descriptor may be closed by then.
const errReadIntoDMABuf Refusal = "on iWARP a dma-buf can be read into only if it is registered with RemoteWrite"

// newReadKey returns nil for a buffer that needs none.
func (p *pd) newReadKey(sge driver.SGE) (*readKey, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	region := p.unwritable[sge.LKey]
	if region == nil {
		return nil, nil
	}
	if region.config.DMABuf != nil {
		return nil, errReadIntoDMABuf
	}
	inner, err := p.PD.RegisterMR(driver.MRConfig{
		Addr:   unsafe.Add(region.config.Addr, sge.Addr-region.config.Start()),
		IOVA:   new(sge.Addr),
		Len:    int(sge.Len),
		Access: qpstate.LocalWrite | qpstate.RemoteWrite | region.config.Access&qpstate.OnDemand,
	})
	if err != nil {
		// The errno is left out of the chain, where ENOMEM would pass for a full queue.
		return nil, fmt.Errorf("iWARP needs the %d bytes of a read registered with RemoteWrite, which failed: %s; "+
			"check the locked-memory limit, or read into an MR that has that access", sge.Len, err.Error())
	}
	key := &readKey{MR: inner, lkey: inner.LKey(), region: region}
	region.readKeys[key] = struct{}{}
	return key, nil
}

// revoke ends the keys of a read. One that the device will not release stays with its region,
// whose Close tries again and reports the failure.
func (p *pd) revoke(keys []*readKey) {
	if len(keys) == 0 {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, key := range keys {
		_, isOpen := key.region.readKeys[key]
		if isOpen && key.Close() == nil {
			delete(key.region.readKeys, key)
		}
	}
}
