package iwarp

import (
	"errors"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// recordingPD keeps what was registered. The local key of each region is its place in that list.
type recordingPD struct {
	driver.PD
	registered []driver.MRConfig
}

type numberedMR struct {
	driver.MR
	key uint32
}

func (m numberedMR) LKey() uint32 { return m.key }

func (p *recordingPD) RegisterMR(config driver.MRConfig) (driver.MR, error) {
	p.registered = append(p.registered, config)
	return numberedMR{key: uint32(len(p.registered) - 1)}, nil
}

// Soft-iWARP cannot register at a chosen address, but Chelsio's and Intel's NICs can.
func TestKeyOfAReadKeepsTheChosenAddressOfItsRegion(t *testing.T) {
	inner := &recordingPD{}
	p := &pd{PD: inner, unwritable: map[uint32]*mr{}}
	memory := make([]byte, 100)
	_, err := p.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&memory[0]), Len: 100, Access: qpstate.LocalWrite, IOVA: new(uint64(4096))})
	require.NoError(t, err)

	sges := []driver.SGE{{Addr: 4096 + 40, Len: 8}}
	_, err = p.openForRead(sges)
	require.NoError(t, err)
	key := inner.registered[1]
	require.Equal(t, unsafe.Pointer(&memory[40]), key.Addr)
	require.Equal(t, driver.SGE{Addr: key.Start(), Len: 8, LKey: 1}, sges[0])
}

func TestReadIntoADMABufNeedsRemoteWrite(t *testing.T) {
	p := &pd{PD: &recordingPD{}, unwritable: map[uint32]*mr{}}
	read := func(access qpstate.Access) error {
		region, err := p.RegisterMR(driver.MRConfig{DMABuf: &driver.DMABuf{}, Len: 100, Access: access})
		require.NoError(t, err)
		_, err = p.openForRead([]driver.SGE{{Len: 8, LKey: region.LKey()}})
		return err
	}
	require.ErrorIs(t, read(qpstate.LocalWrite), errors.ErrUnsupported)
	require.NoError(t, read(qpstate.LocalWrite|qpstate.RemoteWrite))
}
