package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// workload is a test that both sideway perf and perftest have.
type workload struct {
	test       string
	size, list int
}

var workloads = []workload{
	{"write_bw", 64, 1}, {"write_bw", 64, 16}, {"write_bw", 4096, 1}, {"write_bw", 65536, 1},
	{"read_bw", 64, 16}, {"read_bw", 65536, 1}, {"send_bw", 64, 1},
	{"write_lat", 64, 1}, {"read_lat", 64, 1}, {"send_lat", 64, 1},
}

// BenchmarkPerf runs sideway perf, on each data path, and perftest with the same flags. Each is a
// server and a client on port 1 of $SIDEWAY_DEVICE. An op is one message. make bench runs it.
func BenchmarkPerf(b *testing.B) {
	if device() == sideway.SoftDevice {
		b.Skip("perftest cannot use the software device")
	}
	for _, w := range workloads {
		for _, impl := range []string{"provider", "direct", "perftest"} {
			b.Run(fmt.Sprintf("%s/size=%d/list=%d/impl=%s", w.test, w.size, w.list, impl), func(b *testing.B) {
				for b.Loop() { // learns the count, without the trial run that b.N alone would cost
				}
				require.Less(b, b.N, 100_000_000, "give a count, such as -benchtime 1000x")
				if impl == "perftest" {
					b.ReportMetric(w.runPerftest(b, b.N), "ns/op")
					return
				}
				b.Setenv(sideway.DirectEnv, map[string]string{"provider": "0", "direct": "1"}[impl])
				b.ReportMetric(w.runOurs(b, b.N), "ns/op")
			})
		}
	}
}

func (w workload) isLatency() bool { return strings.HasSuffix(w.test, "_lat") }

// flags returns the flags for both tools, and the address at which perftest's client finds its server.
func (w workload) flags(t testing.TB, count int) (flags []string, address string) {
	const fewest = 5 // that perftest takes
	count = (max(count, fewest) + w.list - 1) / w.list * w.list
	dev := sidewaytest.Open(t)
	line := fmt.Sprintf("-d %s -i 1 -c RC -u 14 -F -n %d -s %d", dev.Name(), count, w.size)
	switch {
	case strings.HasPrefix(w.test, "read"): // perftest refuses even -I 0
	case w.isLatency():
		line += fmt.Sprint(" -I ", w.size)
	default:
		line += " -I 0"
	}
	switch {
	case w.isLatency():
	case w.list > 1:
		line += fmt.Sprintf(" -l %d -t %d -Q %d --noPeak", w.list, min(count, 128), w.list)
	default:
		line += fmt.Sprintf(" -t %d -Q %d --noPeak", min(count, 128), min(count, 100))
	}
	address = "127.0.0.1"
	switch dev.Transport() {
	case sideway.TransportIWARP:
		line += " -R"
		address = must(cm.PortAddr(dev, 1)).String()
	case sideway.TransportRoCE:
		line += fmt.Sprint(" -x ", must(must(dev.QueryGIDs(1)).Select()).Index)
	}
	return strings.Fields(line), address
}

// runOurs returns the nanoseconds for one message.
func (w workload) runOurs(t testing.TB, count int) float64 {
	flags, _ := w.flags(t, count)
	args := append([]string{w.test, "--json"}, flags...)
	server, address := serve(t, args...)
	client := start(t, append(append([]string{"sideway", "perf"}, args...), address)...).wait().exits(t, 0)
	server.wait().exits(t, 0)
	result := decoded[perfReport](t, client).Runs[0].Results[0]
	if w.isLatency() {
		return result.Latency.Mean * 1e3
	}
	return 1e9 / result.MessageRate
}

// runPerftest returns the nanoseconds for one message.
func (w workload) runPerftest(t testing.TB, count int) float64 {
	flags, address := w.flags(t, count)
	output := "--output=bandwidth" // in MiB/s
	if w.isLatency() {
		output = "--output=latency" // the mean, in microseconds
	}
	// perftest has no result if a stall of the machine has spoiled the calibration of its clock.
	var client ran
	for range 4 {
		line := append([]string{"ib_" + w.test, output, "-p", fmt.Sprint(testbed.FreePort(t))}, flags...)
		client = perftestPair(t, line, address)
		if !strings.Contains(client.stderr, "Correlation coefficient") {
			break
		}
	}
	match := regexp.MustCompile(`(?m)^\s*([0-9.]+)\s*$`).FindStringSubmatch(client.stdout)
	require.NotNil(t, match, "%s%s", client.stdout, client.stderr)
	figure := must(strconv.ParseFloat(match[1], 64))
	require.Positive(t, figure, client.stdout)
	if w.isLatency() {
		return figure * 1e3
	}
	return float64(w.size) / (figure * (1 << 20)) * 1e9
}

// notListening is what perftest's client says if it has come before its server, with or without -R.
const notListening = "Unable to init the socket connection"

// perftestPair runs a server and its client. Nothing tells when the server listens, and it accepts
// only once, so the client is started until it gets through.
func perftestPair(t testing.TB, line []string, address string) (client ran) {
	server := start(t, line...)
	deadline := time.Now().Add(10 * time.Second)
	for {
		time.Sleep(100 * time.Millisecond)
		client = start(t, append(line, address)...).wait()
		if client.status == 0 || !strings.Contains(client.stderr, notListening) || time.Now().After(deadline) {
			break
		}
	}
	if client.status != 0 {
		_ = server.cmd.Process.Kill() // it may have exited
		t.Fatalf("%s failed.\nThe client: %s%s\nThe server: %s", line, client.stdout, client.stderr, server.wait().stderr)
	}
	server.wait().exits(t, 0)
	return client
}
