package sideway

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Access is a set of rights to memory. Local reading is always allowed. A peer needs
// its right on both the memory and the QP.
type Access = qpstate.Access

// The access flags.
const (
	LocalWrite      = qpstate.LocalWrite      // receives, reads and atomics may land here
	RemoteWrite     = qpstate.RemoteWrite     // on an MR, implies LocalWrite
	RemoteRead      = qpstate.RemoteRead      // peers may read
	RemoteAtomic    = qpstate.RemoteAtomic    // on an MR, implies LocalWrite
	WindowBind      = qpstate.WindowBind      // memory windows may be bound to the MR
	ZeroBased       = qpstate.ZeroBased       // a window or a page-aligned MR is addressed by offset, hiding where it lies
	OnDemand        = qpstate.OnDemand        // pages are not locked, but faulted in by the device
	FlushGlobal     = qpstate.FlushGlobal     // peers may flush their writes until all can see them
	FlushPersistent = qpstate.FlushPersistent // peers may flush their writes to persistent memory
	RelaxedOrdering = qpstate.RelaxedOrdering // faster on some PCIe systems; ignored where unknown
)

const mrAccess = LocalWrite | RemoteWrite | RemoteRead | RemoteAtomic | WindowBind | OnDemand | RelaxedOrdering |
	ZeroBased | qpstate.HugeTLB | flushAccess

// LKey is the key by which a device knows an MR in local requests.
type LKey uint32

// RKey is the key that lets a peer use an MR or a memory window.
type RKey uint32

// MR is memory that the device may use. All its methods may be called concurrently,
// but bytes that a posted request names are the device's until it completes.
type MR struct {
	// What each request reads comes first, in one cache line.
	pd     *PD
	addr   uint64 // by which the device knows its first byte
	length int
	lkey   uint32
	access Access
	guard  guard
	origin origin

	received atomic.Bool // a receive has been added with a buffer of this MR

	bytes []byte
	rkey  RKey
	drv   driver.MR
	obj   object

	windows driver.Table[MW] // the windows that are bound to it; guarded by PD.windowsMu
}

// origin says whose an MR's memory is, and so whether the CPU can safely read it for inline data.
type origin uint8

const (
	allocated origin = iota // the library's, which never unmaps it while a request can use it
	borrowed                // the caller's, who may unmap it after Close; also any MR at a chosen address
	unchecked               // the caller's, and perhaps not readable by the CPU at all
)

// AllocMR allocates size bytes of zeroed, page-aligned memory, and registers them.
//
// Its Bytes never fault, even after Close. On Linux, a region of 16 MiB or more lies
// outside the Go heap and gives its pages back at Close; it then reads as zeros.
func (pd *PD) AllocMR(size int, access Access) (*MR, error) {
	return pd.allocMR(size, nil, access, allocMemory)
}

// AllocHugeMR is AllocMR on the system's huge pages, which spare the device address
// translations in a large pool. They must have been reserved (vm.nr_hugepages). Linux only.
//
// With RDMAV_FORK_SAFE set, only whole pages can be registered, so the key also reaches the
// unused rest of the last one.
func (pd *PD) AllocHugeMR(size int, access Access) (*MR, error) {
	return pd.allocMR(size, nil, access, allocHugeMemory)
}

// allocUnmappable makes a buffer for the library's own use; see bridge.Buffer. The memory
// stays as it is when the MR closes, and is freed by unmap.
func (pd *PD) allocUnmappable(size int, access Access) (mr *MR, unmap func(), err error) {
	mr, err = pd.allocMR(size, nil, access|RelaxedOrdering, func(size int) (memory, error) {
		mem, err := allocOffHeap(size)
		unmap = sync.OnceFunc(mem.discard)
		mem.retire = func() {}
		return mem, err
	})
	return mr, unmap, err
}

func (pd *PD) allocMR(size int, iova *uint64, access Access, alloc func(size int) (memory, error)) (*MR, error) {
	const op = "allocate MR"
	if err := pd.enterMR(op, size, access); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	mem, err := alloc(size)
	if err != nil {
		return nil, refuse(op, err)
	}
	cfg := driver.MRConfig{Addr: unsafe.Pointer(&mem.bytes[0]), Len: size, Access: access, IOVA: iova}
	// In fork-safe mode libibverbs calls madvise on the range, which fails on part of a huge page.
	// That failure must not be provoked: libibverbs then miscounts, and leaves later regions unprotected.
	if forkSafe() {
		cfg.Len = max(size, mem.mapped)
	}
	mr, err := pd.register(op, cfg, allocated, mem.retire)
	if errors.Is(err, syscall.EINVAL) && mem.mapped > cfg.Len {
		// Other code in the process has turned the mode on with ibv_fork_init.
		cfg.Len = mem.mapped
		mr, err = pd.register(op, cfg, allocated, mem.retire)
	}
	if err != nil {
		mem.discard()
		return nil, err
	}
	mr.length = size
	mr.bytes = mr.bytes[:size:size]
	return mr, nil
}

// forkSafe reports whether the environment puts libibverbs in its fork-safe mode. Any value does.
func forkSafe() bool {
	_, set := os.LookupEnv("RDMAV_FORK_SAFE")
	_, setByOldName := os.LookupEnv("IBV_FORK_SAFE")
	return set || setByOldName
}

// RegisterMR pins and registers the caller's memory, from the Go heap or from mmap.
// Mapped memory must stay mapped until Close.
func (pd *PD) RegisterMR(p []byte, access Access) (*MR, error) {
	return pd.registerMR(driver.MRConfig{Addr: unsafe.Pointer(unsafe.SliceData(p)), Len: len(p), Access: access}, borrowed)
}

// RegisterUncheckedMR registers size bytes at an address that the library cannot check, such
// as GPU memory. The MR has no Bytes, and is never sent inline.
func (pd *PD) RegisterUncheckedMR(addr unsafe.Pointer, size int, access Access) (*MR, error) {
	return pd.registerMR(driver.MRConfig{Addr: addr, Len: size, Access: access}, unchecked)
}

// DMABuf is a range of a dma-buf, such as GPU memory exported by its driver.
type DMABuf struct {
	FD     int
	Offset uint64
	Len    int
	IOVA   uint64 // the address by which requests and peers name the range; same page offset as Offset
}

// RegisterUncheckedDMABuf registers a range of a dma-buf. The MR has no Bytes, and is
// never sent inline. Where the device cannot, the error matches errors.ErrUnsupported.
func (pd *PD) RegisterUncheckedDMABuf(buf DMABuf, access Access) (*MR, error) {
	if buf.FD < 0 || buf.FD > math.MaxInt32 {
		return nil, refusef("register MR", "%d is not a file descriptor", buf.FD)
	}
	place := &driver.DMABuf{FD: buf.FD, Offset: buf.Offset, IOVA: buf.IOVA}
	return pd.registerMR(driver.MRConfig{Len: buf.Len, Access: access, DMABuf: place}, unchecked)
}

func (pd *PD) registerMR(cfg driver.MRConfig, from origin) (*MR, error) {
	const op = "register MR"
	if err := pd.enterMR(op, cfg.Len, cfg.Access); err != nil {
		return nil, err
	}
	defer pd.obj.leave()
	if cfg.Addr == nil && cfg.DMABuf == nil {
		return nil, refusef(op, "the address is nil")
	}
	return pd.register(op, cfg, from, func() {})
}

// enterMR starts a control call on the PD, unless the device cannot have an MR of that size and access.
func (pd *PD) enterMR(op string, size int, access Access) error {
	if err := pd.object().enter(op); err != nil {
		return err
	}
	dev := pd.dev
	bad := problems{}.atLeast("the size", size, 1)
	bad = bad.atMost("the size", size, int(min(dev.attrs.Limits.MaxMRSize, math.MaxInt)), dev)
	wrong := access &^ mrAccess
	if wrong != 0 {
		bad = bad.withf("access %v does not apply to an MR", wrong)
	}
	if access&OnDemand != 0 && !dev.attrs.Features.OnDemandPaging {
		bad = bad.with(dev.lacks("on-demand paging"))
	}
	if access&flushAccess != 0 && !dev.attrs.Features.FlushAccess {
		bad = bad.with(dev.lacks("flush, so an MR cannot have FlushGlobal or FlushPersistent"))
	}
	if len(bad) > 0 {
		pd.obj.leave()
		return refuse(op, bad)
	}
	return nil
}

func (d *Device) lacks(feature string) error {
	return fmt.Errorf("%w: %s has no %s", errors.ErrUnsupported, d.Name(), feature)
}

// register is the last step of every way to make an MR. afterClose runs once the MR has been deregistered.
func (pd *PD) register(op string, cfg driver.MRConfig, from origin, afterClose func()) (*MR, error) {
	if cfg.Access&(RemoteWrite|RemoteAtomic) != 0 {
		cfg.Access |= LocalWrite
	}
	access := cfg.Access
	if err := pd.dev.chooseAddress(&cfg); err != nil {
		return nil, refuse(op, err)
	}
	if cfg.IOVA != nil && from == allocated {
		from = borrowed // only then does an inline request translate the region's addresses
	}
	var pinner runtime.Pinner
	if cfg.Addr != nil {
		pinner.Pin(cfg.Addr)
	}
	drv, err := pd.drv.RegisterMR(cfg)
	if err != nil {
		pinner.Unpin()
		return nil, pd.dev.failed(op, err, fmt.Sprintf("%d bytes, access %v", cfg.Len, cfg.Access), registerHints(cfg))
	}
	mr := &MR{
		pd: pd, addr: cfg.Start(), length: cfg.Len, access: access, origin: from,
		lkey: drv.LKey(), rkey: RKey(drv.RKey()), drv: drv, guard: guard{kind: kindMR},
	}
	if from != unchecked {
		mr.bytes = unsafe.Slice((*byte)(cfg.Addr), cfg.Len)
	}
	destroy := func() error {
		mr.holdKeyIfNeeded()
		if err := mr.deregister(); err != nil {
			return err
		}
		if pd.dev.quirks.CopiesOnPoll && mr.received.Load() {
			pd.recvCQs.pollIntoBacklogs()
		}
		pinner.Unpin()
		afterClose()
		return nil
	}
	pd.obj.adopt(&mr.obj, kindMR, drv, func() error { return mr.guard.close(destroy) })
	return mr, nil
}

// holdKeyIfNeeded keeps a device with the quirk ReusesKeys from giving this MR's key to the next one. A
// peer, or a receive that is still posted, may have the key, and must not reach the next MR with it.
func (mr *MR) holdKeyIfNeeded() {
	holder, canHold := mr.drv.(driver.KeyHolder)
	mayBeUsed := mr.access&(RemoteRead|RemoteWrite|RemoteAtomic) != 0 || mr.received.Load()
	if canHold && mayBeUsed && mr.pd.dev.quirks.ReusesKeys {
		holder.HoldKey()
	}
}

func registerHints(cfg driver.MRConfig) hints {
	if cfg.DMABuf != nil {
		return hints{
			syscall.EBADF:  "the descriptor is not open",
			syscall.EINVAL: "the descriptor must be a dma-buf that holds the range, and IOVA and Offset need the same page offset",
		}
	}
	likely := lockedMemoryHints(fmt.Sprintf("%d bytes", cfg.Len))
	likely[syscall.EFAULT] = "the memory is not mapped, is read-only though LocalWrite was asked for, or is a file's that cannot be pinned"
	if forkSafe() {
		likely[syscall.EINVAL] = "RDMAV_FORK_SAFE is set, which refuses part of a huge page; if the memory is on huge pages, " +
			"register whole ones or set RDMAV_HUGEPAGES_SAFE=1"
	}
	if cfg.Access.Has(FlushPersistent) {
		likely[syscall.EINVAL] = "FlushPersistent needs persistent memory, such as a mapping of a DAX device"
	}
	return likely
}

// lockedMemoryHints explain the refusal of anything that locks pages.
func lockedMemoryHints(what string) hints {
	limit, limited := lockedMemoryLimit()
	if !limited {
		return hints{}
	}
	hint := fmt.Sprintf("locking %s more probably passes the locked-memory limit of %d bytes; raise it with "+
		"`ulimit -l unlimited` in a shell, LimitMEMLOCK=infinity in a systemd unit, "+
		"or --ulimit memlock=-1 or the IPC_LOCK capability for a container", what, limit)
	return hints{syscall.ENOMEM: hint, syscall.EPERM: hint}
}

// Bytes returns the registered memory, or nil for an unchecked MR.
func (mr *MR) Bytes() []byte { return mr.bytes }

// Len returns the size of the region in bytes.
func (mr *MR) Len() int { return mr.length }

// Access returns the rights that the region was registered with.
func (mr *MR) Access() Access { return mr.access }

// PD returns the protection domain of the region.
func (mr *MR) PD() *PD { return mr.pd }

// LKey returns the region's local key, which only code that posts through Raw needs.
func (mr *MR) LKey() LKey { return LKey(mr.lkey) }

// Remote returns the whole region as a peer names it. Whoever learns it, and is
// connected to a QP of this PD, has the region's remote rights.
func (mr *MR) Remote() RemoteBuffer {
	return RemoteBuffer{addr: mr.addr, length: mr.length, key: mr.rkey}
}

// Raw returns the struct ibv_mr*, on the terms of Device.Raw.
func (mr *MR) Raw() (unsafe.Pointer, error) { return mr.object().raw() }

// Close deregisters the region. Once it returns the device no longer touches the memory,
// and a request that is still posted on it fails. The keys of its windows are revoked.
//
// The remote key is dead from then on. mlx5 would give the same key to the next region, so
// there it is held back until 256 more have been closed; docs/memory.md has the limits.
func (mr *MR) Close() error { return mr.object().close() }
