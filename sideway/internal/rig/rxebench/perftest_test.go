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
	size       = 4096
)

// BenchmarkPerf streams writes with sideway perf and with perftest, each as a server and a client.
// An op is one message.
func BenchmarkPerf(b *testing.B) {
	b.Run("impl=ours", func(b *testing.B) { b.ReportMetric(ours(b, flags(b)), "ns/op") })
	b.Run("impl=perftest", func(b *testing.B) { b.ReportMetric(perftest(b, flags(b)), "ns/op") })
}

// flags leaves nothing to either tool's defaults.
func flags(b *testing.B) []string {
	for b.Loop() { // learns the count, without the trial run that b.N alone would cost
	}
	require.Less(b, b.N, 10_000_000, "give a count, such as -benchtime 1000x")
	count := max(b.N, 5) // perftest's fewest
	return strings.Fields(fmt.Sprintf("-d %s -i 1 -x %d -m 1024 -c RC -u 14 -F -p %d -n %d -s %d -I 0 -q 1 -l 1 -t %d -Q %d",
		testbed.Device, testbed.GIDIndex, port, count, size, min(count, 128), min(count, 100)))
}

// pair runs a server and then a client, and returns the client's output.
func pair(b *testing.B, program string, args ...string) string {
	server := testbed.Start(b, program, args...)
	server.AwaitTCP(port)
	out := testbed.Run(b, program, append(args, testbed.Addr.String())...)
	server.Wait()
	return out
}

func ours(b *testing.B, flags []string) (nanoseconds float64) {
	program := os.Getenv(commandEnv)
	require.NotEmpty(b, program, "set %s to a build of ./cmd/sideway, as make bench does", commandEnv)
	out := pair(b, program, append([]string{"perf", "write_bw", "--json"}, flags...)...)
	var report struct {
		Runs [1]struct {
			Results [1]struct {
				Rate float64 `json:"messages_per_sec"`
			}
		}
	}
	_, object, _ := strings.Cut(out, "{") // progress may come first
	require.NoError(b, json.Unmarshal([]byte("{"+object), &report), out)
	result := report.Runs[0].Results[0]
	require.Positive(b, result.Rate, out)
	return 1e9 / result.Rate
}

func perftest(b *testing.B, flags []string) (nanoseconds float64) {
	out := calibrated(b, "ib_write_bw", append(flags, "--noPeak", "--output=bandwidth")...)
	match := regexp.MustCompile(`(?m)^\s*([0-9.]+)\s*$`).FindStringSubmatch(out)
	require.NotNil(b, match, out)
	mebibytes, err := strconv.ParseFloat(match[1], 64)
	require.NoError(b, err)
	require.Positive(b, mebibytes, out)
	return size / (mebibytes * (1 << 20)) * 1e9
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
