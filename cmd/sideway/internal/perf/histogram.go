package perf

import (
	"math"
	"math/bits"
	"time"
)

// precision is how many leading bits of a sample are kept, so a percentile is within 0.1%.
const precision = 10

// histogram counts any number of durations in fixed memory. Like a floating-point number, a bucket is named
// by an exponent and the leading bits of a sample.
type histogram struct {
	counts          [(64 - precision + 1) << (precision - 1)]int64
	n               int64
	least, most     time.Duration
	mean, deviation float64 // Welford's running mean and sum of squared deviations
}

func bucketOf(d time.Duration) int {
	shift := max(bits.Len64(uint64(d))-precision, 0)
	return shift<<(precision-1) + int(d>>shift)
}

// middleOf returns the duration in the middle of a bucket.
func middleOf(bucket int) time.Duration {
	shift := max(bucket>>(precision-1)-1, 0)
	return time.Duration(bucket-shift<<(precision-1))<<shift + 1<<shift>>1
}

func (h *histogram) add(d time.Duration) {
	h.counts[bucketOf(d)]++
	h.n++
	if h.n == 1 || d < h.least {
		h.least = d
	}
	h.most = max(h.most, d)
	delta := float64(d) - h.mean
	h.mean += delta / float64(h.n)
	h.deviation += delta * (float64(d) - h.mean)
}

// percentile returns the sample at a rank that is given in thousandths, such as 500 for the median.
func (h *histogram) percentile(thousandths int64) time.Duration {
	rank := (h.n*thousandths + 999) / 1000
	for bucket := range h.counts {
		rank -= h.counts[bucket]
		if rank <= 0 {
			return min(max(middleOf(bucket), h.least), h.most)
		}
	}
	return h.most
}

// Latency sums up the samples of a latency test, in microseconds.
type Latency struct {
	Min    float64 `json:"min"`
	Median float64 `json:"p50"`
	P90    float64 `json:"p90"`
	P99    float64 `json:"p99"`
	P999   float64 `json:"p99_9"`
	Max    float64 `json:"max"`
	Mean   float64 `json:"mean"`
	StdDev float64 `json:"stddev"`
}

// summary divides each figure by trips, which is 2 to turn a round trip into a one-way latency.
func (h *histogram) summary(trips int) *Latency {
	unit := float64(trips) * float64(time.Microsecond)
	at := func(thousandths int64) float64 { return float64(h.percentile(thousandths)) / unit }
	return &Latency{
		Min: float64(h.least) / unit, Median: at(500), P90: at(900), P99: at(990), P999: at(999), Max: float64(h.most) / unit,
		Mean: h.mean / unit, StdDev: math.Sqrt(h.deviation/float64(max(h.n, 1))) / unit,
	}
}
