package rsocket_test

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const (
	patience = enginetest.Patience
	tick     = time.Millisecond
	// childEnv holds the job of a test binary that runs as another test's peer.
	childEnv = "RSOCKET_TEST_CHILD"
)

// calm is for tests that are not about the keepalive, on a machine that may stall for seconds.
// Its buffers are the same on every port.
var calm = rsocket.Config{ReadBuffer: rsocket.DefaultBuffer, WriteBuffer: rsocket.DefaultBuffer, KeepAlive: rsocket.KeepAlive{Count: 20}, Linger: new(patience)}

func TestMain(m *testing.M) {
	if text := os.Getenv(childEnv); text != "" {
		var j job
		check(json.Unmarshal([]byte(text), &j))
		roles[j.Role](j)
		return
	}
	enginetest.Main(m)
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func errOf[T any](_ T, err error) error { return err }

// scaled picks a count for the software device, or for the virtual machine.
func scaled(soft, kernel int) int {
	if enginetest.OnSoft() {
		return soft
	}
	return kernel
}

func onIWARP(t testing.TB) bool { return sidewaytest.Open(t).Transport() == sideway.TransportIWARP }

func withBuffers(read, write int) rsocket.Config {
	cfg := calm
	cfg.ReadBuffer, cfg.WriteBuffer = cmp.Or(read, cfg.ReadBuffer), cmp.Or(write, cfg.WriteBuffer)
	return cfg
}

// keep resets a connection at the end of the test, unless that has closed it.
func keep(t testing.TB, c *rsocket.Conn) *rsocket.Conn {
	t.Cleanup(func() { reset(c) })
	return c
}

func reset(c *rsocket.Conn) { _, _ = c.SetLinger(0), c.Close() }

func listenAt(t testing.TB, cfg rsocket.Config, address string) *rsocket.Listener {
	l := must(cfg.Listen(t.Context(), address))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func listen(t testing.TB, cfg rsocket.Config) *rsocket.Listener {
	if cfg.Device != nil {
		return listenAt(t, cfg, sidewaytest.HostPort(t, cfg.Device))
	}
	return listenAt(t, cfg, enginetest.Address(t))
}

func dial(t testing.TB, cfg rsocket.Config, address string) *rsocket.Conn {
	c, err := cfg.Dial(enginetest.Context(t), address)
	require.NoError(t, err)
	return keep(t, c)
}

func accept(t testing.TB, l *rsocket.Listener) *rsocket.Conn {
	c, err := l.AcceptContext(enginetest.Context(t))
	require.NoError(t, err)
	return keep(t, c)
}

func pairWith(t testing.TB, clientCfg, serverCfg rsocket.Config) (client, server *rsocket.Conn) {
	l := listen(t, serverCfg)
	defer l.Close()
	return dial(t, clientCfg, l.Addr().String()), accept(t, l)
}

func pair(t testing.TB) (client, server *rsocket.Conn) { return pairWith(t, calm, calm) }

// faultyPair is a pair on two software devices of the test's own.
type faultyPair struct {
	client, server *rsocket.Conn
	near, far      *sidewaytest.Device
}

func newFaultyPair(t testing.TB, cfg rsocket.Config, shape sidewaytest.Shape) faultyPair {
	p := faultyPair{near: sidewaytest.NewDevice(t, shape), far: sidewaytest.NewDevice(t, shape)}
	sidewaytest.CheckLeaks(t, p.near.Device)
	sidewaytest.CheckLeaks(t, p.far.Device)
	p.client, p.server = sidewaytest.StreamPairOn(t, p.near.Device, p.far.Device, cfg)
	return p
}

func inBackground(f func() error) (wait func() error) {
	var g errgroup.Group
	g.Go(f)
	return g.Wait
}

// noise is the same bytes for the same size.
func noise(size int) []byte {
	p := make([]byte, size)
	must(rand.NewChaCha8([32]byte{byte(size), byte(size >> 8)}).Read(p))
	return p
}

func readN(t testing.TB, r io.Reader, n int) []byte {
	t.Helper()
	p := make([]byte, n)
	require.NoError(t, errOf(io.ReadFull(r, p)))
	return p
}

func requireSame(t testing.TB, want, got []byte) {
	t.Helper()
	require.Len(t, got, len(want))
	require.Equal(t, sha256.Sum256(want), sha256.Sum256(got))
}

// oddSizes are those of successive writes.
var oddSizes = []int{1, 3, 64, 65, 100, 4097, 7, 16383, 70001, 2, 1021}

func writeOddly(w io.Writer, p []byte) error {
	for i := 0; len(p) > 0; i++ {
		n, err := w.Write(p[:min(len(p), oddSizes[i%len(oddSizes)])])
		if p = p[n:]; err != nil {
			return err
		}
	}
	return nil
}

// requireEcho sends size bytes and half-closes, and requires the same back, and a clean end.
func requireEcho(t testing.TB, c *rsocket.Conn, size int) {
	t.Helper()
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	data := noise(size)
	written := inBackground(func() error { return errors.Join(writeOddly(c, data), c.CloseWrite()) })
	got, err := io.ReadAll(c)
	require.NoError(t, errors.Join(err, written(), c.Close()))
	requireSame(t, data, got)
}

func echo(c net.Conn) error { return errors.Join(errOf(io.Copy(c, c)), c.Close()) }

// job is what a child process does. It listens on Address, prints where, and serves until its input ends.
type job struct {
	Role                string
	Address             string
	KeepAlive           rsocket.KeepAlive // calm by default
	Buffer, Size, Count int
}

func (j job) config() rsocket.Config {
	cfg := withBuffers(j.Buffer, j.Buffer)
	cfg.KeepAlive = cmp.Or(j.KeepAlive, cfg.KeepAlive)
	return cfg
}

var roles = map[string]func(job){
	"echo": func(j job) { j.serve(func(c net.Conn) { _ = echo(c) }) },
	"write and exit": func(j job) {
		j.serve(func(c net.Conn) {
			check(errors.Join(writeOddly(c, noise(j.Size)), c.Close()))
			os.Exit(0)
		})
	},
	"write and stay": func(j job) { j.serve(func(c net.Conn) { check(writeOddly(c, noise(j.Size))) }) },
}

func (j job) serve(handle func(net.Conn)) {
	l := must(j.config().ListenAuto(context.Background(), j.Address))
	fmt.Println(l.Addr())
	go func() {
		for {
			go handle(must(l.Accept()))
		}
	}()
	must(io.Copy(io.Discard, os.Stdin))
}

func (j job) command(env ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(append(os.Environ(), env...), childEnv+"="+string(must(json.Marshal(j))), "GORACE=atexit_sleep_ms=0")
	return cmd
}

type child struct {
	*exec.Cmd
	line string // the first that it printed, which for a server is its address
}

func startChild(t testing.TB, j job, env ...string) child {
	if j.Address == "" {
		j.Address = rsocket.Prefix + enginetest.Address(t)
	}
	cmd := j.command(env...)
	cmd.Stderr = os.Stderr
	must(cmd.StdinPipe())
	output := must(cmd.StdoutPipe())
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	return child{cmd, strings.TrimSpace(line)}
}
