package rsocket_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/nettest"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestConnKeepsTheContractOfNetConn(t *testing.T) {
	l := listen(t, calm)
	nettest.TestConn(t, func() (c1, c2 net.Conn, stop func(), err error) {
		if c1, err = calm.Dial(t.Context(), l.Addr().String()); err == nil {
			c2, err = l.Accept()
		}
		return c1, c2, func() { _, _ = c1.Close(), c2.Close() }, err
	})
}

func TestEndsNeedNotAgreeOnBuffers(t *testing.T) {
	for _, sizes := range [][4]int{{0, 0, 0, 0}, {2048, 1 << 20, 4099, 2048}, {1 << 20, 2049, 300001, 70001}} {
		client, server := pairWith(t, withBuffers(sizes[0], sizes[1]), withBuffers(sizes[2], sizes[3]))
		echoed := inBackground(func() error { return echo(server) })
		requireEcho(t, client, scaled(1<<20, 150<<10))
		require.NoError(t, echoed())
	}
}

func TestDeviceWithShallowQueuesCarriesAStream(t *testing.T) {
	p := newFaultyPair(t, calm, sidewaytest.Shape{Limits: sideway.Limits{MaxWR: 4}, MaxInlineData: 8})
	echoed := inBackground(func() error { return echo(p.server) })
	requireEcho(t, p.client, 1<<20)
	require.NoError(t, echoed())
}

func TestMessageCountsWrapAround(t *testing.T) {
	cfg := calm
	cfg.NoDelay = true
	p := newFaultyPair(t, cfg, sidewaytest.Shape{})
	data, got := noise(100), make([]byte, 100)
	for p.client.Stats().MessagesSent < uint64(scaled(1<<16+1000, 1000)) {
		for i := range data {
			data[i]++
			must(p.client.Write(data[i : i+1]))
		}
		must(io.ReadFull(p.server, got))
		require.Equal(t, data, got)
	}
}

func TestConcurrentWritesDoNotMix(t *testing.T) {
	const writers, size, count = 8, 3001, 20
	client, server := pairWith(t, withBuffers(0, 4096), withBuffers(4096, 0))
	var writing errgroup.Group
	for writer := range byte(writers) {
		writing.Go(func() (err error) {
			for i := 0; i < count && err == nil; i++ {
				_, err = client.Write(bytes.Repeat([]byte{writer}, size))
			}
			return err
		})
	}
	for range writers * count {
		got := readN(t, server, size)
		require.Equal(t, size, bytes.Count(got, got[:1]))
	}
	require.NoError(t, writing.Wait())
}

// fill writes until the peer has no room, and returns what was taken.
func fill(t *testing.T, c *rsocket.Conn, want int) []byte {
	data := noise(want + 1)
	require.NoError(t, errOf(c.Write(data[:want])))
	n, err := c.TryWrite(data[want:])
	require.Zero(t, n)
	require.Equal(t, rsocket.ErrWouldBlock, err)
	return data[:want]
}

func TestSlowReaderSlowsTheWriter(t *testing.T) {
	client, server := pair(t)
	data := fill(t, client, rsocket.DefaultBuffer)
	brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, client.WaitWritable(brief), context.DeadlineExceeded)

	const half = rsocket.DefaultBuffer / 2
	requireSame(t, data[:half], readN(t, server, half))
	require.NoError(t, client.WaitWritable(enginetest.Context(t)))
	n, err := client.TryWrite(data)
	require.Equal(t, half, n)
	require.Equal(t, rsocket.ErrWouldBlock, err)
}

func TestWaitWritableWaitsForAnotherWritersTurn(t *testing.T) {
	client, _ := pair(t)
	source, feed := io.Pipe()
	copied := inBackground(func() error { return errOf(client.ReadFrom(source)) })
	must(feed.Write([]byte{1}))
	brief, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, client.WaitWritable(brief), context.DeadlineExceeded)

	writable := inBackground(func() error { return client.WaitWritable(enginetest.Context(t)) })
	require.NoError(t, errors.Join(feed.Close(), copied(), writable()))
	require.NoError(t, errOf(client.TryWrite([]byte{2})))
}

func TestTryReadNeverBlocks(t *testing.T) {
	client, server := pair(t)
	p := make([]byte, 8)
	require.Equal(t, rsocket.ErrWouldBlock, errOf(server.TryRead(p)))
	require.NoError(t, server.SetReadDeadline(time.Now().Add(time.Millisecond)))
	require.ErrorIs(t, server.WaitReadable(t.Context()), os.ErrDeadlineExceeded)
	require.NoError(t, server.SetReadDeadline(time.Time{}))

	must(client.Write([]byte("abc")))
	require.NoError(t, server.WaitReadable(enginetest.Context(t)))
	require.Equal(t, "abc", string(p[:must(server.TryRead(p))]))
	require.NoError(t, client.CloseWrite())
	require.NoError(t, server.WaitReadable(enginetest.Context(t)))
	require.Equal(t, io.EOF, errOf(server.TryRead(p)))
}

func TestSmallWritesAreMergedWhileOthersAreInFlight(t *testing.T) {
	const writes = 20
	for noDelay, wantPosts := range map[bool]int{false: 2, true: writes} {
		p := newFaultyPair(t, calm, sidewaytest.Shape{})
		require.NoError(t, p.client.SetNoDelay(noDelay))
		require.NoError(t, p.client.SetKeepAlive(rsocket.KeepAlive{Disable: true}))
		release, before := p.near.Hold(), p.near.Calls(sidewaytest.PostSend)
		data := noise(writes)
		for i := range data {
			must(p.client.Write(data[i : i+1]))
		}
		require.Equal(t, wantPosts, p.near.Calls(sidewaytest.PostSend)-before)
		release() // and no call of the client's sends the rest
		require.Equal(t, data, readN(t, p.server, writes))
		require.LessOrEqual(t, p.near.Calls(sidewaytest.PostSend)-before, wantPosts+1)
	}
}

func TestSendBufferIsNotReusedEarly(t *testing.T) {
	p := newFaultyPair(t, withBuffers(0, rsocket.MinBuffer), sidewaytest.Shape{})
	release := p.near.Hold()
	data := fill(t, p.client, rsocket.MinBuffer)
	release()
	requireSame(t, data, readN(t, p.server, len(data)))
}

func TestReadFromAndWriteToCarryAStream(t *testing.T) {
	client, server := pair(t)
	data := noise(300001)
	sent := inBackground(func() error {
		n, err := client.ReadFrom(iotest.DataErrReader(iotest.HalfReader(bytes.NewReader(data))))
		if n != int64(len(data)) {
			return errors.Join(err, io.ErrShortWrite)
		}
		return errors.Join(err, client.CloseWrite())
	})
	var got bytes.Buffer
	require.EqualValues(t, len(data), must(server.WriteTo(&got)))
	require.NoError(t, sent())
	requireSame(t, data, got.Bytes())
}

// stub is a reader or writer with one answer.
type stub struct {
	n   int
	err error
}

func (s stub) Read([]byte) (int, error)  { return s.n, s.err }
func (s stub) Write([]byte) (int, error) { return s.n, s.err }

func TestFaultyReaderOrWriterLosesNothing(t *testing.T) {
	client, server := pair(t)
	require.Equal(t, os.ErrInvalid, errOf(client.ReadFrom(stub{0, os.ErrInvalid})))
	require.ErrorContains(t, errOf(client.ReadFrom(stub{-1, nil})), "count outside")
	require.ErrorContains(t, errOf(client.ReadFrom(stub{1 << 30, nil})), "count outside")
	must(client.Write([]byte("abcdef")))
	require.ErrorContains(t, errOf(server.WriteTo(stub{7, nil})), "count outside")
	require.Equal(t, os.ErrInvalid, errOf(server.WriteTo(stub{1, os.ErrInvalid})))
	require.Equal(t, io.ErrShortWrite, errOf(server.WriteTo(stub{2, nil})))
	require.Equal(t, "def", string(readN(t, server, 3)))
}

func TestDeadlineEndsAWriteThatWaitsBehindReadFrom(t *testing.T) {
	client, server := pair(t)
	source, feed := io.Pipe()
	copied := inBackground(func() error { return errOf(client.ReadFrom(source)) })
	must(feed.Write([]byte("a")))
	readN(t, server, 1)
	require.Equal(t, rsocket.ErrWouldBlock, errOf(client.TryWrite([]byte("b"))))
	require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Millisecond)))
	require.ErrorIs(t, errOf(client.Write([]byte("b"))), os.ErrDeadlineExceeded)
	require.NoError(t, feed.Close())
	if err := copied(); err != nil {
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	}
}

func TestErrorsAreThoseOfPackageNet(t *testing.T) {
	client, server := pair(t)
	require.Equal(t, client.LocalAddr(), server.RemoteAddr())
	require.Equal(t, "rdma", client.RemoteAddr().Network())
	require.NoError(t, client.SetDeadline(time.Unix(1, 0)))
	var op *net.OpError
	require.ErrorAs(t, errOf(client.Read(make([]byte, 1))), &op)
	require.Equal(t, net.OpError{Op: "read", Net: "rdma", Source: client.LocalAddr(), Addr: server.LocalAddr(), Err: os.ErrDeadlineExceeded}, *op)

	require.NoError(t, server.CloseWrite())
	require.ErrorIs(t, errOf(server.Write([]byte{1})), syscall.EPIPE)
	require.ErrorContains(t, server.SetLinger(-1), "negative")
	require.ErrorContains(t, server.SetKeepAlive(rsocket.KeepAlive{Count: -1}), "negative")

	require.NoError(t, client.Close())
	for _, err := range []error{
		errOf(client.Read(nil)), errOf(client.Write(nil)), errOf(client.TryRead(nil)), errOf(client.WriteTo(io.Discard)),
		client.Close(), client.CloseWrite(), client.SetDeadline(time.Time{}), client.SetNoDelay(true), client.WaitWritable(t.Context()),
	} {
		require.ErrorIs(t, err, net.ErrClosed)
		require.ErrorAs(t, err, &op)
	}
}

func TestSteadyStateAllocatesNothing(t *testing.T) {
	client, server := pair(t)
	echoed := inBackground(func() error { return echo(server) })
	for _, size := range []int{64, 20000} {
		for _, deadlines := range []bool{false, true} {
			p := make([]byte, size)
			round := func() {
				if deadlines {
					check(client.SetDeadline(time.Now().Add(patience)))
				}
				check(exchange(client, p, 4, write, io.ReadFull))
			}
			alloctest.RequireNone(t, scaled(500, 30), round)
		}
	}
	require.NoError(t, errors.Join(client.Close(), echoed()))
}
