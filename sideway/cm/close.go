package cm

// An id ends in three stages:
//
//  1. setErr records the cause. From then on its methods fail with that.
//  2. tearDown moves the QP to ERR, tells the peer, and closes Done. It runs at once if a call ended
//     the id (abort), and in the background if an event did (endWithEvent).
//  3. Close frees the QP and what else the id made. Only the program calls it.
//
// Close on an id that is still alive does all three.

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// lateAnswerLimit is how long after the peer's disconnect a device with the quirk AnswersLate may
// take to complete the sends that the peer has answered. One that has no answer uses all of it.
var lateAnswerLimit = 250 * time.Millisecond

// Disconnect ends the connection: the id's QP goes to ERR, which flushes what is posted, and the peer
// is told. It does not wait for the peer, and is no error on an id that has ended. Wait for the
// completions of sends first, or they may be lost. An Accept that waits fails with ErrDisconnected.
func (id *ID) Disconnect() error {
	err := id.do("disconnect from", func() error {
		if id.isDatagram() {
			return errors.New("an id in the UDP port space has no connection; close it")
		}
		why := id.abort(opConnection, ErrDisconnected) // which is no failure of this call
		if id.blocking && id.currentState() == stateAccepting {
			// Wake the Accept that waits. The driver has no event until the peer is ready, which it may never be.
			id.channel.push(Event{Type: Disconnected, ID: id, Err: why})
		}
		return nil
	}, stateEstablished, stateAccepting)
	if id.Err() == nil {
		return err
	}
	// If an event has ended the id, its QP may not be in ERR yet.
	id.callMu.Lock()
	defer id.callMu.Unlock()
	id.tearDown()
	return nil
}

// setErr records why the id ends, unless it has ended already, and returns the first such error.
// The caller holds id.mu.
func (id *ID) setErr(op string, why error) error {
	id.stopAnswerTimer()
	if id.err == nil {
		id.err = newError(op, id.errorAddr(), why)
	}
	return id.err
}

// abort ends the id from within a call, and returns its error. The caller holds id.callMu.
func (id *ID) abort(op string, why error) error {
	id.mu.Lock()
	err := id.setErr(op, why)
	id.lastFailure = why
	id.mu.Unlock()
	id.tearDown()
	return err
}

// endWithEvent ends the id from a callback or a timer, and queues an event of that type.
// The caller holds id.mu.
func (id *ID) endWithEvent(eventType EventType, op string, why error) {
	id.channel.push(Event{Type: eventType, ID: id, Err: id.setErr(op, why)})
	background.add(id, id.tearDown)
}

// endAfterLateAnswers is endWithEvent for a disconnect, on a device with the quirk AnswersLate. It
// first gives the device time to complete the sends that the peer has answered. The caller holds id.mu.
func (id *ID) endAfterLateAnswers(qp *sideway.QP) {
	_ = id.setErr(opConnection, ErrDisconnected)
	wait, cancel := context.WithTimeout(id.ctx, lateAnswerLimit) // Disconnect and Close end it too
	go func() {
		defer cancel()
		bridge.AwaitSends(wait, qp)
		id.mu.Lock()
		defer id.mu.Unlock()
		if !id.closed {
			id.endWithEvent(Disconnected, opConnection, ErrDisconnected)
		}
	}()
}

// tearDown stops the QP of an id that has ended, and tells the peer. It does that once. Nobody
// could act on a failure here: the device is gone, or the caller has closed the QP.
// The caller holds id.callMu.
func (id *ID) tearDown() {
	if id.tornDown {
		return
	}
	id.tornDown = true
	why := id.Err()
	q := id.qp.Load()
	switch {
	case !errors.Is(why, ErrDisconnected):
		q.moveToErr()
		_ = id.closeDriverID()
	case id.onIWARP():
		id.sendDisconnect() // first, since the move to ERR may reset the TCP connection
		q.moveToErr()
	default:
		q.moveToErr()
		id.sendDisconnect()
	}
	if errors.Is(why, sideway.ErrDeviceFailed) {
		for _, ref := range id.deviceRefs {
			ref.stopSharing()
		}
	}
	id.cancel(why)
}

// sendDisconnect sends a disconnect request, or answers the peer's.
func (id *ID) sendDisconnect() {
	if id.drv != nil {
		_ = id.drv.Disconnect() // it fails only if the peer or the device is gone
	}
}

// closeDriverID closes the driver's id, which rejects or disconnects the peer and frees the port.
func (id *ID) closeDriverID() error {
	if id.drv == nil {
		return nil
	}
	for group := range id.groups {
		_ = id.leave(group) // closing the id leaves them in any case
	}
	id.sendRefusal()
	err := id.freeWhenAnswered(id.drv.Close)
	id.drv = nil
	if id.ipv4Listener != nil {
		err = errors.Join(err, id.ipv4Listener.Close())
		id.ipv4Listener = nil
	}
	id.rejectPending()
	return err
}

// Close ends the id, and closes the QP, CQs and PD that it made, with all that was made on
// that PD. It rejects or disconnects the peer, but does not wait for it; sends that have not
// completed may be lost. Calls that wait on the id return.
//
// iWARP cannot take a request back. If one is still unanswered there, the objects are closed in the
// background, once the peer answers or the device gives up.
func (id *ID) Close() error {
	if id == nil || id.channel == nil {
		return nil
	}
	id.mu.Lock()
	id.closed = true
	why := id.setErr(id.idleOp(), errClosed)
	id.mu.Unlock()
	id.channel.remove(id)

	id.callMu.Lock()
	defer id.callMu.Unlock()
	q := id.qp.Load()
	if !id.tornDown && q != nil && !q.owned { // a QP that is about to be destroyed needs no move
		q.moveToErr()
	}
	id.tornDown = true
	driverErr := id.closeDriverID()

	control := id.currentGreeting().control
	pd := id.ownPD
	refs := id.deviceRefs
	id.deviceRefs = nil
	objectsErr := id.freeWhenAnswered(func() error {
		errs := []error{q.close(), control.Close()}
		if pd != nil {
			errs = append(errs, pd.Close())
		}
		for _, ref := range refs {
			errs = append(errs, ref.release())
		}
		return errors.Join(errs...)
	})
	id.cancel(why)
	return id.wrapError("close", errors.Join(driverErr, objectsErr))
}

// background makes the driver calls that events require, since no caller may be there to make them.
var background workQueue

// workQueue runs jobs one after another, on a goroutine that lives only while there are some.
// A thousand peers that leave at once thus cost one thread.
type workQueue struct {
	mu      sync.Mutex
	jobs    []job
	running bool
}

// job is a function to run under its id's callMu.
type job struct {
	id  *ID
	run func()
}

func (w *workQueue) add(id *ID, run func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.jobs = append(w.jobs, job{id, run})
	if !w.running {
		w.running = true
		go w.work()
	}
}

func (w *workQueue) work() {
	for {
		w.mu.Lock()
		jobs := w.jobs
		w.jobs = nil
		w.running = len(jobs) > 0
		w.mu.Unlock()
		if len(jobs) == 0 {
			return
		}
		for _, j := range jobs {
			if j.id.callMu.TryLock() {
				j.runAndUnlock()
				continue
			}
			// The call that has the lock may wait a second for ARP, which must not hold up the other jobs.
			go func() {
				j.id.callMu.Lock()
				j.runAndUnlock()
			}()
		}
	}
}

func (j job) runAndUnlock() {
	defer j.id.callMu.Unlock()
	j.run()
}
