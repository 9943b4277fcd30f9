// Package pingpongtest runs a pingpong example as a process, against itself or a C tool.
package pingpongtest

import (
	"bufio"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const childVariable = "PINGPONG_TEST_CHILD"

// Main is a TestMain that lets the test binary stand in for the example.
func Main(m *testing.M, main func()) {
	if os.Getenv(childVariable) != "" {
		main()
		return
	}
	m.Run()
}

// Result is how a process ended.
type Result struct {
	Output string // stdout and stderr
	Err    error
}

func command(t *testing.T, program, flags string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return exec.CommandContext(ctx, program, strings.Fields(flags)...)
}

func example(t *testing.T, flags string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(t, err)
	cmd := command(t, self, flags)
	cmd.Env = append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0")
	return cmd
}

func finish(cmd *exec.Cmd) Result {
	out, err := cmd.CombinedOutput()
	return Result{string(out), err}
}

// Run runs the example to its end.
func Run(t *testing.T, flags string) Result { return finish(example(t, flags)) }

// serve starts the example as a server, and returns the flags that lead a client to it.
func serve(t *testing.T, flags string) (target string, wait func() Result) {
	cmd := example(t, flags+" -p 0")
	var stdout strings.Builder
	cmd.Stdout = &stdout
	pipe, err := cmd.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	stderr := bufio.NewReader(pipe)
	line, _ := stderr.ReadString('\n')
	port, ok := strings.CutPrefix(line, "listening on port ")
	require.True(t, ok, line)
	return " -p " + port + " 127.0.0.1", func() Result {
		rest, _ := io.ReadAll(stderr)
		err := cmd.Wait()
		return Result{stdout.String() + string(rest), err}
	}
}

// AgainstItself runs the example as server and as client.
func AgainstItself(t *testing.T, serverFlags, clientFlags string) (server, client Result) {
	target, wait := serve(t, serverFlags)
	client = Run(t, clientFlags+target)
	return wait(), client
}

var output = regexp.MustCompile(`^(?:No RDMA device here.*\n)?` +
	`  local address:  (LID 0x\w{4}, QPN 0x\w{6}, PSN 0x\w{6})[,:] (GID \S+)\n` +
	`  remote address: (LID 0x\w{4}, QPN 0x\w{6}, PSN 0x\w{6}), (GID \S+)\n` +
	`(\d+) bytes in \d+\.\d\d seconds = \d+\.\d\d Mbit/sec\n` +
	`(\d+) iters in \d+\.\d\d seconds = \d+\.\d\d usec/iter\n$`)

// RequirePlayed checks that both sides succeeded, printed a result and nothing else, and
// saw each other's address.
func RequirePlayed(t *testing.T, server, client Result) {
	t.Helper()
	require.NoError(t, errors.Join(server.Err, client.Err), "server:\n%sclient:\n%s", server.Output, client.Output)
	s, c := output.FindStringSubmatch(server.Output), output.FindStringSubmatch(client.Output)
	require.NotNil(t, s, server.Output)
	require.NotNil(t, c, client.Output)
	require.Equal(t, s[1:], []string{c[3], c[4], c[1], c[2], c[5], c[6]})
}

// RequireFailed checks that a process exited with status 1, and what it said.
func RequireFailed(t *testing.T, r Result, words string) {
	t.Helper()
	require.EqualError(t, r.Err, "exit status 1", r.Output)
	require.Contains(t, r.Output, words)
}
