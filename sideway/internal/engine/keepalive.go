package engine

// After Idle with no completion, the keepalive posts a probe: an empty write, which the peer's
// device acknowledges whatever its program is doing. The device repeats it by itself. If Count
// intervals then pass with no completion, the peer is dead.
//
// A request that is in flight already may be slow for good reasons: loss, or a peer that has no
// receive posted. Only the device can tell that from a dead peer, and it fails the request after
// eight ACK timeouts without progress. So the keepalive leaves that case to the device, unless
// it has the quirk RetriesForever; there it counts the intervals in which no sign of life came.
//
// On iWARP a write completes with no word from the peer, so the probe is an empty read. And TCP
// tries for many minutes, or for ever when it has nothing to send, so the intervals count there too.

import (
	"fmt"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// probeID is the request id that the keepalive uses.
const probeID = math.MaxUint64

// keepAlive is guarded by the connection's lock.
type keepAlive struct {
	KeepAlive
	probes  *sideway.Batch
	probing bool // a probe is posted
	timer   *time.Timer
	due     time.Duration // when the timer should fire

	heard     bool // a completion came since lastHeard; the data path reads no clock
	lastHeard time.Duration
	intervals int // begun in this silence
	signs     signsOfLife
}

// SetKeepAlive changes the keepalive, and counts the silence anew. It needs the lock.
func (c *Conn) SetKeepAlive(k KeepAlive) error {
	k, err := k.complete()
	if err != nil {
		return err
	}
	c.keepAlive.KeepAlive = k
	if c.state == running {
		c.keepAlive.restart()
	}
	return nil
}

func (k *keepAlive) start(qp *sideway.QP) {
	k.probes = qp.Batch()
	k.timer = time.NewTimer(k.Idle)
	k.restart()
}

// restart begins a new silence.
func (k *keepAlive) restart() {
	k.heard, k.lastHeard, k.intervals = false, clock(), 0
	k.sleep(k.Idle)
}

func (k *keepAlive) sleep(d time.Duration) {
	if k.Disable {
		k.timer.Stop()
		return
	}
	k.due = clock() + d
	k.timer.Reset(d)
}

// noteTime notes that the peer was heard about now, if it was.
func (k *keepAlive) noteTime() {
	switch {
	case !k.heard:
	case k.intervals > 0:
		k.restart()
	default:
		k.heard, k.lastHeard = false, clock()
	}
}

// takeProbe removes the probe's completion, which is none of the handler's business.
func (k *keepAlive) takeProbe(done []sideway.Completion) []sideway.Completion {
	if !k.probing {
		return done
	}
	rest := slices.DeleteFunc(done, func(d sideway.Completion) bool { return d.ID == probeID })
	k.probing = len(rest) == len(done)
	return rest
}

// checkPeer is called when the timer has fired and the CQ is empty.
func (c *Conn) checkPeer() {
	k := &c.keepAlive
	if c.state != running || k.Disable {
		return
	}
	k.noteTime()
	now := clock()
	silence := now - k.lastHeard
	inFlight := c.handler.InFlight()
	deviceGivesUp := !c.engine.quirks.RetriesForever && !c.onIWARP()
	switch {
	case silence < k.Idle:
		k.sleep(k.Idle - silence)
		return
	case inFlight && !k.probing && deviceGivesUp,
		inFlight && c.engine.quirks.RetriesForever && c.showsSignsOfLife():
		k.restart()
		return
	case k.intervals > 0 && now-k.due > k.Interval/2:
		// This process stood still, and with it a software device. That interval does not count.
	case k.intervals >= k.Count:
		c.Fail(fmt.Errorf("%w: the peer has not answered for %v; its host or the link may be down", syscall.ETIMEDOUT, silence.Round(time.Millisecond)))
		return
	default:
		k.intervals++
	}
	k.sleep(k.Interval)
	if k.probing || inFlight {
		return
	}
	k.probing = true
	if c.onIWARP() && c.Peer().ResponderResources > 0 {
		k.probes.Read(probeID, sideway.Buffer{}, sideway.RemoteBuffer{})
	} else {
		k.probes.Write(probeID, sideway.Buffer{}, sideway.RemoteBuffer{})
	}
	if err := k.probes.Post(); err != nil {
		c.Fail(err)
	}
}

// signsOfLife is what Soft-RoCE shows of packets that have brought no completion.
type signsOfLife struct {
	// expected is the number of the next packet from the peer. Its own probes move it too.
	expected qpstate.PSN
	// naks counts the answers that report a lost packet or a missing receive. It is the whole
	// port's, so another connection's troubles can delay the news of a death, but never cause it.
	naks uint64
}

// showsSignsOfLife reports whether there are new ones since the last call in this silence.
func (c *Conn) showsSignsOfLife() bool {
	k := &c.keepAlive
	attrs, _ := c.qp.Query()                          // a QP that fails shows no signs
	counters, _ := c.Device().QueryCounters(c.Port()) // nor does a port without counters
	before := k.signs
	k.signs = signsOfLife{attrs.RQPSN, counters["rcvd_seq_err"] + counters["rcvd_rnr_err"]}
	return k.intervals > 0 && k.signs != before
}
