package rsocket_test

import (
	"bytes"
	"errors"
	"flag"
	"io"
	"net"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/sideway/rsocket"
)

// call is one read or write.
type call struct {
	size     int
	deadline time.Duration // none if 0
	try      bool
}

// flow is one direction of a connection.
type flow struct {
	writes, reads []call
	// cutAfter, unless negative, is when another goroutine ends the stream, in the middle of the writes.
	cutAfter time.Duration
}

var (
	genCall = rapid.Custom(func(t *rapid.T) call {
		return call{
			size:     rapid.OneOf(rapid.IntRange(1, 70), rapid.IntRange(1, 5000), rapid.IntRange(16000, 70000)).Draw(t, "size"),
			deadline: rapid.SampledFrom([]time.Duration{0, 0, 0, -1, 20 * time.Microsecond, time.Millisecond}).Draw(t, "deadline"),
			try:      rapid.Bool().Draw(t, "try"),
		}
	})
	genFlow = rapid.Custom(func(t *rapid.T) flow {
		return flow{
			writes:   rapid.SliceOfN(genCall, 0, 40).Draw(t, "writes"),
			reads:    rapid.SliceOfN(genCall, 0, 40).Draw(t, "reads"),
			cutAfter: time.Duration(rapid.IntRange(-500, 500).Draw(t, "cut")) * time.Microsecond,
		}
	})
	genConfig = rapid.Custom(func(t *rapid.T) rsocket.Config {
		sizes := rapid.SampledFrom([]int{0, rsocket.MinBuffer, 5001, 100000})
		cfg := withBuffers(sizes.Draw(t, "read buffer"), sizes.Draw(t, "write buffer"))
		cfg.NoDelay = rapid.Bool().Draw(t, "no delay")
		return cfg
	})
)

// run returns the count, and an error only if it is for good.
func (c call) run(p []byte, setDeadline func(time.Time) error, block, try func([]byte) (int, error)) (int, error) {
	var deadline time.Time
	if c.deadline != 0 {
		deadline = time.Now().Add(c.deadline)
	}
	if err := setDeadline(deadline); err != nil {
		return 0, err
	}
	if c.try {
		block = try
	}
	n, err := block(p[:c.size])
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, rsocket.ErrWouldBlock) {
		return n, nil
	}
	return n, err
}

// transfer is what came of a flow.
type transfer struct {
	written                   int
	got                       []byte
	writeErr, endErr, readErr error
}

func (f flow) start(data []byte, from, to *rsocket.Conn, end func() error) (wait func() transfer) {
	var t transfer
	writing := inBackground(func() error {
		ended := end
		if f.cutAfter >= 0 {
			ended = inBackground(func() error { time.Sleep(f.cutAfter); return end() })
		}
		for i := 0; i < len(f.writes) && t.writeErr == nil; i++ {
			var n int
			n, t.writeErr = f.writes[i].run(data[t.written:], from.SetWriteDeadline, from.Write, from.TryWrite)
			t.written += n
		}
		return ended()
	})
	reading := inBackground(func() error {
		p := make([]byte, 70000)
		for i := 0; ; i++ {
			next := call{size: len(p)}
			if i < len(f.reads) {
				next = f.reads[i]
			}
			n, err := next.run(p, to.SetReadDeadline, to.Read, to.TryRead)
			if t.got = append(t.got, p[:n]...); err != nil {
				return err
			}
		}
	})
	return func() transfer {
		t.endErr, t.readErr = writing(), reading()
		return t
	}
}

func TestRandomCallsLoseRepeatAndReorderNothing(t *testing.T) {
	for name, value := range map[string]string{"rapid.checks": strconv.Itoa(scaled(100, 12)), "rapid.seed": "1", "rapid.nofailfile": "true"} {
		if f := flag.Lookup(name); f.Value.String() == f.DefValue {
			check(f.Value.Set(value))
		}
	}
	data := noise(41 * 70000)
	rapid.Check(t, func(r *rapid.T) {
		client, server := pairWith(t, genConfig.Draw(r, "client"), genConfig.Draw(r, "server"))
		defer reset(client)
		defer reset(server)
		end, fullClose := client.CloseWrite, rapid.Bool().Draw(r, "full close")
		if fullClose {
			end = client.Close
		}
		there, back := genFlow.Draw(r, "there"), genFlow.Draw(r, "back")
		waitThere, waitBack := there.start(data, client, server, end), back.start(data, server, client, server.CloseWrite)
		sent, answered := waitThere(), waitBack()

		require.NoError(r, sent.endErr)
		require.Equal(r, io.EOF, sent.readErr)
		require.True(r, bytes.Equal(data[:sent.written], sent.got), "%d bytes written, %d read", sent.written, len(sent.got))
		if sent.writeErr != nil {
			require.GreaterOrEqual(r, there.cutAfter, time.Duration(0))
			require.True(r, errors.Is(sent.writeErr, net.ErrClosed) || errors.Is(sent.writeErr, syscall.EPIPE), sent.writeErr)
		}
		require.True(r, bytes.HasPrefix(data[:answered.written], answered.got))
		if fullClose && errors.Is(answered.readErr, net.ErrClosed) {
			return
		}
		require.Equal(r, io.EOF, answered.readErr)
		require.Len(r, answered.got, answered.written)
		require.NoError(r, server.Close())
	})
}
