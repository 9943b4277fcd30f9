package rsocket_test

import (
	"errors"
	"fmt"
	"io"
	"os"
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

// packets is a source or a sink that keeps the bounds of messages, as a SEQPACKET or UDP socket does.
type packets struct {
	data []byte
	size int
}

// Read drops the part of a packet that does not fit.
func (s *packets) Read(p []byte) (int, error) {
	if len(s.data) == 0 {
		return 0, io.EOF
	}
	packet := s.data[:min(s.size, len(s.data))]
	s.data = s.data[len(packet):]
	return copy(p, packet), nil
}

func (s *packets) Write(p []byte) (int, error) {
	if len(p) > s.size {
		return 0, syscall.EMSGSIZE
	}
	s.data = append(s.data, p...)
	return len(p), nil
}

func TestCopyFromASourceOfPacketsLosesNothing(t *testing.T) {
	for _, c := range []struct{ buffer, packet int }{{0, 9001}, {0, 32 << 10}, {rsocket.MinBuffer, 9001}} {
		client, server := pairWith(t, withBuffers(c.buffer, c.buffer), withBuffers(c.buffer, c.buffer))
		data := noise(scaled(300, 20) * 9001)
		copied := inBackground(func() error {
			return errors.Join(errOf(io.Copy(client, &packets{data, c.packet})), client.Close())
		})
		requireSame(t, data, must(io.ReadAll(server)))
		require.NoError(t, copied())
	}
}

func TestDeadlineLosesNoPartOfAPacket(t *testing.T) {
	client, server := pairWith(t, calm, withBuffers(rsocket.MinBuffer, 0))
	data := noise(3 * 9001)
	source := &packets{data, 9001}
	require.NoError(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
	taken, err := client.ReadFrom(source)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.EqualValues(t, len(data)-len(source.data), taken)

	require.NoError(t, client.SetWriteDeadline(time.Time{}))
	written := inBackground(func() error { return errors.Join(errOf(client.Write(source.data)), client.Close()) })
	requireSame(t, data, must(io.ReadAll(server)))
	require.NoError(t, written())
}

func TestCloseAccountsForThePartOfAPacketThatFoundNoRoom(t *testing.T) {
	for _, peerReads := range []bool{true, false} {
		client, server := pairWith(t, calm, withBuffers(rsocket.MinBuffer, 0))
		data := noise(9001)
		copied := inBackground(func() error { return errOf(client.ReadFrom(&packets{data, len(data)})) })
		require.NoError(t, server.WaitReadable(t.Context()))
		require.NoError(t, client.SetWriteDeadline(time.Unix(1, 0)))
		require.ErrorIs(t, copied(), os.ErrDeadlineExceeded)
		if peerReads {
			closed := inBackground(client.Close)
			requireSame(t, data, must(io.ReadAll(server)))
			require.NoError(t, closed())
		} else {
			require.NoError(t, client.SetLinger(10*time.Millisecond))
			require.ErrorContains(t, client.Close(), "may not have reached")
			require.ErrorIs(t, errOf(io.ReadAll(server)), syscall.ECONNRESET)
		}
	}
}

func TestCopyToASinkOfPacketsWritesNoMoreAtOnceThanWithTCP(t *testing.T) {
	client, server := pair(t)
	data := noise(100000)
	require.NoError(t, errors.Join(errOf(client.Write(data)), client.Close()))
	sink := &packets{size: 32 << 10}
	require.NoError(t, errOf(io.Copy(sink, server)))
	requireSame(t, data, sink.data)
}
