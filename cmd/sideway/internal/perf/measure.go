package perf

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

// warmUp is the count of the untimed round, which grows batches and touches code and pages.
const warmUp = 16

// Result is the outcome for one size. Its data has been verified.
type Result struct {
	Size int `json:"bytes"`
	// Messages counts those of all QPs, and of both sides in a bidirectional test, whose rates are
	// the sums of the two sides' own. In a latency test, a message and its answer are one.
	Messages int64   `json:"messages"`
	Seconds  float64 `json:"seconds"`
	// Lost is how many sends on UC or UD did not arrive. The rates leave them out.
	Lost        int64    `json:"lost"`
	MiBPerSec   float64  `json:"mib_per_sec"`
	GbitPerSec  float64  `json:"gbit_per_sec"`
	MessageRate float64  `json:"messages_per_sec"`
	Latency     *Latency `json:"latency_us,omitempty"`
	// MTU is in bytes. It and Inline are what a verbs test came to use.
	MTU    int  `json:"mtu,omitempty"`
	Inline bool `json:"inline"`
	// Path is this side's data path: "provider", "direct" or "software".
	Path string `json:"path"`
	// Shares are those of the paths of transfer_bw.
	Shares []Share `json:"shares,omitempty"`
}

var pathNames = map[sideway.DataPath]string{sideway.ProviderPath: "provider", sideway.DirectPath: "direct", sideway.SoftwarePath: "software"}

// DefaultPath returns the data path that the environment gives a device's queues.
func DefaultPath(dev *sideway.Device) (sideway.DataPath, error) {
	cq, err := dev.CQBuilder().Entries(1).Build()
	if err != nil {
		return 0, err
	}
	return cq.DataPath(), cq.Close()
}

// Progress is how far the timed round of one size has come.
type Progress struct {
	Size     int
	Messages int64
	Elapsed  time.Duration
	Fraction float64
}

// tally is what a side knows of a round.
type tally struct {
	Messages int64         `json:"messages"`
	Fewest   int64         `json:"fewest"` // that any one QP sent
	Elapsed  time.Duration `json:"elapsed_ns"`
	Lost     int64         `json:"lost"` // of the peer's messages
}

// A workload is one side of a test at one size.
type workload interface {
	// open makes what needs no peer, and returns the address that the peer needs, if any.
	open(ctx context.Context) (address string, err error)
	connect(ctx context.Context, address string) error
	// prepare fills the buffers with bytes that differ from those of the round before.
	prepare(round int)
	// lead is the part of a side that initiates. It starts and stops the meter.
	lead(ctx context.Context, m *meter) (tally, error)
	// follow is the part of a side that responds. The peer's tally arrives when it has led.
	follow(ctx context.Context, peer *answer) (lost int64, err error)
	// verify checks the bytes that arrived.
	verify(ctx context.Context, sent tally) error
	describe(*Result)
	Close() error
}

func (s *session) measure(ctx context.Context, size int) (result Result, err error) {
	w := s.workload(size)
	defer func() {
		if closed := w.Close(); err == nil {
			err = closed
		}
	}()
	if err := s.join(ctx, w); err != nil {
		return result, err
	}
	if _, err := s.round(ctx, w, 1, s.newMeter(size, s.warmUpCount(size), 0)); err != nil {
		return result, err
	}
	return s.round(ctx, w, 2, s.newMeter(size, s.plan.Iterations, s.plan.Duration))
}

// join opens a workload, and connects it to the peer's.
func (s *session) join(ctx context.Context, w workload) error {
	theirs, err := s.step(ctx, func(ctx context.Context, _ *answer) (ours message, err error) {
		ours.Address, err = w.open(ctx)
		return ours, err
	})
	if err != nil {
		return err
	}
	return w.connect(ctx, theirs.Address)
}

func (s *session) warmUpCount(size int) int64 {
	const enoughBytes = 1 << 20
	return int64(min(max(warmUp, s.plan.PostList), enoughBytes/size+1))
}

// round moves data and verifies it. Each step starts when both sides have ended the one before.
func (s *session) round(ctx context.Context, w workload, number int, m *meter) (Result, error) {
	_, err := s.step(ctx, func(context.Context, *answer) (message, error) {
		w.prepare(number)
		return message{}, nil
	})
	if err != nil {
		return Result{}, err
	}
	ours, peers, err := s.transfer(ctx, w, m)
	if err != nil {
		return Result{}, err
	}
	landed := peers // of the messages whose data is on this side
	if !s.responds() || s.plan.Test.Operation == Read {
		landed = ours
	}
	var result *Result
	if s.client {
		result = m.result(s.plan.Test, ours, peers)
		w.describe(result)
	}
	theirs, err := s.step(ctx, func(ctx context.Context, _ *answer) (message, error) {
		return message{Result: result}, w.verify(ctx, landed)
	})
	switch {
	case err != nil:
		return Result{}, err
	case s.client:
		return *result, nil
	case theirs.Result == nil || theirs.Result.Size != m.size || s.plan.Test.Latency != (theirs.Result.Latency != nil):
		return Result{}, s.stranger()
	}
	w.describe(theirs.Result)
	return *theirs.Result, nil
}

// transfer runs this side's parts of a round, and returns both sides' tallies.
func (s *session) transfer(ctx context.Context, w workload, m *meter) (ours, theirs tally, err error) {
	got, err := s.step(ctx, func(ctx context.Context, peer *answer) (_ message, err error) {
		if s.initiates() {
			ours, err = s.lead(ctx, w, m)
		}
		if err == nil && s.plan.Bidirectional { // each side follows until the other has led
			err = peer.sendEarly(message{Tally: ours})
		}
		if err == nil && s.responds() {
			ours.Lost, err = w.follow(ctx, peer)
		}
		return message{Tally: ours}, err
	})
	if err == nil && s.plan.Bidirectional { // the tallies went before the losses were known
		got, err = s.step(ctx, func(context.Context, *answer) (message, error) { return message{Tally: ours}, nil })
	}
	return ours, got.Tally, err
}

// lead runs the initiator's part, reports its progress, and ends it if it makes none.
func (s *session) lead(ctx context.Context, w workload, m *meter) (tally, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	// Large messages get a further second for each MiB between two completions.
	patience := s.Timeout + time.Duration(int64(m.size)*int64(s.plan.signalEvery(m.size))>>20)*time.Second
	began := time.Now()
	moved, seen := began, int64(0)
	defer every(time.Second, func() {
		p := Progress{Size: m.size, Messages: m.done.Load(), Elapsed: time.Since(began)}
		if p.Messages != seen {
			moved, seen = time.Now(), p.Messages
		} else if time.Since(moved) > patience {
			fail(errors.Errorf("nothing has completed for %v, after %d messages: a packet was lost on UC or UD, or the path is dead; run `sideway doctor` on both sides", patience, seen))
		}
		if p.Fraction = float64(seen) / float64(m.count) / float64(s.plan.QPs); m.duration > 0 {
			p.Fraction = min(float64(p.Elapsed)/float64(m.duration), 1)
		}
		if s.Progress != nil {
			s.Progress(p)
		}
	})()
	defer m.disarm()
	// The loops look at the context only while they wait, which a fast device never makes them.
	defer context.AfterFunc(ctx, func() { m.timeUp.Store(true) })()
	sent, err := w.lead(ctx, m)
	sent.Elapsed = m.elapsed
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return sent, err
}

// meter says when a round is over, and times it.
type meter struct {
	size     int
	count    int64 // for each QP
	duration time.Duration
	samples  *histogram

	done   atomic.Int64 // messages so far
	timeUp atomic.Bool
	timer  *time.Timer

	began   time.Time
	elapsed time.Duration
}

func (s *session) newMeter(size int, count int64, duration time.Duration) *meter {
	m := &meter{size: size, count: count, duration: duration}
	if duration > 0 {
		m.count = math.MaxInt64
	}
	if s.client && s.plan.Test.Latency {
		m.samples = new(histogram)
		clear(m.samples.counts[:]) // takes the page faults now
	}
	return m
}

func (m *meter) start() {
	m.began = time.Now()
	if m.duration > 0 {
		m.timer = time.AfterFunc(m.duration, func() { m.timeUp.Store(true) })
	}
}

func (m *meter) stop() { m.elapsed = time.Since(m.began) }

func (m *meter) disarm() {
	if m.timer != nil {
		m.timer.Stop()
	}
}

// last reports whether message n, counted from 1, ends the round.
func (m *meter) last(n int64) bool { return n >= m.count || m.timeUp.Load() }

// timeExchanges times exchanges, one at a time, with one reading of the clock for each.
// The book-keeping of one is done while the next is in flight.
func (m *meter) timeExchanges(serve func(last bool) error, await func() error) (tally, error) {
	var sample time.Duration
	m.start()
	for n := int64(1); ; n++ {
		last := m.last(n)
		if err := serve(last); err != nil {
			return tally{}, err
		}
		if n > 1 {
			m.samples.add(sample)
			m.done.Store(n - 1)
		}
		if err := await(); err != nil {
			return tally{}, err
		}
		before := m.elapsed
		m.stop()
		if sample = m.elapsed - before; last {
			m.samples.add(sample)
			return tally{Messages: n, Fewest: n}, nil
		}
	}
}

// rate returns how many of a side's messages were lost, as its peer says, and the rate of the others.
func (t tally) rate(peer tally) (lost int64, perSecond float64) {
	lost = min(max(peer.Lost, 0), t.Messages)
	return lost, float64(t.Messages-lost) / max(t.Elapsed, 1).Seconds()
}

func (m *meter) result(test Test, ours, theirs tally) *Result {
	r := &Result{Size: m.size, Messages: ours.Messages + theirs.Messages, Seconds: max(ours.Elapsed, theirs.Elapsed, 1).Seconds()}
	lostOut, rateOut := ours.rate(theirs)
	lostIn, rateIn := theirs.rate(ours)
	r.Lost, r.MessageRate = lostOut+lostIn, rateOut+rateIn
	r.MiBPerSec = r.MessageRate * float64(m.size) / (1 << 20)
	r.GbitPerSec = r.MessageRate * float64(m.size) * 8 / 1e9
	switch {
	case test.Latency && test.fetches():
		r.Latency = m.samples.summary(1)
	case test.Latency:
		r.Latency = m.samples.summary(2) // one way, as perftest gives it
	}
	return r
}

func (s *session) workload(size int) workload {
	switch s.plan.Test.Operation {
	case Stream:
		return &piped{session: s, size: size, pipe: &streamPipe{device: s.Device}}
	case Transfer:
		return newTransfers(s, size)
	case Endpoint:
		return &piped{session: s, size: size, pipe: newEndpointPipe(s, size)}
	}
	return &verbs{session: s, size: size}
}
