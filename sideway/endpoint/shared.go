package endpoint

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
)

// SharedReceiver is one queue of receives for the messages of many endpoints, which take turns.
// Each keeps its own credits and its own PD, so one peer can neither starve nor reach the others.
// One that stops in the middle of a large message loses its connection after Config.CancelTimeout.
// A Buffer that is not of its message's PD is treated like a []byte.
//
// An endpoint's end concerns only a receive that its message had begun to fill; an EventQueue
// tells of the others. All methods may be called concurrently.
type SharedReceiver struct {
	completions *CompletionQueue

	mu        sync.Mutex // taken after an endpoint's lock
	recvs     taskList
	byID      cancelIndex
	pool      taskPool
	endpoints map[*Endpoint]bool // all that are bound to it; true for those that are in waiting
	waiting   fifo[*Endpoint]    // those that have a message, and found no receive
	closed    bool
}

// NewSharedReceiver makes a SharedReceiver whose posted receives complete on the given queue.
// That may be nil for one that only blocks.
func NewSharedReceiver(completions *CompletionQueue) *SharedReceiver {
	return &SharedReceiver{completions: completions}
}

// Recv is Endpoint.Recv for the next message of any endpoint, which it returns too.
func (s *SharedReceiver) Recv(ctx context.Context, p []byte) (int, *Endpoint, error) {
	return s.Do(ctx, Recv(p))
}

// Do is Recv for a receive into any Memory.
func (s *SharedReceiver) Do(ctx context.Context, recv Op) (int, *Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return 0, nil, err
	}
	t, err := s.begin(0, &recv, callerWaits)
	if err != nil {
		return 0, nil, err
	}
	select {
	case <-t.wake:
	case <-ctx.Done():
		s.cancel(t, ctx.Err())
		<-t.wake
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.pool.put(t)
	return t.moved(), t.taker, t.err
}

// Post starts a receive, on the terms of Endpoint.Post.
func (s *SharedReceiver) Post(id uint64, recv Op) error {
	if s.completions == nil {
		return errors.New("the SharedReceiver has no completion queue; give NewSharedReceiver one, or use Recv")
	}
	_, err := s.begin(id, &recv, callerPosted)
	return err
}

func (s *SharedReceiver) begin(id uint64, op *Op, by caller) (*task, error) {
	if op.kind != KindRecv {
		return nil, errors.New("a SharedReceiver takes only an Op from Recv")
	}
	size, err := op.check(nil)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, sideway.ErrClosed
	}
	t := s.pool.get(op, nil, size)
	t.id = id
	t.caller = by
	t.shared = s
	if t.wake == nil {
		t.wake = make(chan struct{}, 1)
	}
	s.recvs.push(t)
	// An endpoint that has a message waiting takes the receive when it makes progress.
	for s.recvs.head != nil && s.waiting.count > 0 {
		e := s.waiting.pop()
		s.endpoints[e] = false
		s.mu.Unlock()
		e.conn.Lock()
		e.progress()
		e.conn.Unlock()
		s.mu.Lock()
	}
	return t, nil
}

// Cancel cancels a posted receive, on the terms of Endpoint.Cancel.
func (s *SharedReceiver) Cancel(id uint64) bool {
	s.mu.Lock()
	t := s.byID.take(&s.recvs, cancelKey{id, true})
	if t != nil {
		defer s.mu.Unlock()
		s.fail(t, context.Canceled)
		return true
	}
	endpoints := slices.Collect(maps.Keys(s.endpoints))
	s.mu.Unlock()
	return slices.ContainsFunc(endpoints, func(e *Endpoint) bool { return e.cancelPosted(s, id) })
}

// cancel cancels the receive of a caller that is blocked in Do.
func (s *SharedReceiver) cancel(t *task, cause error) {
	s.mu.Lock()
	e := t.taker
	if e == nil && t.state != taskReported {
		s.fail(t, cause)
	}
	s.mu.Unlock()
	if e != nil {
		e.conn.Lock()
		defer e.conn.Unlock()
		e.cancel(t, cause)
	}
}

// Close ends the receives that have no message yet, with net.ErrClosed, and refuses further ones.
// It leaves the endpoints open.
func (s *SharedReceiver) Close() error {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for s.recvs.head != nil {
		s.fail(s.recvs.head, sideway.ErrClosed)
	}
	return nil
}

// fail ends a receive that no endpoint has taken.
func (s *SharedReceiver) fail(t *task, err error) {
	s.recvs.remove(t)
	s.byID.remove(t)
	t.state = taskReported
	t.err = err
	s.finish(t)
}

func (s *SharedReceiver) report(t *task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finish(t)
}

func (s *SharedReceiver) finish(t *task) {
	if t.caller == callerWaits {
		t.wake <- struct{}{}
		return
	}
	s.completions.put(t.completion(t.taker))
	s.pool.put(t)
}

// take gives an endpoint the oldest receive, or else notes that it wants the next.
func (s *SharedReceiver) take(e *Endpoint) *task {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.recvs.pop()
	if t != nil {
		s.byID.remove(t)
		t.taker = e
		t.index = indexUnseen // it now belongs in the endpoint's index
	} else if !s.endpoints[e] {
		s.endpoints[e] = true
		s.waiting.push(e)
	}
	return t
}

func (s *SharedReceiver) add(e *Endpoint) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.endpoints == nil {
		s.endpoints = map[*Endpoint]bool{}
	}
	s.endpoints[e] = false
}

func (s *SharedReceiver) remove(e *Endpoint) {
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.endpoints[e] {
		s.waiting.drop(func(other *Endpoint) bool { return other == e })
	}
	delete(s.endpoints, e)
}

// senderWatch breaks the connection of a peer that stops in the middle of a large message while it holds a
// receive of a SharedReceiver, which other endpoints need. The keepalive cannot notice that: the data records
// come from the peer's program, while its device alone answers the probes. The watch checks once in each
// CancelTimeout, for as long as a shared receive has a large message.
type senderWatch struct {
	timer   *time.Timer // nil while no shared receive has a large message
	waited  bool        // the oldest receive waited for data records at the last check
	fetched uint64      // inbox.fetched at the last check
}

func (e *Endpoint) watchSender() {
	if e.in.watch.timer == nil {
		e.in.watch = senderWatch{timer: time.AfterFunc(e.cfg.CancelTimeout, e.checkSender)}
	}
}

func (e *Endpoint) checkSender() {
	e.conn.Lock()
	defer e.conn.Unlock()
	e.conn.Poll()
	w := &e.in.watch
	oldest := e.in.matched.head
	switch {
	case oldest == nil || !e.canPost():
		w.timer = nil
	case w.waited && w.fetched == e.in.fetched:
		e.conn.Fail(fmt.Errorf("%w: the connection was broken, for the peer has held a shared receive for %v and sent no more of its message",
			syscall.ECONNABORTED, e.cfg.CancelTimeout))
	default:
		w.waited = oldest.state == taskArriving
		w.fetched = e.in.fetched
		w.timer.Reset(e.cfg.CancelTimeout)
	}
}
