package engine

// After Idle with no completion, the keepalive posts a probe: an empty write, which the peer's
// device acknowledges whatever its program is doing. The device repeats it by itself. If Count
// intervals then pass with no completion, the peer is dead.
//
// A work request that is already in flight may be slow for good reasons: packet loss, or a peer
// that has no receive posted. Only the device can tell that from a dead peer, and it fails the
// request after eight ACK timeouts without progress. So the keepalive leaves that case to the
// device, with two exceptions, in which it counts the intervals itself:
//
//   - A device with the quirk RetriesForever never fails the request. There an interval counts
//     only if the device's counters show no packet from the peer (signsOfLife).
//   - On iWARP, TCP goes on trying for many minutes.
//
// On iWARP a write also completes without an acknowledgement from the peer, so the probe is an
// empty read. That is not safe with a C peer, so there it stays a write, and only TCP can notice the silence.

import (
	"fmt"
	"math"
	"slices"
	"syscall"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// probeID is the work request id of the keepalive's probes.
const probeID = math.MaxUint64

// keepAlive is guarded by the connection's lock.
type keepAlive struct {
	KeepAlive
	probes  *sideway.Batch
	probing bool // a probe is posted
	timer   *time.Timer
	due     time.Duration // when the timer should fire

	// sawCompletion says that a completion has come since lastHeard. It is a flag so that the
	// data path need not read the clock.
	sawCompletion bool
	lastHeard     time.Duration
	intervals     int // how many have begun in this silence
	signs         signsOfLife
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
	k.sawCompletion = false
	k.lastHeard = clock()
	k.intervals = 0
	k.setTimer(k.Idle)
}

func (k *keepAlive) setTimer(d time.Duration) {
	if k.Disable {
		k.timer.Stop()
		return
	}
	k.due = clock() + d
	k.timer.Reset(d)
}

// updateLastHeard turns the flag sawCompletion into a time.
func (k *keepAlive) updateLastHeard() {
	if !k.sawCompletion {
		return
	}
	if k.intervals > 0 {
		k.restart()
		return
	}
	k.sawCompletion = false
	k.lastHeard = clock()
}

// removeProbe removes the probe's completion from done, since the handler must not see it.
func (k *keepAlive) removeProbe(done []sideway.Completion) []sideway.Completion {
	if !k.probing {
		return done
	}
	rest := slices.DeleteFunc(done, func(d sideway.Completion) bool { return d.ID == probeID })
	k.probing = len(rest) == len(done)
	return rest
}

// checkPeer probes a silent peer, or declares it dead. It is called when the timer has fired and the CQ is empty.
func (c *Conn) checkPeer() {
	k := &c.keepAlive
	if c.state != running || k.Disable {
		return
	}
	k.updateLastHeard()
	now := clock()
	silence := now - k.lastHeard
	inFlight := c.handler.InFlight()
	deviceGivesUp := !c.engine.quirks.RetriesForever && !c.onIWARP()
	switch {
	case silence < k.Idle:
		k.setTimer(k.Idle - silence)
		return
	case inFlight && !k.probing && deviceGivesUp,
		inFlight && c.engine.quirks.RetriesForever && c.showsSignsOfLife():
		k.restart()
		return
	case k.intervals > 0 && now-k.due > k.Interval/2:
		// The timer is late, so this process was stopped, and a software device with it. That interval does not count.
	case k.intervals >= k.Count:
		c.Fail(fmt.Errorf("%w: the peer has not answered for %v; its host or the link may be down", syscall.ETIMEDOUT, silence.Round(time.Millisecond)))
		return
	default:
		k.intervals++
	}
	k.setTimer(k.Interval)
	if !k.probing && !inFlight {
		c.postProbe()
	}
}

func (c *Conn) postProbe() {
	k := &c.keepAlive
	k.probing = true
	if c.onIWARP() && bridge.CanProbe(c.qp) {
		k.probes.Read(probeID, sideway.Buffer{}, sideway.RemoteBuffer{})
	} else {
		k.probes.Write(probeID, sideway.Buffer{}, sideway.RemoteBuffer{})
	}
	if err := k.probes.Post(); err != nil {
		c.Fail(err)
	}
}

// signsOfLife are the values in which Soft-RoCE shows packets that have brought no completion.
type signsOfLife struct {
	// expected is the PSN of the next packet from the peer. The peer's own probes advance it too.
	expected qpstate.PSN
	// naks counts the NAKs for a lost packet or a missing receive. It covers the whole port, so
	// another connection's NAKs can make a dead peer seem alive, but never a live one seem dead.
	naks uint64
}

// showsSignsOfLife reports whether they have changed since the last call in this silence.
func (c *Conn) showsSignsOfLife() bool {
	k := &c.keepAlive
	attrs, _ := c.qp.Query()                          // a QP that fails shows no signs
	counters, _ := c.Device().QueryCounters(c.Port()) // nor does a port without counters
	before := k.signs
	k.signs = signsOfLife{attrs.RQPSN, counters["rcvd_seq_err"] + counters["rcvd_rnr_err"]}
	return k.intervals > 0 && k.signs != before
}
