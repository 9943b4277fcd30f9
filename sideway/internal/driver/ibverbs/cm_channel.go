//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// All the ids of a process share one event channel of librdmacm. One goroutine, the watcher, waits
// for its descriptor in Go's poller, copies and acknowledges each event, and calls the callback of
// the event's id. The channel is opened with the first id, and closed with the last.
//
// An event names its id by a token, a number that is never used twice. A pointer would not do:
// by the time that Go looks it up, the id may be closed, and a new one may have its address.

// #include "cm.h"
import "C"

import (
	"cmp"
	"errors"
	"net/netip"
	"sync"
	"syscall"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// CM is the kernel's connection manager, which serves every real device.
type CM struct{}

// CM returns the kernel's connection manager.
func (*device) CM() driver.CM { return CM{} }

var loadCM = untilLoaded(func() error {
	if err := loadVerbs(); err != nil {
		return err
	}
	// librdmacm lists the devices too, and could not make up for a provider that failed to load.
	if _, err := List(); Exhausted(err) {
		return err
	}
	lib, err := openLibrary("librdmacm.so.1")
	if err != nil {
		return err
	}
	const v1 = "RDMACM_1.0"
	t := &C.sw_cm
	err = lib.resolve([]symbol{
		{&t.rdma_create_event_channel, "rdma_create_event_channel", v1, false},
		{&t.rdma_destroy_event_channel, "rdma_destroy_event_channel", v1, false},
		{&t.rdma_get_cm_event, "rdma_get_cm_event", v1, false},
		{&t.rdma_ack_cm_event, "rdma_ack_cm_event", v1, false},
		{&t.rdma_create_id, "rdma_create_id", v1, false},
		{&t.rdma_destroy_id, "rdma_destroy_id", v1, false},
		{&t.rdma_set_option, "rdma_set_option", v1, false},
		{&t.rdma_bind_addr, "rdma_bind_addr", v1, false},
		{&t.rdma_listen, "rdma_listen", v1, false},
		{&t.rdma_resolve_addr, "rdma_resolve_addr", v1, false},
		{&t.rdma_resolve_route, "rdma_resolve_route", v1, false},
		{&t.rdma_connect, "rdma_connect", v1, false},
		{&t.rdma_accept, "rdma_accept", v1, false},
		{&t.rdma_reject, "rdma_reject", v1, false},
		{&t.rdma_notify, "rdma_notify", v1, false},
		{&t.rdma_disconnect, "rdma_disconnect", v1, false},
		{&t.rdma_leave_multicast, "rdma_leave_multicast", v1, false},
		{&t.rdma_join_multicast_ex, "rdma_join_multicast_ex", "RDMACM_1.1", false},
		{&t.rdma_establish, "rdma_establish", "RDMACM_1.2", false},
		{&t.rdma_init_qp_attr, "rdma_init_qp_attr", "RDMACM_1.2", false},

		{&t.rdma_set_local_ece, "rdma_set_local_ece", "RDMACM_1.3", true},
		{&t.rdma_get_remote_ece, "rdma_get_remote_ece", "RDMACM_1.3", true},
		// A library's handle also finds the symbols of those that it needs.
		{&t.ibv_query_ece, "ibv_query_ece", "IBVERBS_1.10", true},
		{&t.ibv_set_ece, "ibv_set_ece", "IBVERBS_1.10", true},
	})
	if err != nil {
		return err
	}
	C.sw_cm_correct_sort(lib.handle)
	return nil
})

// cmChannel is the one event channel of all the process's ids, open while there are any.
type cmChannel struct {
	c       *C.struct_sw_rdma_event_channel
	watcher *watcher

	// Only the watcher uses these.
	event   C.struct_sw_cm_event
	failure syscall.Errno // why it could not read an event

	// reading keeps new ids away while librdmacm reads an event. It asks the kernel about the
	// event's id by number. If that id is being destroyed and a new one has got its number,
	// librdmacm takes the new one's answer, which names no device, and crashes.
	reading sync.RWMutex

	// These are by token, and guarded by cmState.mu.
	ids    map[C.uintptr_t]*cmID
	groups map[C.uintptr_t]netip.Addr
}

// cmState has the channel that new ids join, which is nil while there are no ids.
var cmState struct {
	mu        sync.Mutex
	channel   *cmChannel
	lastToken C.uintptr_t
}

// NewID makes an id on the shared event channel.
func (CM) NewID(space driver.PortSpace, onEvent func(driver.CMEvent)) (driver.CMID, error) {
	id, err := reserveID(onEvent)
	if err != nil {
		return nil, err
	}
	id.channel.reading.RLock()
	id.c, err = C.sw_cm_create_id(id.channel.c, id.token, C.uint(space))
	id.channel.reading.RUnlock()
	if id.c == nil {
		id.unregister()
		return nil, refusal(err)
	}
	return id, nil
}

// reserveID registers an id that librdmacm does not know yet, which keeps the channel open for it.
func reserveID(onEvent func(driver.CMEvent)) (*cmID, error) {
	if err := loadCM(); err != nil {
		return nil, err
	}
	cmState.mu.Lock()
	defer cmState.mu.Unlock()
	if cmState.channel == nil {
		ch, err := openCMChannel()
		if err != nil {
			return nil, err
		}
		cmState.channel = ch
	}
	id := cmState.channel.register()
	id.onEvent = onEvent
	return id, nil
}

func openCMChannel() (*cmChannel, error) {
	c, err := C.sw_cm_create_channel()
	if c == nil {
		return nil, diagnoseCM(refusal(err))
	}
	ch := &cmChannel{c: c, ids: map[C.uintptr_t]*cmID{}, groups: map[C.uintptr_t]netip.Addr{}}
	ch.watcher, err = watch(&c.fd, ch.readEvents, ch.failAll)
	if err != nil {
		C.sw_cm_destroy_channel(c)
		return nil, err
	}
	return ch, nil
}

func diagnoseCM(err error) error {
	const node = "/dev/infiniband/rdma_cm"
	// librdmacm may report a shortage as any of these errnos but EACCES.
	shortage := checkSpareDescriptors(listingDescriptors)
	switch {
	case shortage != nil && !errors.Is(err, syscall.EACCES):
		return shortage
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ENODEV):
		return missing("%s is missing: run `modprobe rdma_ucm`, or pass it to the container", node)
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM):
		return &problem{"this user may not open " + node + ": give it mode 0666, or allow it in the container", syscall.EACCES}
	}
	return err
}

// whyCMCannotOpen explains librdmacm's ENODEV for a device that the kernel has tied an id to.
// librdmacm opens each device for itself, and does not say why that failed.
func whyCMCannotOpen() error {
	return cmp.Or(checkSpareDescriptors(listingDescriptors), driver.ErrCMCannotOpen)
}

// register gives a new id its token. The caller holds cmState.mu.
func (ch *cmChannel) register() *cmID {
	cmState.lastToken++
	id := &cmID{channel: ch, token: cmState.lastToken}
	ch.ids[id.token] = id
	return id
}

// unregister drops the id from its channel, and closes the channel if it was the last.
func (id *cmID) unregister() {
	ch := id.channel
	cmState.mu.Lock()
	delete(ch.ids, id.token)
	last := len(ch.ids) == 0
	if last {
		ch.stopSharing()
	}
	cmState.mu.Unlock()
	if last {
		ch.watcher.stop()
		C.sw_cm_destroy_channel(ch.c)
	}
}

// stopSharing makes later ids open a new channel. The caller holds cmState.mu.
func (ch *cmChannel) stopSharing() {
	if cmState.channel == ch {
		cmState.channel = nil
	}
}

// readEvents dispatches events until there are no more.
func (ch *cmChannel) readEvents() error {
	for {
		ch.reading.Lock()
		err := errnoOf(C.sw_cm_next_event(ch.c, &ch.event))
		ch.reading.Unlock()
		switch {
		case err == nil:
			ch.dispatch(&ch.event)
		case errors.Is(err, syscall.EAGAIN):
			return nil
		case !errors.Is(err, syscall.EINTR):
			ch.failure, _ = errors.AsType[syscall.Errno](err)
			return err
		}
	}
}

// failAll ends every id of a channel that can no longer be read.
func (ch *cmChannel) failAll() {
	cmState.mu.Lock()
	defer cmState.mu.Unlock()
	ch.stopSharing()
	for _, id := range ch.ids {
		id.onEvent(driver.CMEvent{Type: driver.CMDeviceRemoval, Errno: cmp.Or(ch.failure, syscall.EIO)})
	}
}

// dispatch passes an event to its id, and registers the new id of a request.
func (ch *cmChannel) dispatch(e *C.struct_sw_cm_event) {
	event := eventFromC(e)
	cmState.mu.Lock()
	id := ch.ids[e.token]
	event.Group = ch.groups[e.group]
	if id != nil && e.request != nil {
		request := ch.register()
		request.c = e.request
		request.c.context = request.token // it had its listener's
		event.Request = request
	}
	cmState.mu.Unlock()
	switch {
	case id != nil:
		id.onEvent(event)
	case e.request != nil: // its listener was closed just now
		C.sw_cm_destroy_id(e.request)
	}
}

func eventFromC(e *C.struct_sw_cm_event) driver.CMEvent {
	event := driver.CMEvent{
		Type:  driver.CMEventType(e._type),
		Route: routeFromC(&e.route),
		Params: driver.CMParams{
			ResponderResources: uint8(e.conn.responder_resources),
			InitiatorDepth:     uint8(e.conn.initiator_depth),
			FlowControl:        e.conn.flow_control != 0,
			RetryCount:         uint8(e.conn.retry_count),
			RNRRetry:           uint8(e.conn.rnr_retry_count),
			SRQ:                e.conn.srq != 0,
			QPNum:              qpstate.QPNum(e.conn.qp_num),
		},
		ECE:     eceFromC(e.ece),
		Address: addressFromC(&e.address),
		QKey:    uint32(e.qkey),
	}
	n := e.conn.private_data_len
	if n > 0 {
		event.Params.PrivateData = C.GoBytes(unsafe.Pointer(&e.data), C.int(n))
	}
	switch {
	case e.cannot_open != 0:
		event.Cause = whyCMCannotOpen()
	case e.status < 0:
		event.Errno = syscall.Errno(-e.status)
	default:
		event.Reason = int(e.status)
	}
	return event
}
