package iwarp

import (
	"errors"
	"sync"
	"sync/atomic"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// srq answers a query from memory where the provider has none, as that of siw.
type srq struct {
	driver.SRQ
	quirks *driver.Quirks
	asked  driver.SRQAttributes
	limit  atomic.Int64 // 0 unless it is armed

	posting  sync.Mutex
	recvList driver.RecvList // the device's copy of the caller's list
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	s := &srq{quirks: p.quirks, asked: driver.SRQAttributes{MaxWR: config.MaxWR, MaxSGE: config.MaxSGE}}
	onEvent := config.OnEvent
	config.OnEvent = func(event driver.EventType) {
		if event == driver.EventSRQLimitReached {
			s.limit.Store(0)
		}
		onEvent(event)
	}
	var err error
	s.SRQ, err = p.PD.CreateSRQ(config)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (s *srq) Query() (driver.SRQAttributes, error) {
	attrs, err := s.SRQ.Query()
	if !errors.Is(err, errors.ErrUnsupported) {
		return attrs, err
	}
	attrs = s.asked
	attrs.Limit = int(s.limit.Load())
	return attrs, nil
}

func (s *srq) SetLimit(limit int) error {
	former := s.limit.Swap(int64(limit)) // first, since the event may come at once
	err := s.SRQ.SetLimit(limit)
	if err != nil {
		s.limit.Store(former)
	}
	return err
}

func (s *srq) PostRecv(list *driver.RecvList) (int, error) {
	s.posting.Lock()
	defer s.posting.Unlock()
	copyReceives(&s.recvList, list.WRs, list.SGEs, s.quirks)
	return s.SRQ.PostRecv(&s.recvList)
}

// copyReceives fills the list that goes to the device.
func copyReceives(out *driver.RecvList, wrs []driver.RecvWR, sges []driver.SGE, quirks *driver.Quirks) {
	*out = driver.RecvList{WRs: out.WRs[:0], SGEs: out.SGEs[:0]}
	for _, wr := range wrs {
		out.SGEs = append(out.SGEs, sges[:wr.NumSGE]...)
		sges = sges[wr.NumSGE:]
		if wr.NumSGE == 0 && quirks.NeedsReceiveBuffer {
			wr.NumSGE = 1
			out.SGEs = append(out.SGEs, driver.SGE{})
		}
		out.WRs = append(out.WRs, wr)
	}
}
