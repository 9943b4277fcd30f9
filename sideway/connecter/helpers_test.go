package connecter_test

import (
	"context"
	"encoding/binary"
	"flag"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		os.Exit(m.Run())
	}
	soft := must(sideway.Open(sideway.SoftDevice))
	if soft.Transport() == sideway.TransportIWARP { // by its profile; an example cannot skip itself
		must(0, flag.Set("test.skip", "^Example$"))
	}
	must(0, soft.Close())
	goleak.VerifyTestMain(m)
}

const (
	loopback = "127.0.0.1:0"
	patience = time.Minute
	rights   = sideway.RemoteRead | sideway.RemoteWrite
)

var (
	calm       = connecter.Config{Timeout: patience}
	transports = []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}
	abilities  = map[qpstate.Transport]sidewaytest.Ability{qpstate.RC: sidewaytest.RC, qpstate.UC: sidewaytest.UC, qpstate.UD: sidewaytest.UD}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func errOf[T any](_ T, err error) error { return err }

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return ctx
}

func requireWords(t testing.TB, err error, words ...string) {
	t.Helper()
	require.Error(t, err)
	for _, word := range words {
		require.ErrorContains(t, err, word)
	}
	require.NotContains(t, err.Error(), "\n")
}

// requireTold checks that err is the peer's, and in which words.
func requireTold(t testing.TB, err error, words ...string) {
	t.Helper()
	require.ErrorAs(t, err, new(*connecter.PeerError))
	requireWords(t, err, words...)
}

// beside runs f on a goroutine, and returns what waits for its result.
func beside(f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}

// tcpPair returns both ends of a connection on loopback.
func tcpPair(t testing.TB) (accepted, dialed net.Conn) {
	l := must(net.Listen("tcp", loopback))
	defer l.Close()
	dialed = must(net.Dial("tcp", l.Addr().String()))
	accepted = must(l.Accept())
	t.Cleanup(func() { _, _ = accepted.Close(), dialed.Close() })
	return accepted, dialed
}

func connPair(t testing.TB) (server, client *connecter.Conn) {
	a, b := tcpPair(t)
	return connecter.Server(a, calm), connecter.Client(b, calm)
}

func listen(t testing.TB, cfg connecter.Config) *connecter.Listener {
	l := must(cfg.Listen(t.Context(), loopback))
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

// bothRoles runs a test with our Conn as the listener and as the dialer, and the raw other end.
func bothRoles(t *testing.T, test func(t *testing.T, c *connecter.Conn, raw net.Conn, listening bool)) {
	t.Run("listening", func(t *testing.T) {
		a, b := tcpPair(t)
		test(t, connecter.Server(a, calm), b, true)
	})
	t.Run("dialing", func(t *testing.T) {
		a, b := tcpPair(t)
		test(t, connecter.Client(b, calm), a, false)
	})
}

func framed(body string) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...)
}

func writeRaw(conn net.Conn, body string) { must(conn.Write(framed(body))) }

func readRaw(conn net.Conn) string {
	header := make([]byte, 8)
	must(io.ReadFull(conn, header))
	body := make([]byte, binary.LittleEndian.Uint64(header))
	must(io.ReadFull(conn, body))
	return string(body)
}

// end is a queue pair with a PD, CQs and memory of its own.
type end struct {
	pd             *sideway.PD
	sendCQ, recvCQ *sideway.CQ
	mr             *sideway.MR
	builder        sideway.QPBuilder
	qp             *sideway.QP
	opts           connecter.Options
	link           connecter.Link
	err            error
}

// The parts of an end's memory.
const (
	inbox = iota * 1024
	outbox
	board
	memorySize
)

func newEnd(dev *sideway.Device, transport qpstate.Transport) *end {
	e := &end{pd: must(dev.AllocPD()), sendCQ: must(dev.CQBuilder().Build()), recvCQ: must(dev.CQBuilder().Build())}
	e.mr = must(e.pd.AllocMR(memorySize, rights))
	e.builder = e.pd.QPBuilder().SendCQ(e.sendCQ).RecvCQ(e.recvCQ).MaxSendWR(4).MaxRecvWR(4)
	e.qp = must(e.builder.Transport(transport).Build())
	e.opts.Access, e.opts.BeforeReady = rights, e.postReceive
	return e
}

func newEnds(t testing.TB, transport qpstate.Transport) (a, b *end) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev := sidewaytest.Open(t)
	return newEnd(dev, transport), newEnd(dev, transport)
}

func (e *end) close(t testing.TB) {
	for _, object := range []io.Closer{e.pd, e.sendCQ, e.recvCQ} {
		require.NoError(t, object.Close())
	}
}

func (e *end) postReceive(qp *sideway.QP) error {
	batch := qp.RecvBatch()
	batch.Recv(1, e.mr.Range(inbox, 1024))
	return batch.Post()
}

func (e *end) connect(ctx context.Context, c *connecter.Conn) error {
	e.link, e.err = c.Connect(ctx, e.qp, e.opts)
	return e.err
}

// join connects a as the listener to b, and leaves the results in the ends.
func join(t testing.TB, server, client *connecter.Conn, a, b *end) {
	ctx := patient(t)
	wait := beside(func() error { return a.connect(ctx, server) })
	_, _ = b.connect(ctx, client), wait()
}

func meet(t testing.TB, a, b *end) {
	server, client := connPair(t)
	join(t, server, client, a, b)
}

func (e *end) stage(text string) sideway.Buffer {
	return e.mr.Range(outbox, copy(e.mr.Bytes()[outbox:], text))
}

func (e *end) post(t testing.TB, add func(*sideway.Batch)) {
	t.Helper()
	batch := e.qp.Batch()
	add(batch)
	require.NoError(t, batch.Post())
	require.NoError(t, sidewaytest.Next(t, e.sendCQ).Err())
}

func (e *end) say(t testing.TB, text string) {
	t.Helper()
	e.post(t, func(b *sideway.Batch) {
		if e.qp.Transport() == qpstate.UD {
			b.SendTo(2, e.stage(text), e.link.Destination)
		} else {
			b.Send(2, e.stage(text))
		}
	})
}

func (e *end) hear(t testing.TB, text string) {
	t.Helper()
	done := sidewaytest.Next(t, e.recvCQ)
	require.NoError(t, done.Err())
	got := e.mr.Bytes()[inbox:][:done.Len()]
	if e.qp.Transport() == qpstate.UD {
		got = must(done.Datagram(got)).Payload
	}
	require.Equal(t, text, string(got))
}

// requireTalk proves a connection with a message each way.
func requireTalk(t testing.TB, a, b *end) {
	t.Helper()
	require.NoError(t, a.err)
	require.NoError(t, b.err)
	a.say(t, "ping")
	b.hear(t, "ping")
	b.say(t, "pong")
	a.hear(t, "pong")
}

func requireState(t testing.TB, want qpstate.State, ends ...*end) {
	t.Helper()
	for _, e := range ends {
		require.Equal(t, want, must(e.qp.QueryState()))
	}
}

func eachTransport(t *testing.T, test func(t *testing.T, transport qpstate.Transport)) {
	for _, transport := range transports {
		t.Run(transport.String(), func(t *testing.T) {
			sidewaytest.Needs(t, abilities[transport])
			test(t, transport)
		})
	}
}
