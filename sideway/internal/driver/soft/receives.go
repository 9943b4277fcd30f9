package soft

import (
	"sync"
	"syscall"

	"github.com/rdma/rdma/sideway/internal/driver"
)

type recvWQE struct {
	id   uint64
	site *callSite // where it was posted, on a strict device
	scatter
}

// postedReceives is the receives that wait in a QP or an SRQ. The lock of that owner guards it.
type postedReceives struct {
	pd     *pd
	maxWR  int
	maxSGE int
	wqes   fifo[recvWQE]
	slots  *slots
}

func (r *postedReceives) post(list *driver.RecvList) (posted int, err error) {
	free := r.maxWR - int(r.slots.used.Load())
	sges := list.SGEs
	var where *callSite
	if r.pd.strict != nil {
		where = r.pd.strict.currentCallSite()
	}
	for ; posted < len(list.WRs); posted++ {
		wr := &list.WRs[posted]
		if posted == free {
			err = syscall.ENOMEM
			break
		}
		if !within(int(wr.NumSGE), r.pd.dev.nic.minRecvSGE, min(r.maxSGE, len(sges))) {
			err = syscall.EINVAL
			break
		}
		w := r.wqes.push()
		w.id = wr.ID
		w.site = where
		w.set(sges[:wr.NumSGE])
		sges = sges[wr.NumSGE:]
	}
	r.slots.used.Add(int32(posted))
	return posted, err
}

// take moves the oldest receive to w, and reports whether there was one.
func (r *postedReceives) take(w *recvWQE) bool {
	if r.wqes.len == 0 {
		return false
	}
	oldest := r.wqes.at(0)
	*w, *oldest = *oldest, *w // a swap, so that each keeps a buffer list of its own to reuse
	r.wqes.pop()
	return true
}

type srq struct {
	object
	onEvent func(driver.EventType)

	mu     sync.Mutex
	posted postedReceives
	limit  int
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	d := p.dev
	if err := d.beginCall(CallCreateSRQ); err != nil {
		return nil, err
	}
	if d.limits.MaxSRQ == 0 {
		return nil, syscall.EOPNOTSUPP
	}
	if !within(config.MaxWR, 1, d.limits.MaxSRQWR) || !within(config.MaxSGE, 0, d.limits.MaxSRQSGE) {
		return nil, syscall.EINVAL
	}
	if !d.srqs.acquire(d.limits.MaxSRQ) {
		return nil, syscall.ENOMEM
	}
	posted := postedReceives{pd: p, maxWR: config.MaxWR, maxSGE: max(1, config.MaxSGE), slots: new(slots)}
	return &srq{object: p.object, onEvent: config.OnEvent, posted: posted}, nil
}

func (s *srq) Close() error {
	if err := s.dev.beginCall(CallClose); err != nil {
		return err
	}
	s.dev.srqs.release()
	return nil
}

func (s *srq) PostRecv(list *driver.RecvList) (int, error) {
	if err := s.dev.beginCall(CallPostRecv); err != nil {
		return 0, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.posted.post(list)
}

func (s *srq) Query() (driver.SRQAttributes, error) {
	if err := s.dev.beginCall(CallQuerySRQ); err != nil {
		return driver.SRQAttributes{}, err
	}
	if s.dev.nic.noSRQQuery {
		return driver.SRQAttributes{}, syscall.EOPNOTSUPP
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return driver.SRQAttributes{MaxWR: s.posted.maxWR, MaxSGE: s.posted.maxSGE, Limit: s.limit}, nil
}

func (s *srq) SetLimit(limit int) error {
	if err := s.dev.beginCall(CallSetSRQLimit); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !within(limit, 0, s.posted.maxWR) {
		return syscall.EINVAL
	}
	s.limit = limit
	return nil
}

func (s *srq) Resize(maxWR int) error {
	if err := s.dev.beginCall(CallResizeSRQ); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	least := max(1, s.limit, int(s.posted.slots.used.Load()))
	if !s.dev.features.SRQResize || !within(maxWR, least, s.dev.limits.MaxSRQWR) {
		return syscall.EINVAL
	}
	s.posted.maxWR = maxWR
	return nil
}

// take moves the oldest receive to w, and raises the limit event if too few remain.
func (s *srq) take(w *recvWQE) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.posted.take(w) {
		return false
	}
	if s.posted.wqes.len < s.limit {
		s.limit = 0
		raise(s.onEvent, driver.EventSRQLimitReached)
	}
	return true
}
