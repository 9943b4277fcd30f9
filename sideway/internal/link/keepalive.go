package link

import (
	"cmp"
	"fmt"
	"math"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

// probeID is the request id that the keepalive uses.
const probeID = math.MaxUint64

// KeepAlive says when a silent peer is dead: after Idle + Interval × Count with no completion.
// After Idle it is sent an empty write, which its device acknowledges whatever its program is
// doing. The probe queues behind earlier sends, so none of those may take that long.
type KeepAlive struct {
	Disable  bool
	Idle     time.Duration // 2 s by default
	Interval time.Duration // 1 s by default
	Count    int           // 2 by default
}

func (k KeepAlive) complete() (KeepAlive, error) {
	if k.Idle < 0 || k.Interval < 0 || k.Count < 0 {
		return k, errors.Errorf("the keepalive's Idle (%v), Interval (%v) and Count (%d) cannot be negative; 0 takes the default, and Disable turns it off",
			k.Idle, k.Interval, k.Count)
	}
	k.Idle, k.Interval, k.Count = cmp.Or(k.Idle, 2*time.Second), cmp.Or(k.Interval, time.Second), cmp.Or(k.Count, 2)
	return k, nil
}

// SetKeepAlive changes the keepalive, and counts the silence anew. It needs the lock.
func (c *Conn) SetKeepAlive(k KeepAlive) error {
	k, err := k.complete()
	if err != nil {
		return err
	}
	if c.watch.KeepAlive = k; c.live {
		c.watch.restart()
	}
	return nil
}

// Expect says whether the completion of a read or write is to come. It stands in for a probe,
// behind which Soft-RoCE would refuse to answer a lost read again. It needs the lock.
func (c *Conn) Expect(on bool) { c.watch.expecting = on }

// watchdog runs the keepalive, under the connection's lock.
type watchdog struct {
	KeepAlive
	probes *sideway.Batch
	timer  *time.Timer
	due    time.Time

	heard     bool // since the last stamp; the data path reads no clock
	lastHeard time.Time
	probing   bool // a probe is posted; the device repeats it by itself
	expecting bool
	intervals int // begun in this silence
}

func (w *watchdog) start(qp *sideway.QP) {
	w.probes, w.timer = qp.Batch(), time.NewTimer(time.Hour)
	w.restart()
}

func (w *watchdog) restart() {
	w.heard = true
	w.stamp()
	if w.timer.Stop(); !w.Disable {
		w.sleep(w.lastHeard, w.Idle)
	}
}

func (w *watchdog) sleep(now time.Time, d time.Duration) {
	w.due = now.Add(d)
	w.timer.Reset(d)
}

// stamp notes the time, if the peer was heard.
func (w *watchdog) stamp() {
	if !w.heard {
		return
	}
	probed := w.intervals > 0
	w.heard, w.lastHeard, w.intervals = false, time.Now(), 0
	if probed && !w.Disable {
		w.sleep(w.lastHeard, w.Idle)
	}
}

// check is called when the timer has fired and the CQ is empty.
func (w *watchdog) check() error {
	w.stamp()
	now := time.Now()
	silence := now.Sub(w.lastHeard)
	switch {
	case w.Disable:
		return nil
	case silence < w.Idle:
		w.sleep(now, w.Idle-silence)
		return nil
	case w.intervals > 0 && now.Sub(w.due) > w.Interval/2:
		// This process stood still, and with it a software device. That interval does not count.
	case w.intervals >= w.Count:
		return fmt.Errorf("%w: the peer has not answered for %v; its host or the link may be down", syscall.ETIMEDOUT, silence.Round(time.Millisecond))
	default:
		w.intervals++
	}
	w.sleep(now, w.Interval)
	if w.probing || w.expecting {
		return nil
	}
	w.probing = true
	w.probes.Write(probeID, sideway.Buffer{}, sideway.RemoteBuffer{})
	return w.probes.Post()
}
