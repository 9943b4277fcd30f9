package endpoint_test

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

// This file has the tests that run wherever a server can: in this process or another, on any
// device and link.

const (
	roleVariable    = "ENDPOINT_TEST_ROLE"
	addressVariable = "ENDPOINT_TEST_ADDRESS"
	exportedSize    = 1 << 20
	pastChunk       = 256<<10 + 1
)

// roles are what a child process can do with its first connection.
var roles = map[string]func(context.Context, *endpoint.Endpoint) error{
	"echo":  echo,
	"stall": stall,
}

// childQueue gets the completions of a child's posted receives.
var childQueue endpoint.CompletionQueue

func playRole(role string) error {
	if role == actorRole {
		return playActor()
	}
	l, err := patient(endpoint.Config{Bindings: endpoint.Bindings{Receive: &childQueue}}).Listen(context.Background(), os.Getenv(addressVariable))
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	return errors.Join(serve(context.Background(), l, roles[role]), l.Close())
}

// serve accepts one request, with some exported memory in its answer.
func serve(ctx context.Context, l *endpoint.Listener, role func(context.Context, *endpoint.Endpoint) error) error {
	e, err := l.Next(ctx)
	if err != nil {
		return err
	}
	defer e.Close()
	if err := e.Enable(); err != nil {
		return err
	}
	mr, err := e.Export(pattern(0, exportedSize), sideway.RemoteRead|sideway.RemoteWrite)
	if err != nil {
		return err
	}
	key, _ := mr.Remote().MarshalBinary() // fails only for a wrong range
	if err := e.Accept(ctx, key); err != nil {
		return err
	}
	if err := role(ctx, e); !errors.Is(err, io.EOF) {
		return err
	}
	return e.Shutdown(ctx)
}

// echo sends back each message, and each notice as a message.
func echo(ctx context.Context, e *endpoint.Endpoint) error {
	var g errgroup.Group
	repeat := func(get func() ([]byte, error)) {
		g.Go(func() error {
			for {
				p, err := get()
				if err == nil {
					err = e.Send(ctx, p)
				}
				if err != nil {
					return err
				}
			}
		})
	}
	repeat(func() ([]byte, error) { return e.RecvMessage(ctx) })
	repeat(func() ([]byte, error) {
		value, err := e.RecvNotice(ctx)
		return binary.BigEndian.AppendUint64(nil, value), err
	})
	return g.Wait()
}

// stall sends a small message and begins a large one, and receives nothing.
func stall(ctx context.Context, e *endpoint.Endpoint) error {
	return errors.Join(e.Send(ctx, []byte("last words")), e.Send(ctx, make([]byte, 32<<20)))
}

// child is a process, with its output and input.
type child struct {
	*exec.Cmd
	io.Reader
	io.WriteCloser
}

// spawn starts a server in another process, and returns its address.
func spawn(t testing.TB, role string) (child, string) {
	program, err := os.Executable()
	require.NoError(t, err)
	cmd := exec.Command(program)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, addressVariable+"="+enginetest.Address(t), "GORACE=atexit_sleep_ms=0")
	cmd.Stderr = os.Stderr
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	in, err := cmd.StdinPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() }) // it has most often exited
	address, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	return child{cmd, out, in}, strings.TrimSpace(address)
}

// client is connected to serve.
type client struct {
	*endpoint.Endpoint
	queue    *endpoint.CompletionQueue
	exported sideway.RemoteBuffer
}

func dialServer(t testing.TB, cfg endpoint.Config, address string) client {
	cfg, queue := queued(patient(cfg))
	e, err := cfg.Dial(enginetest.Context(t), address, nil)
	require.NoError(t, err)
	c := client{Endpoint: closeLater(t, e), queue: queue}
	require.NoError(t, c.exported.UnmarshalBinary(e.PeerData()))
	return c
}

// runSuite runs the tests with an echo server of this process.
func runSuite(t *testing.T, clientCfg, serverCfg endpoint.Config) {
	l := listen(t, serverCfg)
	served := start(func() error { return serve(t.Context(), l, echo) })
	dialServer(t, clientCfg, l.Addr().String()).suite(t)
	require.NoError(t, <-served)
}

func (c client) suite(t *testing.T) {
	_ = t.Run("messages keep their bounds", c.testSizes) &&
		t.Run("a flood keeps its order", c.testFlood) &&
		t.Run("a short receive is truncated", c.testTruncation) &&
		t.Run("reads and writes", c.testReadAndWrite) &&
		t.Run("scattered blocks", c.testBlocks)
	require.NoError(t, c.Shutdown(enginetest.Context(t)))
}

func (c client) testSizes(t *testing.T) {
	ctx, limit := enginetest.Context(t), c.EagerLimit()
	for i, size := range []int{0, 1, 244, 245, 2036, 2037, limit - 1, limit, limit + 1, large, pastChunk, inPlace} {
		want, got := pattern(i, size), make([]byte, size+1)
		require.NoError(t, c.Send(ctx, want))
		n, err := c.Recv(ctx, got)
		require.NoError(t, err)
		requireBytes(t, want, got[:n])

		into := registered(t, c.Endpoint, make([]byte, size))
		n, err = c.Do(ctx, endpoint.Send(registered(t, c.Endpoint, want)))
		require.NoError(t, err)
		require.Equal(t, size, n)
		n, err = c.Do(ctx, endpoint.Recv(into))
		require.NoError(t, err)
		requireBytes(t, want, into.Bytes()[:n])
	}
}

func (c client) testFlood(t *testing.T) {
	const count = 600
	message := func(i int) []byte {
		if i%100 == 50 {
			return pattern(i, large)
		}
		return pattern(i, i)
	}
	for i := range count {
		require.NoError(t, c.Post(uint64(i), endpoint.Send(message(i))))
	}
	for i := range count {
		requireMessage(t, c.Endpoint, message(i))
	}
	seen := map[uint64]bool{}
	for range count {
		done := next(t, c.queue)
		require.NoError(t, done.Err)
		require.Len(t, message(int(done.ID)), done.Len)
		seen[done.ID] = true
	}
	require.Len(t, seen, count)
}

func (c client) testTruncation(t *testing.T) {
	ctx := enginetest.Context(t)
	for _, sizes := range [][2]int{{50, 0}, {50, 49}, {large, 0}, {large, 10}, {large, large - 1}, {pulled, 0}, {pulled, 10}, {inPlace, 10}} {
		want, got := pattern(1, sizes[0]), make([]byte, sizes[1]+1)
		require.NoError(t, c.Send(ctx, want))
		n, err := c.Recv(ctx, got[:sizes[1]])
		require.Equal(t, &endpoint.TruncatedError{Len: sizes[0], Cap: sizes[1]}, err)
		requireBytes(t, want[:sizes[1]], got[:n])
		require.Zero(t, got[sizes[1]])
	}
}

func (c client) testReadAndWrite(t *testing.T) {
	ctx := enginetest.Context(t)
	for i, size := range []int{0, 1, 300, eager, eager + 1, pastChunk} {
		want, got, place := pattern(i+1, size), make([]byte, size), c.exported.Range(7, size)
		require.NoError(t, c.Write(ctx, want, place))
		require.NoError(t, c.Read(ctx, got, place))
		requireBytes(t, want, got)

		buf := registered(t, c.Endpoint, want)
		for _, op := range []endpoint.Op{endpoint.Write(buf, place), endpoint.Read(got, place)} {
			_, err := c.Do(ctx, op.Notify(uint64(size)<<32))
			require.NoError(t, err)
			requireMessage(t, c.Endpoint, binary.BigEndian.AppendUint64(nil, uint64(size)<<32))
		}
	}
}

func (c client) testBlocks(t *testing.T) {
	const count, size = 2000, 96
	source, sink := registered(t, c.Endpoint, pattern(9, count*size)), registered(t, c.Endpoint, make([]byte, count*size))
	scatter := func(b sideway.Buffer) (blocks []endpoint.Block) {
		for i := range count {
			blocks = append(blocks, endpoint.Block{}, endpoint.Block{
				Local:  b.MR().Range(b.Offset()+i*size, size),
				Remote: c.exported.Range(i*7919%count*500, size),
			})
		}
		return blocks
	}
	for id, op := range []endpoint.Op{endpoint.WriteBlocks(scatter(source)), endpoint.ReadBlocks(scatter(sink))} {
		require.NoError(t, c.Post(uint64(id), op))
		want := endpoint.Completion{ID: uint64(id), Kind: endpoint.KindWrite - endpoint.Kind(id), Endpoint: c.Endpoint, Len: count * size}
		require.True(t, want == next(t, c.queue))
	}
	requireBytes(t, source.Bytes(), sink.Bytes())
	second := make([]byte, size)
	require.NoError(t, c.Read(enginetest.Context(t), second, c.exported.Range(7919%count*500, size)))
	requireBytes(t, source.Bytes()[size:2*size], second)
	require.Zero(t, c.queue.Poll(make([]endpoint.Completion, 1)))
}

func TestOneProcess(t *testing.T) { runSuite(t, endpoint.Config{}, endpoint.Config{}) }

func TestTwoProcesses(t *testing.T) {
	cmd, address := spawn(t, "echo")
	dialServer(t, endpoint.Config{}, address).suite(t)
	require.NoError(t, cmd.Wait())
}

func TestEndsNeedNotAgreeOnTheirLimits(t *testing.T) {
	runSuite(t, endpoint.Config{Frames: 4, EagerLimit: 1100, RecvBuffer: 4400}, endpoint.Config{Frames: 255, EagerLimit: 20000})
}

func TestKilledPeerFailsEveryOperationAndIsNoEOF(t *testing.T) {
	cmd, address := spawn(t, "stall")
	c := dialServer(t, endpoint.Config{}, address)
	await(t, c.Endpoint, hasRendezvous)
	requireMessage(t, c.Endpoint, []byte("last words"))

	ops := []endpoint.Op{endpoint.Send(pattern(1, large)), endpoint.RecvNotice(), endpoint.Recv(make([]byte, 32<<20)), endpoint.Recv([]byte{0})}
	// The last of these is sure to be cut off, as its notice finds no room.
	for range 257 {
		ops = append(ops, endpoint.Read([]byte{0}, c.exported).Notify(1))
	}
	for id, op := range ops {
		require.NoError(t, c.Post(uint64(id), op))
	}
	await(t, c.Endpoint, func(s endpoint.State) bool { return s.Unexpected == 0 })
	require.NoError(t, cmd.Process.Kill())

	isDeath := func(err error) bool { return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.ETIMEDOUT) }
	errs := map[uint64]error{}
	for range ops {
		done := next(t, c.queue)
		errs[done.ID] = done.Err
		require.True(t, done.Err == nil || isDeath(done.Err), "%v: %v", done.Kind, done.Err)
	}
	require.Len(t, errs, len(ops))
	for _, id := range []int{0, 1, 3, len(ops) - 1} {
		require.Error(t, errs[uint64(id)], id)
	}
	<-c.Done()
	_, err := c.Recv(t.Context(), nil)
	for _, err := range []error{err, c.Err(), c.Send(t.Context(), nil), c.Shutdown(t.Context())} {
		require.True(t, isDeath(err), "%v", err)
	}
}
