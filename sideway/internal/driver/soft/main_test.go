//go:build !rxe

package soft

import (
	"fmt"
	"io"
	"net/rpc"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

// childVariable makes the test binary serve a Host on its standard input and output.
const childVariable = "SOFT_TEST_CHILD"

type pipes struct {
	io.Reader
	io.WriteCloser
}

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		serveHost()
		return
	}
	dir := must(os.MkdirTemp("", "soft"))
	if err := os.Setenv(DirVariable, dir); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		_ = os.RemoveAll(dir)
		os.Exit(code)
	}))
}

func serveHost() {
	h := openHost(Default())
	err := rpc.Register(h)
	if err == nil {
		rpc.ServeConn(pipes{os.Stdin, os.Stdout})
		err = h.close()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// child is a peer on soft0 in another process.
type child struct {
	*peer
	cmd    *exec.Cmd
	client *rpc.Client
}

func startChild(t testing.TB, env ...string) *child {
	cmd := exec.Command(must(os.Executable()))
	cmd.Env = append(append(os.Environ(), childVariable+"=1", "GORACE=atexit_sleep_ms=0"), env...)
	cmd.Stderr = os.Stderr
	client := rpc.NewClient(pipes{must(cmd.StdoutPipe()), must(cmd.StdinPipe())})
	require.NoError(t, cmd.Start())
	c := &child{&peer{t: t, remote: client.Call}, cmd, client}
	t.Cleanup(c.exit)
	return c
}

// exit ends the child in good order.
func (c *child) exit() {
	if c.cmd.ProcessState == nil {
		require.NoError(c.t, c.client.Close())
		require.NoError(c.t, c.cmd.Wait())
	}
}

func (c *child) kill() {
	require.NoError(c.t, c.cmd.Process.Kill())
	require.Error(c.t, c.cmd.Wait())
}

// bothWays runs a test with the second peer in this process, and in another.
func bothWays(t *testing.T, test func(t *testing.T, a, b *peer)) {
	t.Run("one process", func(t *testing.T) {
		a, _ := shaped(t, Shape{})
		b, _ := shaped(t, Shape{})
		test(t, a, b)
	})
	t.Run("two processes", func(t *testing.T) { test(t, newPeer(t, Default()), startChild(t).peer) })
}
