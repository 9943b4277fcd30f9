package perf

import (
	"context"
	"math"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

// warmUp is the count of the untimed round, which grows batches and touches code and pages.
const warmUp = 16

// Result is the outcome for one size. Its data has been verified.
type Result struct {
	Size int `json:"bytes"`
	// Messages counts those of all QPs. In a latency test, a message and its answer are one.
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
	Messages int64 `json:"messages"`
	Fewest   int64 `json:"fewest"` // that any one QP sent
	Lost     int64 `json:"lost"`
}

// A workload is one side of a test at one size.
type workload interface {
	// open makes what needs no peer, and returns the address that the peer needs, if any.
	open(ctx context.Context) (address string, err error)
	connect(ctx context.Context, address string) error
	// prepare fills the buffers with bytes that differ from those of the round before.
	prepare(round int)
	// lead is the client's part of a round. It starts and stops the meter.
	lead(ctx context.Context, m *meter) (tally, error)
	// follow is the server's part. The client's tally arrives when its part is over.
	follow(ctx context.Context, client *answer) (lost int64, err error)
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
	var ours message
	theirs, err := s.step(ctx, func(ctx context.Context, client *answer) (_ message, err error) {
		if s.client {
			ours.Tally, err = s.lead(ctx, w, m)
		} else {
			ours.Tally.Lost, err = w.follow(ctx, client)
		}
		return ours, err
	})
	if err != nil {
		return Result{}, err
	}
	sent := theirs.Tally
	if s.client {
		sent = ours.Tally
		ours.Result = m.result(s.plan.Test, sent.Messages, min(max(theirs.Tally.Lost, 0), sent.Messages))
		w.describe(ours.Result)
	}
	theirs, err = s.step(ctx, func(ctx context.Context, _ *answer) (message, error) { return ours, w.verify(ctx, sent) })
	switch {
	case err != nil:
		return Result{}, err
	case s.client:
		return *ours.Result, nil
	case theirs.Result == nil || theirs.Result.Size != m.size || s.plan.Test.Latency != (theirs.Result.Latency != nil):
		return Result{}, s.stranger()
	}
	return *theirs.Result, nil
}

// lead runs the client's part, reports its progress, and ends it if it makes none.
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
	sent, err := w.lead(ctx, m)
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

// rally times exchanges, one at a time, with one reading of the clock for each.
// The book-keeping of one is done while the next is in flight.
func (m *meter) rally(serve func(last bool) error, await func() error) (tally, error) {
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

func (m *meter) result(test Test, messages, lost int64) *Result {
	r := &Result{Size: m.size, Messages: messages, Lost: lost, Seconds: max(m.elapsed, 1).Seconds()}
	r.MessageRate = float64(messages-lost) / r.Seconds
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
	case Endpoint:
		return &piped{session: s, size: size, pipe: newEndpointPipe(s, size)}
	}
	return &verbs{session: s, size: size}
}
