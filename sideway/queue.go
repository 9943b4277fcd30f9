package sideway

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
)

// workQueue is the gate in front of a send or receive queue. Its lock is the one guard
// that a batch takes: it keeps Close and RESET away, and makes posts take turns in Go
// rather than spin in the provider.
type workQueue struct {
	mu      fastsync.Mutex
	ready   bool   // open, and in a state that takes requests
	epoch   uint64 // the QP's life; batches of another are refused
	closed  error
	strands bool // see QP.wouldStrandPosts

	pd     *PD
	qp     *QP // nil for an SRQ
	depth  int
	maxSGE int
}

type sendQueue struct {
	workQueue
	sender     driver.Sender
	slots      *sendSlots // the same, if the queue's slots are counted
	cq         *CQ
	unsignaled int // requests posted since the last signaled one
	path       sendPath
	// lentToCQ says that the CQ's lock guards the queue, so that PostAndPoll needs only that one.
	// It changes under both locks.
	lentToCQ   bool
	reachedRTS bool // since the last RESET
	hasBound   bool // a window has been bound through it, so its receive CQ watches it
}

// lock takes the queue's lock, and with it the right to use the queue.
func (q *sendQueue) lock() {
	q.mu.Lock()
	if q.lentToCQ {
		q.reclaim()
	}
}

// lendToCQ makes the CQ's lock guard the queue, until somebody takes the queue's own.
func (q *sendQueue) lendToCQ() {
	q.mu.Lock()
	q.setLent(true)
	q.mu.Unlock()
}

// reclaim undoes lendToCQ. The caller holds the queue's lock.
func (q *sendQueue) reclaim() { q.setLent(false) }

func (q *sendQueue) setLent(lent bool) {
	q.cq.mu.Lock()
	q.lentToCQ = lent
	q.cq.mu.Unlock()
}

// sendPath is what the QP's transitions have fixed for its sends.
type sendPath struct {
	maxLen  int64
	port    uint8
	noReads bool
}

type recvQueue struct {
	workQueue
	receiver driver.Receiver
	slots    *recvSlots // the same, if the queue's slots are counted
	minLen   int
}

// queueSet holds the send queues of a PD's UD queue pairs. Their posts use address handles
// under no lock but their queue's, so closing a handle waits for each.
type queueSet struct {
	mu  sync.Mutex // taken after a queue's
	all map[*sendQueue]struct{}
}

func (s *queueSet) add(q *sendQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all == nil {
		s.all = map[*sendQueue]struct{}{}
	}
	s.all[q] = struct{}{}
}

func (s *queueSet) remove(q *sendQueue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.all, q)
}

// waitOut returns once the posts that are in progress on the queues have ended.
func (s *queueSet) waitOut() {
	s.mu.Lock()
	queues := slices.Collect(maps.Keys(s.all))
	s.mu.Unlock()
	for _, q := range queues {
		q.lock()
		q.mu.Unlock()
	}
}

func (q *workQueue) shut(k kind) { q.ready, q.closed = false, k.closed() }

// checkAlive refuses a batch whose queue is gone, has begun another life, or would never complete it.
func (q *workQueue) checkAlive(epoch uint64) error {
	switch {
	case q.closed != nil:
		return q.closed
	case q.epoch != epoch:
		return fmt.Errorf("the batch is %w: QP %d has been through RESET since, and may have another peer; make a new batch from a new handle", ErrStale, q.qp.num)
	case q.strands:
		return fmt.Errorf("%w: QP %d is in ERR, where %s might never complete a request; close it and build another", syscall.EINVAL, q.qp.num, q.pd.dev.Name())
	}
	return nil
}

// admit decides on a batch that the quick check has not passed.
func (q *sendQueue) admit(epoch uint64) error {
	if err := q.checkAlive(epoch); err != nil {
		return err
	}
	// The QP may have fallen to ERR, where a send is flushed like any other.
	state, err := q.qp.drv.QueryState()
	switch {
	case err != nil && !errors.Is(err, errors.ErrUnsupported):
		return err
	case err != nil:
		return fmt.Errorf("QP %d is not in RTS, which sends need; connect it first", q.qp.num)
	case !takesSends(state):
		return fmt.Errorf("QP %d is in %v, and sends need RTS; connect it first", q.qp.num, state)
	case q.neverTakesSends():
		return fmt.Errorf("QP %d is in %v and never reached RTS, so %s takes no send on it; move it to RESET and connect it",
			q.qp.num, state, q.pd.dev.Name())
	}
	return nil
}

// neverTakesSends reports whether the device refuses sends even in ERR, since the QP has not been in RTS.
func (q *sendQueue) neverTakesSends() bool {
	return !q.reachedRTS && q.pd.dev.quirks.RefusesSendsBeforeRTS
}

func (q *recvQueue) admit(epoch uint64) error {
	if err := q.checkAlive(epoch); err != nil {
		return err
	}
	if q.qp.srq != nil {
		return fmt.Errorf("QP %d takes its receives from an SRQ; post them there", q.qp.num)
	}
	return fmt.Errorf("QP %d is in %v; move it to INIT before posting receives", q.qp.num, qpstate.Reset)
}

// driverRefused explains a post that the driver stopped. Everything else that it might
// answer with ENOMEM has been checked before.
func (q *workQueue) driverRefused(op string, err error) error {
	if errors.Is(err, syscall.ENOMEM) {
		return fmt.Errorf("sideway: cannot %s: the %w at %d requests; poll completions first, or build it deeper", op, ErrQueueFull, q.depth)
	}
	return q.pd.dev.failed(op, err, "", nil)
}
