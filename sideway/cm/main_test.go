package cm_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const (
	serveEnv = "CM_TEST_SERVE"
	patience = time.Minute
)

// roles make the test binary a server, on the address in that variable and until its input ends.
var roles = map[string]func(ctx context.Context, address string){serveEnv: serveAsChild}

// host is an address of the device under test.
var host netip.Addr

func TestMain(m *testing.M) {
	for env, role := range roles {
		if address := os.Getenv(env); address != "" {
			ctx, cancel := context.WithCancel(context.Background())
			go func() {
				must(io.Copy(io.Discard, os.Stdin))
				cancel()
			}()
			role(ctx, address)
			return
		}
	}
	if os.Getenv(sideway.DeviceEnv) == "" {
		check(os.Setenv(sideway.DeviceEnv, sideway.SoftDevice))
	}
	dir := must(os.MkdirTemp("", "cm"))
	check(os.Setenv(soft.DirVariable, dir))
	dev := must(sideway.Open(""))
	host = must(testbed.Host(dev))
	check(dev.Close())
	goleak.VerifyTestMain(m, goleak.Cleanup(func(code int) {
		check(os.RemoveAll(dir))
		os.Exit(code)
	}))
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

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

// keep fails the test on an error, and closes the object when the test ends.
func keep[T io.Closer](v T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, v.Close()) })
		return v
	}
}

// portSpaces returns those that the device under test has.
func portSpaces(t testing.TB) []cm.PortSpace {
	spaces := []cm.PortSpace{cm.TCP}
	if sidewaytest.Has(t, sidewaytest.UD) {
		spaces = append(spaces, cm.UDP)
	}
	if sidewaytest.Open(t).Transport() != sideway.TransportIWARP {
		spaces = append(spaces, cm.IB)
	}
	return spaces
}

func at(port uint16) netip.AddrPort { return netip.AddrPortFrom(host, port) }

func listen(t testing.TB, cfg cm.Config) *cm.Listener {
	t.Helper()
	return keep(cfg.Listen(patient(t), at(0).String()))(t)
}

func resolve(t testing.TB, cfg cm.Config, addr netip.AddrPort) *cm.ID {
	t.Helper()
	return keep(cfg.Resolve(patient(t), addr.String()))(t)
}

// inBackground starts f, and returns a function that waits for its error.
func inBackground(f func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return sync.OnceValue(func() error { return <-result })
}

// request starts to connect client, and returns the listener's side and the wait for the client's.
func request(t testing.TB, l *cm.Listener, client *cm.ID, params cm.Params) (*cm.ID, func() error) {
	t.Helper()
	ctx := patient(t)
	connected := inBackground(func() error { return client.Connect(ctx, params) })
	return keep(l.Next(ctx))(t), connected
}

func pairWith(t testing.TB, clientCfg, serverCfg cm.Config, connect, accept cm.Params) (client, server *cm.ID) {
	t.Helper()
	l := listen(t, serverCfg)
	client = resolve(t, clientCfg, l.Addr())
	server, connected := request(t, l, client, connect)
	require.NoError(t, server.Accept(patient(t), accept))
	require.NoError(t, connected())
	return client, server
}

func pair(t testing.TB) (client, server *cm.ID) {
	t.Helper()
	return pairWith(t, cm.Config{}, cm.Config{}, cm.Params{}, cm.Params{})
}

func awaitEnd(t testing.TB, id *cm.ID) error {
	t.Helper()
	select {
	case <-id.Done():
	case <-time.After(patience):
		t.Fatal("the id did not end")
	}
	require.Equal(t, id.Err(), context.Cause(id.Context()))
	return id.Err()
}

// carry sends text from one id to the other, and checks that it arrives.
func carry(t testing.TB, from, to *cm.ID, text string) {
	t.Helper()
	in := must(to.RegisterMessages(make([]byte, 256)))
	require.NoError(t, to.PostRecv(1, in.All()))
	require.NoError(t, from.PostSend(2, must(from.RegisterMessages([]byte(text))).All()))
	got, err := to.WaitRecv(patient(t))
	require.NoError(t, err)
	require.Equal(t, text, string(in.Bytes()[:got.Len()]))
	sent, err := from.WaitSend(patient(t))
	require.NoError(t, err)
	require.Equal(t, []uint64{1, 2}, []uint64{got.ID, sent.ID})
}

func padded(data []byte, size int) []byte {
	return append(data[:len(data):len(data)], make([]byte, size-len(data))...)
}

// The first byte of a request's private data tells the test server what to do.
const (
	doEcho   = iota // answer with a buffer to write and one to read, and echo messages
	doReject        // with the request's own data
	doClose
	doIgnore
	doBurst // send burstSize one-byte messages and leave at once
	doLeave // answer with a buffer to write, and leave as soon as a receive completes
)

const (
	burstSize = 32
	leaveSize = 1 << 20
	readable  = "read me"
)

func command(what byte) cm.Params { return cm.Params{}.PrivateData([]byte{what}) }

// serve returns once the listener is closed and every connection has ended.
func serve(ctx context.Context, l *cm.Listener) {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	for {
		id, err := l.Next(ctx)
		if err != nil {
			return
		}
		handlers.Go(func() {
			_ = handle(ctx, id) // clients leave at any moment, and judge the rest themselves
			if err := id.Close(); err != nil {
				log.Fatal(err)
			}
		})
	}
}

func handle(ctx context.Context, id *cm.ID) error {
	switch data := id.Peer().PrivateData; data[0] {
	case doEcho:
		return echo(ctx, id)
	case doReject:
		return id.Reject(data)
	case doIgnore:
		<-ctx.Done()
	case doBurst:
		return burst(ctx, id)
	case doLeave:
		return leave(ctx, id)
	}
	return nil
}

func echo(ctx context.Context, id *cm.ID) error {
	if _, err := id.CreateQP(cm.QPConfig{MaxSendWR: 2, MaxRecvWR: 2}); err != nil {
		return err
	}
	mr := must(id.RegisterWrite(make([]byte, 512)))
	copy(mr.Bytes()[256:], readable)
	keys := must(mr.Remote().Range(256, 256).MarshalBinary())
	keys = must(must(id.RegisterRead(mr.Bytes()[256:])).Remote().AppendBinary(keys))
	err := id.PostRecv(0, mr.Range(0, 256))
	if err == nil {
		err = id.Accept(ctx, cm.Params{}.PrivateData(keys))
	}
	for err == nil {
		var got sideway.Completion
		if got, err = id.WaitRecv(ctx); err == nil {
			err = id.PostSend(0, mr.Range(0, got.Len()))
		}
		if err == nil {
			_, err = id.WaitSend(ctx)
		}
		if err == nil {
			err = id.PostRecv(0, mr.Range(0, 256))
		}
	}
	return err
}

// leave polls, since that is the quickest way to learn of a message.
func leave(ctx context.Context, id *cm.ID) error {
	qp, err := id.CreateQP(cm.QPConfig{})
	if err != nil {
		return err
	}
	mr := must(id.RegisterWrite(make([]byte, leaveSize+1)))
	err = id.PostRecv(0, mr.Range(leaveSize, 1))
	if err == nil {
		err = id.Accept(ctx, cm.Params{}.PrivateData(must(mr.Remote().Range(0, leaveSize).MarshalBinary())))
	}
	done := make([]sideway.Completion, 1)
	for n := 0; n == 0 && err == nil; {
		n, err = qp.RecvCQ().Poll(done)
	}
	return err
}

func burst(ctx context.Context, id *cm.ID) error {
	if err := id.Accept(ctx, cm.Params{}); err != nil {
		return err
	}
	return sendBurst(ctx, id)
}

func sendBurst(ctx context.Context, id *cm.ID) error {
	mr := must(id.RegisterMessages(make([]byte, burstSize)))
	for i := range burstSize {
		mr.Bytes()[i] = byte(i)
		if err := id.PostSend(0, mr.Range(i, 1)); err != nil {
			return err
		}
	}
	for range burstSize {
		if _, err := id.WaitSend(ctx); err != nil {
			return err
		}
	}
	return nil
}

func serveAsChild(ctx context.Context, address string) {
	l := must(cm.Listen(address))
	fmt.Println(l.Addr())
	serve(ctx, l)
	fmt.Println(l.Err())
	check(l.Close())
}

// serveHere runs the test server in this process.
func serveHere(t testing.TB, cfg cm.Config) netip.AddrPort {
	l := listen(t, cfg)
	ctx, cancel := context.WithCancel(context.Background())
	wait := inBackground(func() error { serve(ctx, l); return nil })
	t.Cleanup(func() { cancel(); _ = wait() })
	return l.Addr()
}

// child is this test binary in another process.
type child struct {
	addr netip.AddrPort
	cmd  *exec.Cmd
	out  *bufio.Reader
}

func startChild(t testing.TB, env string, addr netip.AddrPort) *child {
	t.Helper()
	cmd := exec.Command(must(os.Executable()))
	cmd.Env = append(os.Environ(), env+"="+addr.String(), "GORACE=atexit_sleep_ms=0")
	cmd.Stderr = os.Stderr
	in, out := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		if cmd.ProcessState == nil {
			require.NoError(t, in.Close())
			require.NoError(t, cmd.Wait())
		}
	})
	c := &child{cmd: cmd, out: bufio.NewReader(out)}
	c.addr = netip.MustParseAddrPort(c.readLine(t))
	return c
}

func (c *child) readLine(t testing.TB) string {
	line, _, err := c.out.ReadLine()
	require.NoError(t, err)
	return string(line)
}

func (c *child) kill(t testing.TB) {
	require.NoError(t, c.cmd.Process.Kill())
	require.Error(t, c.cmd.Wait())
}
