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

// Plays runs the example against itself with each set of flags, and looks for its words in the client's output.
func Plays(t *testing.T, wordsByFlags map[string]string) {
	for flags, words := range wordsByFlags {
		t.Run(flags, func(t *testing.T) {
			server, client := againstItself(t, flags, flags)
			requirePlayed(t, server, client)
			require.Contains(t, client.Output, words)
		})
	}
}

// FindsWrongData has a server check the data of a client that does not send the pattern.
func FindsWrongData(t *testing.T) {
	server, _ := againstItself(t, "-e -n 2 -c", "-e -n 2")
	requireFailed(t, server, "invalid data in page 0")
}

// Refuses checks that the example fails with each set of flags, and says its words.
func Refuses(t *testing.T, wordsByFlags map[string]string) {
	for flags, words := range wordsByFlags {
		requireFailed(t, run(t, "-p 0 "+flags), words)
	}
}

// result is how a process ended.
type result struct {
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

func finish(cmd *exec.Cmd) result {
	out, err := cmd.CombinedOutput()
	return result{string(out), err}
}

// run runs the example to its end.
func run(t *testing.T, flags string) result { return finish(example(t, flags)) }

// serve starts the example as a server, and returns the flags that lead a client to it.
func serve(t *testing.T, flags string) (target string, wait func() result) {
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
	return " -p " + port + " 127.0.0.1", func() result {
		rest, _ := io.ReadAll(stderr)
		err := cmd.Wait()
		return result{stdout.String() + string(rest), err}
	}
}

// againstItself runs the example as server and as client.
func againstItself(t *testing.T, serverFlags, clientFlags string) (server, client result) {
	target, wait := serve(t, serverFlags)
	client = run(t, clientFlags+target)
	return wait(), client
}

var output = regexp.MustCompile(`^(?:No RDMA device here.*\n)?` +
	`  local address:  (LID 0x\w{4}, QPN 0x\w{6}, PSN 0x\w{6})[,:] (GID \S+)\n` +
	`  remote address: (LID 0x\w{4}, QPN 0x\w{6}, PSN 0x\w{6}), (GID \S+)\n` +
	`(\d+) bytes in \d+\.\d\d seconds = \d+\.\d\d Mbit/sec\n` +
	`(\d+) iters in \d+\.\d\d seconds = \d+\.\d\d usec/iter\n$`)

// requirePlayed checks that both sides succeeded, printed a result and nothing else, and
// saw each other's address.
func requirePlayed(t *testing.T, server, client result) {
	t.Helper()
	require.NoError(t, errors.Join(server.Err, client.Err), "server:\n%sclient:\n%s", server.Output, client.Output)
	s, c := output.FindStringSubmatch(server.Output), output.FindStringSubmatch(client.Output)
	require.NotNil(t, s, server.Output)
	require.NotNil(t, c, client.Output)
	require.Equal(t, s[1:], []string{c[3], c[4], c[1], c[2], c[5], c[6]})
}

// requireFailed checks that a process exited with status 1, and what it said.
func requireFailed(t *testing.T, r result, words string) {
	t.Helper()
	require.EqualError(t, r.Err, "exit status 1", r.Output)
	require.Contains(t, r.Output, words)
}
