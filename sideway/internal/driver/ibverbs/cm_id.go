//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "cm.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"math/bits"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// cmID is an rdma_cm_id. Its channel is not synchronous, so no call here waits for an event.
type cmID struct {
	c       *C.struct_sw_rdma_cm_id
	channel *cmChannel
	token   C.uintptr_t
	onEvent func(driver.CMEvent)
	groups  map[netip.Addr]C.uintptr_t
}

func (id *cmID) OnEvent(onEvent func(driver.CMEvent)) { id.onEvent = onEvent }

func (id *cmID) SetOption(option driver.CMOption, value int) error {
	return errnoOf(C.sw_cm_set_option(id.c, C.int(option), C.int(value)))
}

func (id *cmID) Bind(addr netip.AddrPort) (driver.CMRoute, error) {
	address, err := sockaddrToC(addr)
	if err != nil {
		return driver.CMRoute{}, err
	}
	var raw C.struct_sw_cm_route
	err = errnoOf(C.sw_cm_bind(id.c, address, &raw))
	route := routeFromC(&raw)
	if errors.Is(err, syscall.ENODEV) && route.Local.IsValid() {
		return route, whyCMCannotOpen()
	}
	return route, err
}

func (id *cmID) Listen() error { return errnoOf(C.sw_cm_listen(id.c)) }

func (id *cmID) ResolveAddr(dest netip.AddrPort, timeout time.Duration) error {
	address, err := sockaddrToC(dest)
	if err != nil {
		return err
	}
	return errnoOf(C.sw_cm_resolve_addr(id.c, address, C.int(timeout.Milliseconds())))
}

func (id *cmID) ResolveRoute(timeout time.Duration) error {
	return errnoOf(C.sw_cm_resolve_route(id.c, C.int(timeout.Milliseconds())))
}

func (id *cmID) QPAttributes(state qpstate.State) (qpstate.Attributes, error) {
	attr := C.struct_sw_ibv_qp_attr{qp_state: C.uint32_t(state)}
	err := errnoOf(C.sw_cm_qp_attr(id.c, &attr))
	return attributesFromC(&attr), err
}

func paramsToC(p driver.CMParams) C.struct_sw_rdma_conn_param {
	return C.struct_sw_rdma_conn_param{
		private_data_len:    C.uint8_t(len(p.PrivateData)),
		responder_resources: C.uint8_t(p.ResponderResources),
		initiator_depth:     C.uint8_t(p.InitiatorDepth),
		flow_control:        flag(p.FlowControl),
		retry_count:         C.uint8_t(p.RetryCount),
		rnr_retry_count:     C.uint8_t(p.RNRRetry),
		srq:                 flag(p.SRQ),
		qp_num:              C.uint32_t(p.QPNum),
	}
}

// privateData returns a typed pointer. Given an unsafe.Pointer, cgo would check the whole object
// that the data lies in for Go pointers.
func privateData(data []byte) *C.uint8_t { return (*C.uint8_t)(unsafe.SliceData(data)) }

func (id *cmID) Connect(p driver.CMParams) error {
	return errnoOf(C.sw_cm_connect(id.c, paramsToC(p), privateData(p.PrivateData)))
}

func (id *cmID) Establish() error { return errnoOf(C.sw_cm_establish(id.c)) }

func (id *cmID) Accept(p driver.CMParams) error {
	return errnoOf(C.sw_cm_accept(id.c, paramsToC(p), privateData(p.PrivateData)))
}

func (id *cmID) Reject(data []byte) error {
	return errnoOf(C.sw_cm_reject(id.c, privateData(data), C.uint8_t(len(data))))
}

func (id *cmID) Notify() error { return errnoOf(C.sw_cm_notify(id.c)) }

func (id *cmID) Disconnect() error { return errnoOf(C.sw_cm_disconnect(id.c)) }

func (id *cmID) Join(group netip.Addr, sendOnly bool) error {
	address, err := sockaddrToC(netip.AddrPortFrom(group, 0))
	if err != nil {
		return err
	}
	cmState.mu.Lock()
	cmState.lastToken++
	token := cmState.lastToken
	id.channel.groups[token] = group
	cmState.mu.Unlock()
	if id.groups == nil {
		id.groups = map[netip.Addr]C.uintptr_t{}
	}
	id.groups[group] = token
	err = errnoOf(C.sw_cm_join(id.c, address, C.int(flag(sendOnly)), token))
	if err != nil {
		id.unregisterGroup(group)
	}
	return err
}

func (id *cmID) Leave(group netip.Addr) error {
	defer id.unregisterGroup(group)
	address, err := sockaddrToC(netip.AddrPortFrom(group, 0))
	if err != nil {
		return err
	}
	return errnoOf(C.sw_cm_leave(id.c, address))
}

func (id *cmID) unregisterGroup(group netip.Addr) {
	cmState.mu.Lock()
	defer cmState.mu.Unlock()
	delete(id.channel.groups, id.groups[group])
	delete(id.groups, group)
}

// Close may wait in C for an event that the watcher is copying at this moment. On iWARP it also
// waits until a request that the id has sent is answered or times out.
func (id *cmID) Close() error {
	defer id.unregister()
	return errnoOf(C.sw_cm_destroy_id(id.c))
}

func routeFromC(route *C.struct_sw_cm_route) driver.CMRoute {
	return driver.CMRoute{
		Device: C.GoString(&route.name[0]),
		GUID:   uint64(route.guid),
		Port:   uint8(route.port),
		Local:  sockaddrFromC(&route.local),
		Remote: sockaddrFromC(&route.remote),
	}
}

// sockaddrToC fills in an IPv6 socket address for either family. An IPv4 one has its four bytes where
// that has its flow label.
func sockaddrToC(addr netip.AddrPort) (c C.sw_cm_address, err error) {
	raw := (*syscall.RawSockaddrInet6)(unsafe.Pointer(&c))
	ip := addr.Addr()
	raw.Port = bits.ReverseBytes16(addr.Port())
	if ip.Is4() {
		raw.Family = syscall.AF_INET
		raw.Flowinfo = binary.NativeEndian.Uint32(ip.AsSlice())
		return c, nil
	}
	raw.Family = syscall.AF_INET6
	raw.Addr = ip.As16()
	raw.Scope_id, err = zoneIndex(ip.Zone())
	return c, err
}

func zoneIndex(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	index, err := strconv.ParseUint(zone, 10, 32)
	if err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(zone)
	if errnoIn(err) != 0 { // a name that no interface has gives no errno
		return 0, err
	}
	if err != nil {
		return 0, &problem{"there is no interface " + strconv.Quote(zone) + ": see `ip link`", syscall.ENXIO}
	}
	return uint32(link.Index), nil
}

func sockaddrFromC(c *C.sw_cm_address) netip.AddrPort {
	raw := (*syscall.RawSockaddrInet6)(unsafe.Pointer(c))
	var ip netip.Addr
	switch raw.Family {
	case syscall.AF_INET:
		ip = netip.AddrFrom4([4]byte(binary.NativeEndian.AppendUint32(nil, raw.Flowinfo)))
	case syscall.AF_INET6:
		ip = netip.AddrFrom16(raw.Addr).Unmap()
		if raw.Scope_id != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(raw.Scope_id), 10))
		}
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, bits.ReverseBytes16(raw.Port))
}
