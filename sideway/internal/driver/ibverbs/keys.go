//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// This file keeps a revoked key from coming back at once.
//
// The mlx5 kernel driver keeps released keys on a stack, and gives the top one, unchanged, to
// the next registration of a similar size. A program that exports a pooled buffer, closes the
// MR and exports the buffer again would so hand it to whoever knew the first key. A receive
// that is still posted with that key would also land in the buffer.
//
// So closing an MR after HoldKey does not release its key. Re-registration moves the
// MR, in place, to a spare page in a spare PD. The kernel unpins the caller's memory, as it does
// on deregistration, and no QP can use the key, since none is in that PD. The key is released
// when enough later ones are held, or when the device closes.
//
// The kernel cannot move a dma-buf or on-demand MR in place, nor one that it made outside its
// cache of keys. Those keys are released at once.

// #include "verbs.h"
import "C"

import (
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// maxHeldKeys is as many keys as a memory window goes through before one comes back.
	maxHeldKeys = 256
	// Held keys may use one part in lockedMemoryShare of the locked-memory limit.
	// Each of them counts as a page.
	lockedMemoryShare = 8
)

// heldKeys are the revoked keys of a device.
type heldKeys struct {
	mu   sync.Mutex
	pd   *C.struct_sw_ibv_pd // made on first use, as is page
	page []byte
	mrs  []*C.struct_sw_ibv_mr // oldest first
}

// hold takes over an MR that is being closed. If it returns false, the caller must deregister it.
func (h *heldKeys) hold(mr *C.struct_sw_ibv_mr) bool {
	pd, page := h.spare(mr.context)
	if pd == nil {
		return false
	}
	key := mr.rkey
	if C.sw_move_mr(mr, pd, C.uintptr_t(uintptr(unsafe.Pointer(&page[0]))), C.size_t(len(page))) != 0 || mr.rkey != key {
		return false
	}
	for _, oldest := range h.push(mr, heldKeyLimit()) {
		C.sw_dereg_mr(oldest) // if this fails, the MR stays unreachable until the device closes
	}
	return true
}

// spare returns the spare PD and page, or nil if they cannot be had.
func (h *heldKeys) spare(context *C.struct_sw_ibv_context) (*C.struct_sw_ibv_pd, []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.page == nil {
		page, err := unix.Mmap(-1, 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil, nil
		}
		h.page = page
	}
	if h.pd == nil {
		h.pd = C.sw_alloc_pd(context)
	}
	return h.pd, h.page
}

// push adds an MR, and returns those that no longer fit.
func (h *heldKeys) push(mr *C.struct_sw_ibv_mr, limit int) []*C.struct_sw_ibv_mr {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.mrs = append(h.mrs, mr)
	excess := max(len(h.mrs)-limit, 0)
	oldest := h.mrs[:excess]
	h.mrs = h.mrs[excess:]
	return oldest
}

func heldKeyLimit() int {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return maxHeldKeys
	}
	return int(min(limit.Cur/lockedMemoryShare/uint64(os.Getpagesize()), maxHeldKeys))
}

// release gives everything back, just before the device closes. The kernel then frees
// whatever a failure here has left.
func (h *heldKeys) release() {
	for _, mr := range h.mrs {
		C.sw_dereg_mr(mr)
	}
	if h.pd != nil {
		C.sw_dealloc_pd(h.pd)
	}
	if h.page != nil {
		_ = unix.Munmap(h.page)
	}
}
