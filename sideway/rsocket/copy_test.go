package rsocket_test

import (
	"fmt"
	"io"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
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
