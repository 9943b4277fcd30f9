package iwarp

import (
	"errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// srq answers a query from memory where the provider has none, as that of siw.
type srq struct {
	driver.SRQ
	asked driver.SRQAttributes
}

func (p *pd) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	inner, err := p.PD.CreateSRQ(config)
	if err != nil {
		return nil, err
	}
	return &srq{SRQ: inner, asked: driver.SRQAttributes{MaxWR: config.MaxWR, MaxSGE: config.MaxSGE}}, nil
}

func (s *srq) Query() (driver.SRQAttributes, error) {
	attrs, err := s.SRQ.Query()
	if errors.Is(err, errors.ErrUnsupported) {
		return s.asked, nil
	}
	return attrs, err
}
