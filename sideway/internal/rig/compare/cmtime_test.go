//go:build rxe || model

package compare

import (
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// BenchmarkCmtime is the baseline of BenchmarkConnectAndClose with two processes. It reports the sum
// of the steps that cmtime times itself. Its connections share a PD and CQs, and register no memory.
func BenchmarkCmtime(b *testing.B) {
	port := testbed.FreePort(b)
	common := []string{"-p", strconv.Itoa(int(port))}
	testbed.Start(b, "cmtime", append(common, "-b", testbed.Addr.String())...).AwaitCM(port)
	step := regexp.MustCompile(`(?m)^[a-z ]+: *([0-9.]+)`) // with its total in ms
	var total time.Duration
	for b.Loop() {
		out := testbed.Run(b, "cmtime", append(common, "-s", testbed.Addr.String(), "-c", strconv.Itoa(atOnce))...)
		require.NotRegexp(b, "error|fail", out)
		for _, match := range step.FindAllStringSubmatch(out, -1) {
			total += must(time.ParseDuration(match[1] + "ms"))
		}
	}
	require.Positive(b, total)
	b.ReportMetric(float64(total)/float64(b.N*atOnce), "ns/op")
}
