//go:build rxe

package endpoint_test

import (
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

func init() {
	baselines["fi_pingpong"] = func(b *testing.B, size int) {
		// The row ends in the time of one direction, and a rate.
		const port, result = 47592, `(?m)([0-9.]+) +[0-9.]+\s*\z`
		micros := runTool(b, port, result, "fi_pingpong", "-p", "verbs", "-e", "msg", "-d", testbed.Device, "-S", strconv.Itoa(size), "-I", strconv.Itoa(b.N))
		b.ReportMetric(2*micros*1000, "ns/op")
	}
}

// runTool runs a tool's server and client, and returns the number in the client's output.
func runTool(b *testing.B, port uint16, result, tool string, args ...string) float64 {
	server := testbed.Start(b, tool, args...)
	server.AwaitTCP(port)
	out := testbed.Run(b, tool, slices.Concat(args, []string{testbed.Addr.String()})...)
	server.Wait()
	match := regexp.MustCompile(result).FindStringSubmatch(out)
	require.NotNil(b, match, out)
	value, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	require.Positive(b, value, out)
	return value
}
