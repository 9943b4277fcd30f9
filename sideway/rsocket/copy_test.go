package rsocket_test

import (
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/rsocket"
)

func TestReadFromTakesOnlyEOFItselfForTheEnd(t *testing.T) {
	client, _ := pair(t)
	cut := fmt.Errorf("the source was cut short: %w", io.EOF)
	require.Equal(t, cut, errOf(client.ReadFrom(stub{0, cut})))
}

func TestReadFromFailsOnlyIfThePeerClosedBeforeTheLastByte(t *testing.T) {
	for rest, want := range map[stub]error{{0, io.EOF}: nil, {1, nil}: syscall.EPIPE} {
		f, conn := foreignPair(t, listen(t, calm))
		f.next() // the second half
		// These bytes use up the peer's only offer, so the close comes before any more is read.
		source := io.MultiReader(io.LimitReader(stub{1 << 10, nil}, slotsAt), rest)
		copied := inBackground(func() error { return errOf(conn.ReadFrom(source)) })
		for got := uint32(0); got < slotsAt; {
			got += f.next()
		}
		f.say(opControl)
		require.ErrorIs(t, copied(), want)
	}
}

func TestEndOfTheStreamEndsAWriteThatWaitsBehindReadFrom(t *testing.T) {
	for want, end := range map[error]func(client, server *rsocket.Conn){
		syscall.EPIPE:      func(client, _ *rsocket.Conn) { check(client.CloseWrite()) },
		syscall.ECONNRESET: func(_, server *rsocket.Conn) { reset(server) },
	} {
		client, server := pair(t)
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(patience)))
		source, feed := io.Pipe()
		copied := inBackground(func() error { return errOf(client.ReadFrom(source)) })
		must(feed.Write([]byte("a")))
		written := inBackground(func() error { return errOf(client.Write([]byte("b"))) })
		readN(t, server, 1)
		end(client, server)
		require.ErrorIs(t, written(), want)
		require.NoError(t, feed.Close())
		if err := copied(); err != nil {
			require.ErrorIs(t, err, want)
		}
	}
}
