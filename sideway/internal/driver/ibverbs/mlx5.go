//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

/*
#include <stdlib.h>
#include <unistd.h>

#include "verbs.h"

static int sw_mlx5_query_device(struct sw_ibv_context *context, struct sw_mlx5dv_context *out)
{
	return STATUS(sw_mlx5.mlx5dv_query_device(context, out));
}

// Calls mlx5dv_init_obj for one object. libmlx5 reads only the pair that kind selects, so all are set.
static int sw_mlx5_describe(uint64_t kind, void *in, void *out)
{
	struct sw_mlx5dv_obj object = { .qp = { in, out }, .cq = { in, out }, .srq = { in, out }, .ah = { in, out } };

	return STATUS(sw_mlx5.mlx5dv_init_obj(&object, kind));
}

// Sends the kernel the command that ibv_resize_cq would. libmlx5 would then copy the waiting
// completions from its own consumer index, which is out of date on the direct path.
static int sw_mlx5_switch_ring(struct sw_ibv_cq *cq, void *ring, uint32_t entries, uint16_t entry_size)
{
	struct sw_ib_uverbs_resize_cq_resp answer;
	struct {
		struct sw_ib_uverbs_cmd_hdr header;
		struct sw_ib_uverbs_resize_cq request;
		struct sw_mlx5_ib_resize_cq mlx5;
	} command = {
		{ SW_IB_USER_VERBS_CMD_RESIZE_CQ, sizeof(command) / 4, sizeof(answer) / 4 },
		{ (uintptr_t)&answer, cq->handle, entries - 1 },
		{ (uintptr_t)ring, entry_size },
	};

	if (write(cq->context->cmd_fd, &command, sizeof(command)) < 0)
		return errno;
	cq->cqe = answer.cqe;
	return 0;
}
*/
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// This file uses libmlx5's own calls (mlx5dv_*). Most of it tells package mlx5 where the rings of
// libmlx5's objects are, for the direct path.

// loadMLX5 finds libmlx5's own calls. libibverbs has loaded that library already, as the
// provider. The newest of these calls came with rdma-core 22, which also knows every flag
// that we pass.
var loadMLX5 = untilLoaded(func() error {
	lib, err := openLibrary("libmlx5.so.1")
	if err != nil {
		return err
	}
	t := &C.sw_mlx5
	return lib.resolve([]symbol{
		{&t.mlx5dv_is_supported, "mlx5dv_is_supported", "MLX5_1.8", false},
		{&t.mlx5dv_create_qp, "mlx5dv_create_qp", "MLX5_1.3", false},
		{&t.mlx5dv_query_device, "mlx5dv_query_device", "MLX5_1.0", true},
		{&t.mlx5dv_init_obj, "mlx5dv_init_obj", "MLX5_1.2", true},
	})
})

// hasMLX5DV reports whether libmlx5's own calls can be used on a device of its family.
func (d *device) hasMLX5DV() bool {
	return loadMLX5() == nil && bool(C.sw_mlx5_is_supported(d.context.device))
}

// providerEnv returns one of libmlx5's settings, as libmlx5 sees it.
func providerEnv(name string) (value string, set bool) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	found := C.getenv(text)
	return C.GoString(found), found != nil
}

// CheckDirect implements mlx5.Device.
func (d *device) CheckDirect() error {
	attrs, err := d.attributes()
	switch {
	case err != nil:
		return err
	case !attrs.Provider.Quirks().HasMLX5DV:
		return fmt.Errorf("its provider is %s, and only mlx5 devices (ConnectX-4 and later) have such rings", attrs.Provider)
	case !mlx5.Supported:
		return fmt.Errorf("its barriers exist for amd64 and arm64, but not for %s", runtime.GOARCH)
	case !d.describesRings():
		return errors.New("libmlx5 lacks the calls that describe the rings; install a current rdma-core")
	}
	var context C.struct_sw_mlx5dv_context
	if err := errnoOf(C.sw_mlx5_query_device(d.context, &context)); err != nil {
		return fmt.Errorf("libmlx5 does not describe it: %w", err)
	}
	if context.flags&C.SW_MLX5DV_CONTEXT_FLAGS_CQE_V1 == 0 {
		return errors.New("its completions are not of version 1; update its firmware")
	}
	size, set := providerEnv("MLX5_CQE_SIZE")
	if set && size != "64" {
		return fmt.Errorf("MLX5_CQE_SIZE is %q, and only completions of 64 bytes are known; unset it", size)
	}
	return checkNoSignatures()
}

func (d *device) describesRings() bool {
	attrs, err := d.attributes()
	return err == nil && attrs.Quirks.HasMLX5DV && C.sw_mlx5.mlx5dv_init_obj != nil && C.sw_mlx5.mlx5dv_query_device != nil
}

func checkNoSignatures() error {
	for _, name := range []string{"MLX5_QP_SIGNATURE", "MLX5_SRQ_SIGNATURE"} {
		_, set := providerEnv(name)
		if set {
			return fmt.Errorf("%s is set, which changes the layout of requests; unset it", name)
		}
	}
	return nil
}

func describeRings[Object, Layout any](kind C.uint64_t, object *Object, layout *Layout) error {
	return errnoOf(C.sw_mlx5_describe(kind, unsafe.Pointer(object), unsafe.Pointer(layout)))
}

// TakeRing implements mlx5.CQSource.
func (c *cq) TakeRing() (mlx5.CQLayout, error) {
	var out C.struct_sw_mlx5dv_cq
	err := describeRings(C.SW_MLX5DV_OBJ_CQ, c.raw, &out)
	return mlx5.CQLayout{
		Ring: out.buf, Entries: uint32(out.cqe_cnt), EntrySize: uint32(out.cqe_size),
		Record: (*[2]uint32)(unsafe.Pointer(out.dbrec)), UAR: out.cq_uar, Num: uint32(out.cqn),
	}, err
}

// SwitchRing implements mlx5.CQSource. libmlx5 keeps the CQ's first ring until the CQ is destroyed.
func (c *cq) SwitchRing(entries uint32, move func(ring unsafe.Pointer)) error {
	ring, err := unix.Mmap(-1, 0, int(entries)*mlx5.CQESize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return err
	}
	start := unsafe.Pointer(&ring[0])
	mlx5.InitRing(start, entries)
	// Without this, an older kernel would copy these pages on a write after a fork, and the NIC
	// would go on writing to the old ones.
	err = unix.Madvise(ring, unix.MADV_DONTFORK)
	if err == nil {
		err = errnoOf(C.sw_mlx5_switch_ring(c.raw, start, C.uint32_t(entries), mlx5.CQESize))
	}
	if err != nil {
		_ = unix.Munmap(ring) // this cannot fail on a whole mapping
		return err
	}
	move(start)
	c.replaceRing(ring)
	return nil
}

// replaceRing unmaps the ring that we gave the CQ at its last resize, if any, and keeps another.
func (c *cq) replaceRing(ring []byte) {
	if c.ownRing != nil {
		_ = unix.Munmap(c.ownRing) // this cannot fail on a whole mapping
	}
	c.ownRing = ring
}

// Rings implements mlx5.QPSource.
func (q *qp) Rings() (mlx5.QPLayout, error) {
	if err := checkNoSignatures(); err != nil {
		return mlx5.QPLayout{}, err
	}
	var out C.struct_sw_mlx5dv_qp
	err := describeRings(C.SW_MLX5DV_OBJ_QP, q.raw, &out)
	return mlx5.QPLayout{
		Send:   mlx5.Ring{Start: out.sq.buf, Entries: uint32(out.sq.wqe_cnt), Stride: uint32(out.sq.stride)},
		Recv:   mlx5.Ring{Start: out.rq.buf, Entries: uint32(out.rq.wqe_cnt), Stride: uint32(out.rq.stride)},
		Record: (*[2]uint32)(unsafe.Pointer(out.dbrec)), Register: out.bf.reg, RegisterSize: uint32(out.bf.size),
		BlueFlame: q.blueFlame(),
	}, err
}

// blueFlame says when the QP may copy a request to its register. It obeys the two environment
// variables that libmlx5 has for that.
func (q *qp) blueFlame() mlx5.BlueFlame {
	shutUp, isShutUp := providerEnv("MLX5_SHUT_UP_BF")
	if q.domain.td == nil || (isShutUp && shutUp != "0") {
		return mlx5.BlueFlameNever
	}
	prefer, _ := providerEnv("MLX5_POST_SEND_PREFER_BF")
	if prefer == "0" {
		return mlx5.BlueFlameInline
	}
	return mlx5.BlueFlameAlways
}

// maxThreadDomains bounds the QPs of one open device that get a register of their own. Each two
// take a page of the NIC's address space, which all processes share.
const maxThreadDomains = 64

// allocThreadDomain makes a thread domain, in which a QP gets a doorbell register of its own.
// It returns the zero value if the limit is reached, or if the provider refuses.
func (p *pd) allocThreadDomain() (domain C.struct_sw_thread_domain) {
	if p.device.threadDomains.Add(1) <= maxThreadDomains {
		domain = C.sw_alloc_thread_domain(p.raw)
	}
	if domain.td == nil {
		p.device.threadDomains.Add(-1)
	}
	return domain
}

func (d *device) freeThreadDomain(domain C.struct_sw_thread_domain) {
	if domain.td != nil {
		C.sw_dealloc_thread_domain(domain)
		d.threadDomains.Add(-1)
	}
}

// Ring implements mlx5.SRQSource.
func (s *srq) Ring() (mlx5.SRQLayout, error) {
	var out C.struct_sw_mlx5dv_srq
	err := describeRings(C.SW_MLX5DV_OBJ_SRQ, s.raw, &out)
	return mlx5.SRQLayout{
		Start: out.buf, Stride: uint32(out.stride), Head: uint32(out.head), Tail: uint32(out.tail),
		Record: (*uint32)(out.dbrec),
	}, err
}

// AddressVector implements mlx5.AHSource.
func (a *addressHandle) AddressVector() uintptr {
	var out C.struct_sw_mlx5dv_ah
	if !a.device.describesRings() || describeRings(C.SW_MLX5DV_OBJ_AH, a.raw, &out) != nil {
		return 0
	}
	return uintptr(out.av)
}
