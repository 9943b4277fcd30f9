//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "datapath.h"
// #include "verbs.h"
import "C"

import (
	"errors"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/sideway/internal/driver"
)

type cq struct {
	poller     C.struct_sw_poller
	timestamps bool
	device     *device
	raw        *C.struct_sw_ibv_cq
	channel    *channel
	owner      owner
	ownRing    []byte // the ring that we mapped, if the direct path has resized the CQ
}

func (d *device) CreateCQ(config driver.CQConfig) (driver.CQ, error) {
	c := &cq{device: d, owner: newOwner(), timestamps: config.Timestamps}
	attr := C.struct_sw_ibv_cq_init_attr_ex{
		cqe:         C.uint32_t(config.Entries),
		cq_context:  c.owner,
		comp_vector: C.uint32_t(config.Vector),
	}
	if config.Channel != nil {
		c.channel = config.Channel.(*channel)
		attr.channel = c.channel.raw
	}
	attrs, err := d.attributes()
	if err != nil {
		return nil, err
	}
	if attrs.Quirks.BrokenPolling {
		c.poller.method = C.SW_POLL_RXE
	}
	if config.Extended {
		err = c.createExtended(&attr, attrs)
	} else {
		err = c.createClassic(&attr)
	}
	if err != nil {
		return nil, err
	}
	c.poller.cq = addressOf(c.raw)
	if c.channel != nil {
		c.channel.listeners.add(c.owner, config.Notify)
	}
	d.listeners.add(c.owner, config.OnEvent)
	return c, nil
}

// createClassic makes the CQ with ibv_create_cq.
func (c *cq) createClassic(attr *C.struct_sw_ibv_cq_init_attr_ex) error {
	raw, err := C.sw_create_cq(c.device.context, attr)
	if raw == nil {
		return refusal(err)
	}
	c.raw = raw
	return nil
}

// createExtended makes the CQ with ibv_create_cq_ex.
func (c *cq) createExtended(attr *C.struct_sw_ibv_cq_init_attr_ex, device driver.DeviceAttributes) error {
	attr.wc_flags = C.SW_IBV_WC_STANDARD_FLAGS
	if c.timestamps {
		if !device.Features.Timestamps {
			return syscall.EOPNOTSUPP
		}
		attr.wc_flags |= C.SW_IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
		if device.Quirks.NoTimestampsWithLID {
			attr.wc_flags &^= C.SW_IBV_WC_EX_WITH_SLID | C.SW_IBV_WC_EX_WITH_SL
		}
	}
	raw, err := C.sw_create_cq_ex(c.device.context, attr)
	if raw == nil && errors.Is(refusal(err), syscall.EOPNOTSUPP) {
		// irdma has no LIDs, and refuses a CQ that asks for their path bits.
		attr.wc_flags &^= C.SW_IBV_WC_EX_WITH_DLID_PATH_BITS
		raw, err = C.sw_create_cq_ex(c.device.context, attr)
	}
	if raw == nil {
		return refusal(err)
	}
	readable := C.sw_can_poll_extended(raw, attr.wc_flags) != 0
	if c.timestamps && (!readable || (*C.struct_sw_ibv_cq_ex)(unsafe.Pointer(raw)).read_completion_ts == nil) {
		C.sw_destroy_cq(raw)
		return syscall.EOPNOTSUPP
	}
	// If the provider lacks a reader, we poll with ibv_poll_cq, which works on any CQ.
	if readable {
		c.poller.method |= C.SW_POLL_EXTENDED
	}
	c.raw = raw
	return nil
}

// expectDatagrams makes an extended poll also read the sender of each message, which only UD needs.
func (c *cq) expectDatagrams() { atomic.StoreUint32((*uint32)(&c.poller.datagrams), 1) }

func (c *cq) Raw() unsafe.Pointer {
	c.expectDatagrams() // the caller may use it for a UD QP that we never see
	return unsafe.Pointer(c.raw)
}

func (c *cq) Entries() int { return int(c.raw.cqe) }

func (c *cq) Poll(done []driver.Completion) (int, error) {
	return unpack(C.sw_poll(&c.poller, completions(done), entriesIn(done)))
}

func (c *cq) PollTimestamps(done []driver.Completion, ticks []uint64) (int, error) {
	if !c.timestamps {
		return 0, syscall.EOPNOTSUPP
	}
	return unpack(C.sw_poll_timestamps(&c.poller, completions(done), entriesIn(done), (*C.uint64_t)(&ticks[:len(done)][0])))
}

func (c *cq) Arm(solicitedOnly bool) error {
	return errnoOf(C.sw_arm(c.poller.cq, C.int(flag(solicitedOnly))))
}

func (c *cq) Resize(entries int) error { return errnoOf(C.sw_resize_cq(c.raw, C.int(entries))) }

func (c *cq) Close() error {
	if err := c.device.released(C.sw_destroy_cq(c.raw)); err != nil {
		return err
	}
	if c.channel != nil {
		c.channel.listeners.remove(c.owner)
	}
	c.device.listeners.remove(c.owner)
	c.replaceRing(nil)
	return nil
}
