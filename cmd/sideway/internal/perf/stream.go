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

// streamConnection is an rsocket with the default buffers.
type streamConnection struct {
	device   *sideway.Device
	listener *rsocket.Listener
	conn     *rsocket.Conn
	out, in  []byte
}

func (s *streamConnection) config(source string) rsocket.Config {
	return rsocket.Config{Device: s.device, Source: source, Linger: new(time.Duration(0))}
}

func (s *streamConnection) listen(ctx context.Context, at netip.AddrPort) (_ string, err error) {
	s.listener, err = s.config("").Listen(ctx, at.String())
	if err != nil {
		return "", err
	}
	return s.listener.Addr().String(), nil
}

func (s *streamConnection) connect(ctx context.Context, source, address string, size int) (_ []byte, err error) {
	if address == "" {
		s.conn, err = s.listener.AcceptContext(ctx)
	} else {
		s.conn, err = s.config(source).Dial(ctx, address)
	}
	s.out = make([]byte, size)
	s.in = make([]byte, size)
	return s.out, err
}

func (s *streamConnection) send(_ context.Context, n int) error {
	_, err := s.conn.Write(s.out[:n])
	return err
}

func (*streamConnection) flush(context.Context) error { return nil }

func (s *streamConnection) receive(_ context.Context, n int) ([]byte, error) {
	_, err := io.ReadFull(s.conn, s.in[:n])
	return s.in[:n], errors.WithMessage(err, "the stream ended early")
}

// abort drops the errors of Close, which only report bytes that are no longer wanted.
func (s *streamConnection) abort() {
	if s.conn != nil {
		_ = s.conn.Close()
	}
	if s.listener != nil {
		_ = s.listener.Close()
	}
}
