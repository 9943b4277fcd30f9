//go:build rxe

package rxebench

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

const (
	// commandEnv names the built sideway command; the guest is too slow to build it.
	commandEnv = "SIDEWAY_COMMAND"
	port       = 18515
)

// BenchmarkPerf runs sideway perf and perftest with the same flags, each as a server and a
// client. An op is one message. For latency, ns/op is the median that the tool reports.
func BenchmarkPerf(b *testing.B) {
	for _, test := range strings.Fields("send_bw write_bw read_bw atomic_bw send_lat write_lat read_lat atomic_lat") {
		sizes := []int{64, 512, 4 << 10, 64 << 10, 1 << 20}
		if strings.HasPrefix(test, "atomic") {
			sizes = []int{8}
		}
		for _, size := range sizes {
			name := fmt.Sprintf("test=%s/size=%d/impl=", test, size)
			b.Run(name+"ours", func(b *testing.B) { b.ReportMetric(ours(b, test, flags(b, test, size)), "ns/op") })
			b.Run(name+"perftest", func(b *testing.B) { b.ReportMetric(perftest(b, test, size, flags(b, test, size)), "ns/op") })
		}
	}
}

func isLatency(test string) bool { return strings.HasSuffix(test, "_lat") }

// flags leaves nothing to either tool's defaults.
func flags(b *testing.B, test string, size int) []string {
	for b.Loop() { // learns the count, without the trial run that b.N alone would cost
	}
	require.Less(b, b.N, 10_000_000, "give a count, such as -benchtime 1000x")
	count := max(b.N, 5) // perftest's fewest
	line := fmt.Sprintf("-d %s -i 1 -x %d -m 1024 -c RC -u 14 -F -p %d -n %d", testbed.Device, testbed.GIDIndex, port, count)
	switch op, _, _ := strings.Cut(test, "_"); op {
	case "send":
		line += fmt.Sprintf(" -s %d -I 0 -r 512", size)
	case "write":
		line += fmt.Sprintf(" -s %d -I 0", size)
	case "read":
		line += fmt.Sprintf(" -s %d -o 16", size)
	case "atomic":
		line += " -A FETCH_AND_ADD -o 16"
	}
	if !isLatency(test) {
		depth, signalEvery := min(count, 128), min(count, 100)
		if size > 8192 {
			signalEvery = 1
		}
		line += fmt.Sprintf(" -q 1 -l 1 -t %d -Q %d", depth, signalEvery)
	}
	return strings.Fields(line)
}

// pair runs a server and then a client, and returns the client's output.
func pair(b *testing.B, program string, args ...string) string {
	server := testbed.Start(b, program, args...)
	server.AwaitTCP(port)
	out := testbed.Run(b, program, append(args, testbed.Addr.String())...)
	server.Wait()
	return out
}

func ours(b *testing.B, test string, flags []string) (nanoseconds float64) {
	program := os.Getenv(commandEnv)
	require.NotEmpty(b, program, "set %s to a build of ./cmd/sideway, as make bench does", commandEnv)
	out := pair(b, program, append([]string{"perf", test, "--json"}, flags...)...)
	var report struct {
		Runs [1]struct {
			Results [1]struct {
				Rate    float64               `json:"messages_per_sec"`
				Latency struct{ P50 float64 } `json:"latency_us"`
			}
		}
	}
	_, object, _ := strings.Cut(out, "{") // progress may come first
	require.NoError(b, json.Unmarshal([]byte("{"+object), &report), out)
	result := report.Runs[0].Results[0]
	require.Positive(b, result.Rate, out)
	if isLatency(test) {
		return result.Latency.P50 * 1e3
	}
	return 1e9 / result.Rate
}

func perftest(b *testing.B, test string, size int, flags []string) (nanoseconds float64) {
	if isLatency(test) {
		const typical = `t_typical.*\n\s*(?:\S+\s+){4}([0-9.]+)`
		return number(b, typical, calibrated(b, "ib_"+test, flags...)) * 1e3
	}
	mebibytes := number(b, `(?m)^\s*([0-9.]+)\s*$`, calibrated(b, "ib_"+test, append(flags, "--noPeak", "--output=bandwidth")...))
	return float64(size) / (mebibytes * (1 << 20)) * 1e9
}

// calibrated is pair for perftest, which has no result if a stall of the machine has spoiled the
// calibration of its clock.
func calibrated(b *testing.B, program string, args ...string) (out string) {
	const tries = 4
	for range tries {
		if out = pair(b, program, args...); !strings.Contains(out, "Correlation coefficient") {
			break
		}
	}
	return out
}

func number(b *testing.B, pattern, out string) float64 {
	match := regexp.MustCompile(pattern).FindStringSubmatch(out)
	require.NotNil(b, match, out)
	value := must(strconv.ParseFloat(match[1], 64))
	require.Positive(b, value, out)
	return value
}
