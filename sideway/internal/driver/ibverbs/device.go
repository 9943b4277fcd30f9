//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "verbs.h"
import "C"

import (
	"bytes"
	"errors"
	"slices"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// List returns the devices that libibverbs can drive. If there are none, its error
// names the missing piece and the remedy, and unwraps to ENODEV.
func List() ([]driver.DeviceInfo, error) {
	var infos []driver.DeviceInfo
	err := withDevices(func(devices []*C.struct_sw_ibv_device) error {
		if len(devices) == 0 {
			return thisHost().whyNone(nil)
		}
		for _, raw := range devices {
			infos = append(infos, describe(raw))
		}
		return nil
	})
	return infos, err
}

// HasIWARP reports whether any of those devices is an iWARP device. It fails only with a shortage.
func HasIWARP() (found bool, err error) {
	err = withDevices(func(devices []*C.struct_sw_ibv_device) error {
		found = slices.ContainsFunc(devices, isIWARP)
		return nil
	})
	if Exhausted(err) {
		return false, err
	}
	return found, nil // without a list there is no such device
}

func isIWARP(raw *C.struct_sw_ibv_device) bool { return raw.transport_type == C.SW_IBV_TRANSPORT_IWARP }

// Opener returns the function that opens the named device. An unknown name is ENODEV. If something
// that the device needs is missing, the error names it and the remedy, and wraps the errno.
func Opener(name string) driver.Opener {
	return func(onEvent func(driver.EventType, uint8)) (driver.Device, error) {
		d := &device{}
		err := withDevices(func(devices []*C.struct_sw_ibv_device) (err error) {
			for _, raw := range devices {
				if textOf(raw.name[:]) != name {
					continue
				}
				d.context, err = C.sw_open_device(raw)
				if d.context == nil {
					return thisHost().whyNotOpened(name, refusal(err))
				}
				return nil
			}
			return thisHost().whyUnlisted(name, len(devices))
		})
		if err != nil {
			return nil, err
		}
		if err := d.watchEvents(onEvent); err != nil {
			C.sw_close_device(d.context)
			return nil, err
		}
		return d, nil
	}
}

func describe(raw *C.struct_sw_ibv_device) driver.DeviceInfo {
	info := driver.DeviceInfo{Name: textOf(raw.name[:]), GUID: uint64(C.sw_get_device_guid(raw))}
	info.PCIAddress, info.NUMANode = sysfs(textOf(raw.ibdev_path[:])).pciAddressAndNode()
	return info
}

// textOf reads a C string that may fill its array.
func textOf(array []C.char) string {
	text, _, _ := bytes.Cut(unsafe.Slice((*byte)(unsafe.Pointer(&array[0])), len(array)), []byte{0})
	return string(text)
}

// addressOf gives a C object's address as an integer, which cgo passes unchecked.
func addressOf[T any](object *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(object))) }

type device struct {
	context       *C.struct_sw_ibv_context
	watcher       *watcher
	listeners     callbacks[func(driver.EventType)]
	heldKeys      heldKeys
	threadDomains atomic.Int32                            // how many are in use
	fatal         atomic.Bool                             // the fatal event has been delivered
	known         atomic.Pointer[driver.DeviceAttributes] // the last answer of Query
}

func (d *device) Raw() unsafe.Pointer     { return unsafe.Pointer(d.context) }
func (d *device) Info() driver.DeviceInfo { return describe(d.context.device) }
func (d *device) sysfs() sysfs            { return sysfs(textOf(d.context.device.ibdev_path[:])) }

func (d *device) Close() error {
	d.watcher.stop()
	d.heldKeys.release()
	C.sw_close_device(d.context) // it frees the context whatever it answers
	return nil
}

// removed reports whether the kernel has taken the device away, and with it every object.
func (d *device) removed() bool {
	var attr C.struct_sw_ibv_port_attr
	return syscall.Errno(C.sw_query_port(d.context, 1, &attr)) == syscall.EIO
}

// released is errnoOf for a call that destroys an object. After the device's removal such a call
// may fail for ever, though the kernel has freed the object, so it then counts as a success.
func (d *device) released(status C.int) error {
	if status != 0 && d.removed() {
		return nil
	}
	return errnoOf(status)
}

// attributes returns the last answer of Query, and calls Query only if there is none.
func (d *device) attributes() (driver.DeviceAttributes, error) {
	known := d.known.Load()
	if known != nil {
		return *known, nil
	}
	return d.Query()
}

func (d *device) Query() (driver.DeviceAttributes, error) {
	var extended C.struct_sw_ibv_device_attr_ex
	if err := errnoOf(C.sw_query_device(d.context, &extended)); err != nil {
		return driver.DeviceAttributes{}, err
	}
	a := &extended.orig_attr
	attrs := driver.DeviceAttributes{
		Firmware:        textOf(a.fw_ver[:]),
		VendorID:        uint32(a.vendor_id),
		PartID:          uint32(a.vendor_part_id),
		HardwareVersion: uint32(a.hw_ver),
		Ports:           uint8(a.phys_port_cnt),
		IWARP:           isIWARP(d.context.device),
		ClockKHz:        uint64(extended.hca_core_clock),
		Limits: driver.Limits{
			MaxMRSize:          uint64(a.max_mr_size),
			MaxQP:              int(a.max_qp),
			MaxWR:              int(a.max_qp_wr),
			MaxSGE:             int(a.max_sge),
			MaxReadSGE:         int(a.max_sge_rd),
			MaxCQ:              int(a.max_cq),
			MaxCQEntries:       int(a.max_cqe),
			MaxMR:              int(a.max_mr),
			MaxPD:              int(a.max_pd),
			MaxMW:              int(a.max_mw),
			MaxAH:              int(a.max_ah),
			MaxSRQ:             int(a.max_srq),
			MaxSRQWR:           int(a.max_srq_wr),
			MaxSRQSGE:          int(a.max_srq_sge),
			MaxReadAtomic:      int(a.max_qp_init_rd_atom),
			MaxDestReadAtomic:  int(a.max_qp_rd_atom),
			MaxMulticastGroups: int(a.max_mcast_grp),
			CompletionVectors:  int(d.context.num_comp_vectors),
		},
		Features: driver.Features{
			Atomics:        a.atomic_cap != C.SW_IBV_ATOMIC_NONE,
			MemoryWindows:  a.device_cap_flags&(C.SW_IBV_DEVICE_MEM_WINDOW_TYPE_2A|C.SW_IBV_DEVICE_MEM_WINDOW_TYPE_2B) != 0,
			OnDemandPaging: extended.odp_caps.general_caps&C.SW_IBV_ODP_SUPPORT != 0,
			Timestamps:     extended.completion_timestamp_mask != 0,
			FlushAccess:    extended.device_cap_flags_ex&flushCapabilities != 0,
			SRQResize:      a.device_cap_flags&C.SW_IBV_DEVICE_SRQ_RESIZE != 0,
		},
	}
	vendor := attrs.VendorID
	if vendor == 0 { // mana reports none
		vendor = d.sysfs().pciVendor()
	}
	attrs.Provider = driver.ProviderOf(vendor, attrs.PartID)
	attrs.Quirks = attrs.Provider.Quirks()
	if attrs.Quirks.HasMLX5DV {
		// With those calls, our QPs are made with scatter-to-CQE off.
		attrs.Quirks.HasMLX5DV = d.hasMLX5DV()
		attrs.Quirks.CopiesOnPoll = !attrs.Quirks.HasMLX5DV
	}
	// A provider that copies a message during the poll takes a receive's address for the CPU's.
	attrs.Features.ChosenAddress = C.sw_verbs.ibv_reg_mr_iova2 != nil && !attrs.Quirks.IgnoresIOVA && !attrs.Quirks.CopiesOnPoll
	if extended.device_cap_flags_ex&C.SW_IB_UVERBS_DEVICE_ATOMIC_WRITE != 0 {
		attrs.Features.AtomicWrite = d.providerPosts(C.SW_IBV_QP_EX_WITH_ATOMIC_WRITE)
	}
	if attrs.Features.FlushAccess {
		attrs.Features.Flush = d.providerPosts(C.SW_IBV_QP_EX_WITH_FLUSH)
	}
	d.known.Store(&attrs)
	return attrs, nil
}

func (d *device) QueryPort(port uint8) (driver.PortAttributes, error) {
	var a C.struct_sw_ibv_port_attr
	if err := errnoOf(C.sw_query_port(d.context, C.uint8_t(port), &a)); err != nil {
		return driver.PortAttributes{}, err
	}
	speed := uint32(a.active_speed_ex)
	if speed == 0 {
		speed = uint32(a.active_speed)
	}
	// To libibverbs, no link layer means InfiniBand; but EFA has none, and no LID either.
	other := a.link_layer == C.SW_IBV_LINK_LAYER_UNSPECIFIED && a.lid == 0
	return driver.PortAttributes{
		State:          driver.PortState(a.state),
		Ethernet:       a.link_layer == C.SW_IBV_LINK_LAYER_ETHERNET,
		OtherLink:      other,
		GRHRequired:    other || a.flags&C.SW_IBV_QPF_GRH_REQUIRED != 0,
		MaxMTU:         mtu.MTU(a.max_mtu),
		ActiveMTU:      mtu.MTU(a.active_mtu),
		MaxMessageSize: int64(a.max_msg_sz),
		LID:            ah.LID(a.lid),
		SMLID:          ah.LID(a.sm_lid),
		LMC:            uint8(a.lmc),
		GIDTableLen:    int(a.gid_tbl_len),
		PKeyTableLen:   int(a.pkey_tbl_len),
		RateMbps:       lanes[uint8(a.active_width)] * laneMbps[speed],
	}, nil
}

// These give the number of lanes and the speed of one lane, for the codes that a port reports.
var (
	lanes    = map[uint8]int{1: 1, 2: 4, 4: 8, 8: 12, 16: 2}
	laneMbps = map[uint32]int{1: 2500, 2: 5000, 4: 10000, 8: 10000, 16: 14000, 32: 25000, 64: 50000, 128: 100000, 256: 200000}
)

func (d *device) QueryPKey(port uint8, index int) (uint16, error) {
	var pkey C.uint16_t
	err := errnoOf(C.sw_query_pkey(d.context, C.uint8_t(port), C.int(index), &pkey))
	if errors.Is(err, syscall.ENOENT) {
		return 0, syscall.EINVAL // the library looked in sysfs for a slot that is not there
	}
	return uint16(pkey), err
}

func (d *device) Counters(port uint8) (map[string]uint64, error) {
	if err := checkSpareDescriptors(1); err != nil {
		return nil, err // the port would seem to have no counters
	}
	return d.sysfs().counters(port)
}
