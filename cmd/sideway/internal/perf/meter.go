package perf

import (
	"math"
	"sync/atomic"
	"time"
)

// meter says when a round is over, and times it.
type meter struct {
	size     int
	count    int64 // of messages for each QP
	duration time.Duration
	samples  *histogram // only on the client of a latency test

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
		clear(m.samples.counts[:]) // to take the page faults before the clock starts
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

func (m *meter) stopTimer() {
	if m.timer != nil {
		m.timer.Stop()
	}
}

// last reports whether message n, counted from 1, ends the round.
func (m *meter) last(n int64) bool { return n >= m.count || m.timeUp.Load() }

// timeExchanges times a latency test: post sends a message, and wait waits for its answer. The clock is read
// once for each exchange, and a sample is recorded while the next message is in flight.
func (m *meter) timeExchanges(post func(last bool) error, wait func() error) (roundCounts, error) {
	var sample time.Duration
	m.start()
	for n := int64(1); ; n++ {
		last := m.last(n)
		if err := post(last); err != nil {
			return roundCounts{}, err
		}
		if n > 1 {
			m.samples.add(sample)
			m.done.Store(n - 1)
		}
		if err := wait(); err != nil {
			return roundCounts{}, err
		}
		before := m.elapsed
		m.stop()
		sample = m.elapsed - before
		if last {
			m.samples.add(sample)
			return roundCounts{Messages: n, FewestPerQP: n}, nil
		}
	}
}

// rate returns how many of a side's messages the peer has counted as lost, and the rate of the rest.
func (c roundCounts) rate(peer roundCounts) (lost int64, perSecond float64) {
	lost = min(max(peer.Lost, 0), c.Messages)
	return lost, float64(c.Messages-lost) / max(c.Elapsed, 1).Seconds()
}

// result works out the figures of a round from the counts of both sides.
func (m *meter) result(test Test, ours, theirs roundCounts) *Result {
	r := &Result{Size: m.size, Messages: ours.Messages + theirs.Messages, Seconds: max(ours.Elapsed, theirs.Elapsed, 1).Seconds()}
	lostOut, rateOut := ours.rate(theirs)
	lostIn, rateIn := theirs.rate(ours)
	r.Lost = lostOut + lostIn
	r.MessageRate = rateOut + rateIn
	r.MiBPerSec = r.MessageRate * float64(m.size) / (1 << 20)
	r.GbitPerSec = r.MessageRate * float64(m.size) * 8 / 1e9
	switch {
	case test.Latency && test.isReadOrAtomic():
		r.Latency = m.samples.summary(1)
	case test.Latency:
		r.Latency = m.samples.summary(2) // one way, as perftest gives it
	}
	return r
}
