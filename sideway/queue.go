package sideway

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/fastsync"
	"github.com/rdma/rdma/sideway/internal/driver/iwarp"
)

// This file has the state that a post reads, and the locks that keep it valid meanwhile.
//
// A control call keeps its objects open by entering them (object.go). That would cost a post too
// much, so each kind of object that a post uses is protected in a cheaper way:
//
//   - A QP or SRQ: Close and RESET take the queue's lock.
//   - An AH: Close marks it, and then waits for the posts of every UD queue of its PD (queueSet).
//   - An MR or MW that the provider reads during the post, for a bind or inline data: a guard.
//   - Any other MR: nothing. Post refuses one that is closed, and if Close comes later, the device
//     fails the request for its key.
//
// Locks are taken in this order: QP.mu or SRQ.depthMu, the send queue's, the receive queue's,
// CQ.mu or MW.control, PD.windowsMu.

// workQueue is the state that send and receive queues have in common. Its lock also makes
// concurrent posts take turns in Go, where they would otherwise spin in the provider.
type workQueue struct {
	mu           fastsync.Mutex
	ready        bool   // the queue is open, and its QP is in a state that takes requests
	epoch        uint64 // how many RESETs the QP has been through; a batch from before the last one is refused
	closed       error  // set by Close
	neverFlushes bool   // see QP.neverFlushesIn

	pd     *PD
	qp     *QP // nil for an SRQ
	depth  int
	maxSGE int
}

func (q *workQueue) markClosed(k kind) {
	q.ready = false
	q.closed = k.closed()
}

// checkAlive refuses a batch if the queue is closed, has been reset since the batch was made, or
// would never complete its requests.
func (q *workQueue) checkAlive(epoch uint64) error {
	switch {
	case q.closed != nil:
		return q.closed
	case q.epoch != epoch:
		return fmt.Errorf("the batch is %w: QP %d has been through RESET since, and may have another peer; make a new batch from a new handle", ErrStale, q.qp.num)
	case q.neverFlushes:
		return fmt.Errorf("%w: QP %d is in ERR, where %s might never complete a request; close it and build another", syscall.EINVAL, q.qp.num, q.pd.dev.Name())
	}
	return nil
}

// postError explains an error from the driver's post. ENOMEM can only mean a full queue, since
// every other cause of it has been checked before.
func (q *workQueue) postError(op string, err error) error {
	if errors.Is(err, syscall.ENOMEM) {
		return fmt.Errorf("sideway: cannot %s: the %w at %d requests; poll completions first, or build it deeper", op, ErrQueueFull, q.depth)
	}
	if errors.As(err, new(iwarp.Refusal)) {
		return refuse(op, err)
	}
	return q.pd.dev.failed(op, err, "", nil)
}

// sendQueue is the send queue of a QP.
type sendQueue struct {
	workQueue
	sender      driver.Sender
	slots       *sendSlots // if the queue's slots are counted, this is the sender
	cq          *CQ
	unsignaled  int // the number of requests posted since the last signaled one
	signalEvery int // at least one in this many requests must be signaled: the depth, or 1 with the quirk NoUnsignaled
	limits      sendLimits

	// usesCQLock says that the CQ's lock protects the queue for now, so that PostAndPoll needs only
	// that one. Whoever takes the queue's own lock clears it first. It changes under both locks.
	usesCQLock     bool
	reachedRTS     bool // the QP has been in RTS since its last RESET
	hasBoundWindow bool // a window has been bound through the QP, so its receive CQ watches it
}

// sendLimits are the limits that a QP's transitions have set for its sends.
type sendLimits struct {
	maxLen  int64 // the port's largest message, or its MTU on UD
	port    uint8 // an AH must be for this port
	noReads bool  // MaxReadAtomic is 0
}

// lock locks the queue against every other user, PostAndPoll included. Unlock q.mu afterwards.
func (q *sendQueue) lock() {
	q.mu.Lock()
	if q.usesCQLock {
		q.setUsesCQLock(false)
	}
}

// setUsesCQLock waits for any PostAndPoll in progress, and sets usesCQLock. The caller holds q.mu.
func (q *sendQueue) setUsesCQLock(on bool) {
	q.cq.mu.Lock()
	q.usesCQLock = on
	q.cq.mu.Unlock()
}

// checkState decides on a batch for a queue that is not ready, or is in another epoch.
func (q *sendQueue) checkState(epoch uint64) error {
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
	case q.refusesSendsInErr():
		return fmt.Errorf("QP %d is in %v and never reached RTS, so %s takes no send on it; move it to RESET and connect it",
			q.qp.num, state, q.pd.dev.Name())
	}
	return nil
}

// refusesSendsInErr reports whether the device refuses sends even in ERR, since the QP has not been in RTS.
func (q *sendQueue) refusesSendsInErr() bool {
	return !q.reachedRTS && q.pd.dev.quirks.RefusesSendsBeforeRTS
}

// recvQueue is the receive queue of a QP, or an SRQ.
type recvQueue struct {
	workQueue
	receiver driver.Receiver
	slots    *recvSlots // if the queue's slots are counted, this is the receiver
	minLen   int        // the least length of a receive: on UD, that of the header
}

// whyNotReady returns the error for a batch whose queue is not ready, or is in another epoch.
func (q *recvQueue) whyNotReady(epoch uint64) error {
	if err := q.checkAlive(epoch); err != nil {
		return err
	}
	if q.qp.srq != nil {
		return fmt.Errorf("QP %d takes its receives from an SRQ; post them there", q.qp.num)
	}
	return fmt.Errorf("QP %d is in %v; move it to INIT before posting receives", q.qp.num, qpstate.Reset)
}

// queueSet holds the send queues of a PD's UD queue pairs. A post uses an AH under no lock but its
// queue's, so closing an AH waits for the posts of each of these queues.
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

// waitForPosts returns once the posts that are in progress on the queues have ended.
func (s *queueSet) waitForPosts() {
	s.mu.Lock()
	queues := slices.Collect(maps.Keys(s.all))
	s.mu.Unlock()
	for _, q := range queues {
		q.lock()
		q.mu.Unlock()
	}
}

// guard counts the posts during which the provider reads an MW or MR, so that Close can wait for them.
type guard struct {
	kind  kind
	state atomic.Int64 // the number of posts in progress, plus guardClosed once it is closed
}

const guardClosed = -1 << 62

func (g *guard) isClosed() bool { return g.state.Load() < 0 }

// acquire counts a post in, and reports false if the guard is closed.
func (g *guard) acquire() bool {
	if g.state.Add(1) < 0 {
		g.release()
		return false
	}
	return true
}

func (g *guard) release() { g.state.Add(-1) }

// close refuses new posts, waits for those in progress, and calls destroy. If that fails, it reopens
// the guard. Posts are short, so it waits by yielding.
func (g *guard) close(destroy func() error) error {
	g.state.Add(guardClosed)
	for g.state.Load() != guardClosed {
		runtime.Gosched()
	}
	err := destroy()
	if err != nil {
		g.reopen()
	}
	return err
}

// reopen undoes close.
func (g *guard) reopen() { g.state.Add(-guardClosed) }
