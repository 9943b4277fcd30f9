package perf

import (
	"context"
	"io"
	"net/netip"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/rsocket"
)

// streamPipe is an rsocket with the default buffers.
type streamPipe struct {
	device   *sideway.Device
	listener *rsocket.Listener
	conn     *rsocket.Conn
	out, in  []byte
}

func (s *streamPipe) config(source string) rsocket.Config {
	return rsocket.Config{Device: s.device, Source: source, Linger: new(time.Duration(0))}
}

func (s *streamPipe) listen(ctx context.Context, at netip.AddrPort) (_ string, err error) {
	if s.listener, err = s.config("").Listen(ctx, at.String()); err != nil {
		return "", err
	}
	return s.listener.Addr().String(), nil
}

func (s *streamPipe) connect(ctx context.Context, source, address string, size int) (_ []byte, err error) {
	if address == "" {
		s.conn, err = s.listener.AcceptContext(ctx)
	} else {
		s.conn, err = s.config(source).Dial(ctx, address)
	}
	s.out, s.in = make([]byte, size), make([]byte, size)
	return s.out, err
}

func (s *streamPipe) send(_ context.Context, n int) error {
	_, err := s.conn.Write(s.out[:n])
	return err
}

func (*streamPipe) flush(context.Context) error { return nil }

func (s *streamPipe) receive(_ context.Context, n int) ([]byte, error) {
	_, err := io.ReadFull(s.conn, s.in[:n])
	return s.in[:n], errors.WithMessage(err, "the stream ended early")
}

// reset drops the errors of Close, which tell of bytes that nobody wants any more.
func (s *streamPipe) reset() {
	if s.conn != nil {
		_ = s.conn.Close()
	}
	if s.listener != nil {
		_ = s.listener.Close()
	}
}
