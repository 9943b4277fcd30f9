//go:build !rxe && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package mlx5bench_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

// BenchmarkPerf has the model meter sideway perf and perftest, which stream 64-byte writes with the
// same flags. ns/op is the client's time for one message, in its quickest burst.
func BenchmarkPerf(b *testing.B) {
	mlx5test.Require(b)
	model, command := os.Getenv("MLX5MODEL_COMMAND"), os.Getenv("SIDEWAY_COMMAND")
	if model == "" || command == "" {
		b.Skip("set MLX5MODEL_COMMAND and SIDEWAY_COMMAND to builds of the two commands, as make bench does")
	}
	for _, list := range []struct{ length, signalEvery int }{{1, 100}, {16, 16}} {
		flags := strings.Fields(fmt.Sprintf("-x 3 -F -s 64 -I 0 -t 4096 -n 160000 -l %d -Q %d", list.length, list.signalEvery))
		run := func(how impl, tool ...string) {
			b.Run(fmt.Sprintf("list=%d/impl=%s", list.length, how.name), func(b *testing.B) {
				chooseDataPath(b, how)
				var ns float64
				for b.Loop() {
					ns = meter(b, model, append(tool, flags...))
				}
				b.ReportMetric(ns, "ns/op")
			})
		}
		run(impl{name: "perftest"}, "ib_write_bw", "--noPeak")
		run(provider, command, "perf", "write_bw")
		run(direct, command, "perf", "write_bw")
	}
}

// meter runs a tool's server on a new fabric, and its client once that listens.
func meter(b *testing.B, model string, tool []string) float64 {
	const script = `"$@" & read -r _; "$@" 127.0.0.1 || { kill $!; exit 1; }; wait $!`
	port := testbed.FreePort(b)
	cmd := exec.Command(model, "-meter", "sh", "-c", script, "sh")
	cmd.Args = append(append(cmd.Args, tool...), "-p", strconv.Itoa(int(port)))
	cmd.Env = append(os.Environ(), "LD_PRELOAD=")
	input := must(cmd.StdinPipe())
	run := testbed.StartCommand(b, cmd)
	run.AwaitTCP(port)
	require.NoError(b, input.Close())

	output := run.Wait()
	match := regexp.MustCompile(`([0-9.]+) ns/request at least`).FindStringSubmatch(output)
	require.NotNil(b, match, output)
	return must(strconv.ParseFloat(match[1], 64))
}
