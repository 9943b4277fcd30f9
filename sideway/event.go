package sideway

import (
	"context"
	"fmt"
	"sync"
	"weak"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// EventType is a sort of asynchronous event, with its value in the verbs ABI.
type EventType uint32

// The asynchronous events.
const (
	EventCQError            = EventType(driver.EventCQError)            // the CQ overran; its waiters fail
	EventQPFatal            = EventType(driver.EventQPFatal)            // the QP has fallen to ERR
	EventQPRequestError     = EventType(driver.EventQPRequestError)     // the peer sent an invalid request
	EventQPAccessError      = EventType(driver.EventQPAccessError)      // the peer used a wrong key or range
	EventCommEstablished    = EventType(driver.EventCommEstablished)    // the first packet came in RTR
	EventSQDrained          = EventType(driver.EventSQDrained)          // a QP in SQD has finished its sends
	EventPathMigrated       = EventType(driver.EventPathMigrated)       // the QP now uses its alternate path
	EventPathMigrationError = EventType(driver.EventPathMigrationError) // or could not
	EventDeviceFatal        = EventType(driver.EventDeviceFatal)        // all waiters fail
	EventPortActive         = EventType(driver.EventPortActive)
	EventPortError          = EventType(driver.EventPortError) // the link went down
	EventLIDChange          = EventType(driver.EventLIDChange)
	EventPKeyChange         = EventType(driver.EventPKeyChange)
	EventSMChange           = EventType(driver.EventSMChange)
	EventSRQError           = EventType(driver.EventSRQError)
	EventSRQLimitReached    = EventType(driver.EventSRQLimitReached)  // see SRQ.SetLimit
	EventQPLastWQEReached   = EventType(driver.EventQPLastWQEReached) // a QP in ERR takes no more from its SRQ
	EventClientReregister   = EventType(driver.EventClientReregister)
	EventGIDChange          = EventType(driver.EventGIDChange)
)

var eventNames = map[EventType]string{
	EventCQError:            "CQ error",
	EventQPFatal:            "QP fatal error",
	EventQPRequestError:     "invalid request from the peer",
	EventQPAccessError:      "access violation by the peer",
	EventCommEstablished:    "communication established",
	EventSQDrained:          "send queue drained",
	EventPathMigrated:       "path migrated",
	EventPathMigrationError: "path migration failed",
	EventDeviceFatal:        "device fatal error",
	EventPortActive:         "port active",
	EventPortError:          "port down",
	EventLIDChange:          "LID changed",
	EventPKeyChange:         "P_Key table changed",
	EventSMChange:           "subnet manager changed",
	EventSRQError:           "SRQ error",
	EventSRQLimitReached:    "SRQ limit reached",
	EventQPLastWQEReached:   "last request reached",
	EventClientReregister:   "subnet manager asks to register again",
	EventGIDChange:          "GID table changed",
}

func (t EventType) String() string { return nameOf(t, eventNames) }

// Event is something that happened to a device or one of its objects. At most one of
// Port, QP, CQ and SRQ is set; the object may have been closed since. Events need no
// acknowledgement.
type Event struct {
	Type EventType
	Port uint8
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
}

func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%v on QP %d", e.Type, e.QP.Num())
	case e.Port != 0:
		return fmt.Sprintf("%v on port %d", e.Type, e.Port)
	}
	return e.Type.String()
}

// maxEvents bounds the memory of a program that reads no events.
const maxEvents = 4096

// NextEvent waits for the device's next asynchronous event. Each event goes to one
// caller. Reading them is optional: the latest 4,096 are kept. An event is dropped once its
// object has been closed and the program no longer refers to it.
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	if d == nil || d.drv == nil {
		return Event{}, refuse("wait for event", errUnmade)
	}
	d.events.waiters.join()
	defer d.events.waiters.leave()
	for {
		event, ok, err := d.events.pop()
		if ok || err != nil {
			return event, err
		}
		if err := d.events.waiters.sleep(ctx); err != nil {
			return Event{}, err
		}
	}
}

// onEvent is called by the driver for each event of the device or one of its ports.
func (d *Device) onEvent(event driver.EventType, port uint8) {
	d.ports.invalidate()
	if event == driver.EventDeviceFatal {
		d.fatal.Store(true)
		d.cqs.Range(func(cq, _ any) bool {
			cq.(*CQ).fail(fmt.Errorf("sideway: %w: close it and open it again", ErrDeviceFailed))
			return true
		})
	}
	d.events.push(Event{Type: EventType(event), Port: port})
	watcher := d.watcher.Load()
	if watcher != nil {
		(*watcher)(event, port)
	}
}

// eventQueue holds the events that NextEvent has not returned yet.
type eventQueue struct {
	waiters waitQueue
	mu      sync.Mutex
	events  []queuedEvent
	closed  bool
}

// queuedEvent is an Event that does not keep its object in memory. A closed QP leads to all the buffers
// of its connection, and most programs never read their events. An open object is kept by its device.
type queuedEvent struct {
	eventType EventType
	port      uint8
	hasObject bool
	qp        weak.Pointer[QP]
	cq        weak.Pointer[CQ]
	srq       weak.Pointer[SRQ]
}

func (e Event) hasObject() bool { return e.QP != nil || e.CQ != nil || e.SRQ != nil }

func (e Event) queued() queuedEvent {
	return queuedEvent{e.Type, e.Port, e.hasObject(), weak.Make(e.QP), weak.Make(e.CQ), weak.Make(e.SRQ)}
}

// event reports false if the event's object is gone.
func (q queuedEvent) event() (Event, bool) {
	e := Event{Type: q.eventType, Port: q.port, QP: q.qp.Value(), CQ: q.cq.Value(), SRQ: q.srq.Value()}
	return e, e.hasObject() == q.hasObject
}

func (q *eventQueue) push(event Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.events) == maxEvents {
		q.events = q.events[1:]
	}
	q.events = append(q.events, event.queued())
	q.waiters.wake()
}

func (q *eventQueue) pop() (event Event, ok bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return Event{}, false, refuse("wait for an event", kindDevice.closed())
	}
	for !ok && len(q.events) > 0 {
		event, ok = q.events[0].event()
		q.events = q.events[1:]
	}
	return event, ok, nil
}

func (q *eventQueue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	q.events = nil
	q.waiters.wake()
}
