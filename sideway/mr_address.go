package sideway

// A device knows a region by an address of its own, the I/O virtual address (IOVA). Usually that
// is the address of the memory, but a region can be given another. Peers, windows and local
// buffers then all use the chosen address. Only inline data, which the CPU copies, keeps the CPU's.

import (
	"errors"
	"fmt"
	"math"
	"os"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// AllocMRAt is AllocMR for a region that peers know by the address iova, which must be a multiple
// of the page size. They then need to be told only the key, and learn nothing of where the memory
// lies. Where the device cannot do that, the error matches errors.ErrUnsupported.
func (pd *PD) AllocMRAt(size int, iova uint64, access Access) (*MR, error) {
	return pd.allocMR(size, &iova, access, allocMemory)
}

// RegisterMRAt is RegisterMR for a region that peers know by the address iova, as in AllocMRAt.
// That address must have the same offset in its page as the first byte of p.
func (pd *PD) RegisterMRAt(p []byte, iova uint64, access Access) (*MR, error) {
	cfg := driver.MRConfig{Addr: unsafe.Pointer(unsafe.SliceData(p)), Len: len(p), Access: access, IOVA: &iova}
	return pd.registerMR(cfg, borrowed)
}

// chooseAddress checks the address that a region is to have. It turns ZeroBased into the
// address 0, since most drivers refuse or ignore that flag on a region.
func (d *Device) chooseAddress(cfg *driver.MRConfig) error {
	if cfg.Access.Has(ZeroBased) {
		if cfg.DMABuf != nil {
			return errors.New("access ZeroBased does not apply to a dma-buf; set its IOVA to 0")
		}
		if cfg.IOVA != nil && *cfg.IOVA != 0 {
			return fmt.Errorf("access ZeroBased means the address 0, but %#x was chosen; drop one of them", *cfg.IOVA)
		}
		cfg.Access &^= ZeroBased
		cfg.IOVA = new(uint64(0))
	}
	if cfg.IOVA == nil {
		return nil
	}
	iova := *cfg.IOVA
	pageSize := uint64(os.Getpagesize())
	offset := uint64(uintptr(cfg.Addr)) % pageSize
	switch {
	case !d.attrs.Features.ChosenAddress:
		return d.lacks("registration at a chosen address; register the memory at its own, and send peers MR.Remote")
	case iova%pageSize != offset:
		return fmt.Errorf("the memory starts at byte %d of a page, but the address %#x at byte %d; "+
			"choose an address with the same offset, or use page-aligned memory such as that of AllocMR", offset, iova, iova%pageSize)
	case uint64(cfg.Len) > math.MaxUint64-iova:
		return fmt.Errorf("%d bytes at the address %#x pass the end of the address space; choose a lower one", cfg.Len, iova)
	}
	return nil
}

// cpuAddr returns the address of the region's Bytes.
func (mr *MR) cpuAddr() uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mr.bytes)))) }
