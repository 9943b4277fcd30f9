package transfer

import (
	"cmp"
	"time"
)

const (
	// assumedMbps stands in for the rate of a port that does not tell its own.
	assumedMbps = 100_000
	// decay is the weight that each new slice leaves to those before it.
	decay = 15.0 / 16
	// staleAfter is how long a path may be idle before its measured rate is dropped. A path that
	// was too slow to be given anything is then tried again.
	staleAfter = time.Second
)

// meter measures how fast a path drains: the bytes that it has finished, divided by the time in which it had
// any in flight.
type meter struct {
	portRate       float64   // in bytes a second
	bytes, seconds float64   // decaying sums over the finished slices
	inFlight       int       // in bytes
	since          time.Time // the last completion, or the start of the work that is in flight
}

func newMeter(localMbps, remoteMbps int) meter {
	mbps := min(cmp.Or(localMbps, assumedMbps), cmp.Or(max(remoteMbps, 0), assumedMbps))
	m := meter{portRate: float64(mbps) * 1e6 / 8}
	m.reset(time.Now())
	return m
}

// reset goes back to the port's rate, which then counts as much as one slice.
func (m *meter) reset(now time.Time) {
	m.bytes = maxSlice
	m.seconds = maxSlice / m.portRate
	m.since = now
}

// rate returns the bytes a second. It counts the wait for the slice in flight, so it falls while a path is
// stuck.
func (m *meter) rate(now time.Time) float64 {
	if m.inFlight == 0 {
		return m.bytes / m.seconds
	}
	return m.bytes / (m.seconds + now.Sub(m.since).Seconds())
}

// drainTime returns the seconds that the path needs for what it has in flight and one smallest slice more.
func (m *meter) drainTime(now time.Time) float64 { return float64(m.inFlight+minSlice) / m.rate(now) }

func (m *meter) resetIfStale(now time.Time) {
	if m.inFlight == 0 && now.Sub(m.since) > staleAfter {
		m.reset(now)
	}
}

func (m *meter) started(size int, now time.Time) {
	if m.inFlight == 0 {
		m.since = now
	}
	m.inFlight += size
}

// finished counts a slice that has completed. A small one does not enter the rate, since its time is that of
// a round trip.
func (m *meter) finished(size int, now time.Time) {
	if size >= minSlice {
		m.bytes = m.bytes*decay + float64(size)
		m.seconds = m.seconds*decay + now.Sub(m.since).Seconds()
	}
	m.inFlight -= size
	m.since = now
}
