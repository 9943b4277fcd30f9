package compare

import (
	"context"
	"flag"
	"io"
	"net"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
)

// conn moves messages whose size both ends know.
type conn interface {
	send(p []byte) error
	recv(p []byte) error
	Close() error
}

type listener struct {
	io.Closer
	address string
	accept  func() (conn, error)
}

type transport struct {
	name   string
	listen func(rdmaAddress string) listener
	dial   func(address string) (conn, error)
}

var transports = []transport{
	{
		name: "rsocket",
		listen: func(address string) listener {
			return streamListener(must(streamConfig().Listen(context.Background(), address)))
		},
		dial: func(address string) (conn, error) {
			return asStream(streamConfig().Dial(context.Background(), address))
		},
	},
	{
		name: "endpoint",
		listen: func(address string) listener {
			l := must(endpoint.Listen(address))
			return listener{l, l.Addr().String(), func() (conn, error) { return asMessages(l.Accept(context.Background())) }}
		},
		dial: func(address string) (conn, error) { return asMessages(endpoint.Dial(context.Background(), address)) },
	},
	{
		name:   "tcp",
		listen: func(string) listener { return streamListener(must(net.Listen("tcp", "127.0.0.1:0"))) },
		dial:   func(address string) (conn, error) { return asStream(net.Dial("tcp", address)) },
	},
}

var buffer = flag.Int("buffer", 0, "the size of rsocket's buffers, in bytes")

func streamConfig() rsocket.Config { return rsocket.Config{ReadBuffer: *buffer, WriteBuffer: *buffer} }

type stream struct{ net.Conn }

func asStream(c net.Conn, err error) (conn, error) { return stream{c}, err }

func streamListener(l net.Listener) listener {
	return listener{l, l.Addr().String(), func() (conn, error) { return asStream(l.Accept()) }}
}

func (s stream) send(p []byte) error {
	_, err := s.Write(p)
	return err
}

func (s stream) recv(p []byte) error {
	_, err := io.ReadFull(s.Conn, p)
	return err
}

type messages struct{ *endpoint.Endpoint }

func asMessages(e *endpoint.Endpoint, err error) (conn, error) { return messages{e}, err }

func (m messages) send(p []byte) error { return m.Send(context.Background(), p) }

func (m messages) recv(p []byte) error {
	_, err := m.Recv(context.Background(), p)
	return err
}
