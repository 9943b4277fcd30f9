package perf

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestPercentilesAreWithinAThousandth(t *testing.T) {
	h := new(histogram)
	rapid.Check(t, func(t *rapid.T) {
		samples := rapid.SliceOfN(rapid.Int64Range(0, math.MaxInt64), 1, 20).Draw(t, "samples")
		*h = histogram{}
		for _, sample := range samples {
			h.add(time.Duration(sample))
		}
		slices.Sort(samples)
		want := float64(samples[(len(samples)+1)/2-1])
		require.InDelta(t, want, float64(h.percentile(500)), want/1000)
	})
}

func TestSummary(t *testing.T) {
	h := new(histogram)
	for i := range 1000 {
		h.add(time.Duration(1000 - i))
	}
	got := h.summary(2)
	require.InDelta(t, 0.25025, got.Mean, 1e-9)
	require.InDelta(t, 0.14434, got.StdDev, 1e-5)
	got.Mean, got.StdDev = 0, 0
	require.Equal(t, &Latency{Min: 0.0005, Median: 0.25, P90: 0.45, P99: 0.495, P999: 0.4995, Max: 0.5}, got)
}

func TestNoByteOfARoundPassesForAnother(t *testing.T) {
	first, second := make([]byte, 1000), make([]byte, 1000)
	fill(first, 1)
	fill(second, 2)
	for i := range first {
		require.True(t, first[i] != 0 && second[i] != 0 && first[i] != second[i])
	}
	require.Error(t, compare(first[1:], first[:999]), "a shift shows too")
}

func TestTestNames(t *testing.T) {
	for text, want := range map[string]string{"ib_write_bw": "write_bw", "Send-Lat": "send_lat", "read latency": "read_lat", "rsocket_bw": "stream_bw"} {
		require.Equal(t, want, must(ParseTest(text)).String())
	}
	_, err := ParseTest("write")
	require.ErrorContains(t, err, "write_bw, write_lat")
}
