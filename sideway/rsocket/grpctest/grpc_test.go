// Package grpctest runs gRPC over rsocket. It is a module of its own, to keep gRPC out of the
// library's requirements.
package grpctest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
)

func TestMain(m *testing.M) { enginetest.Main(m) }

var echo = grpc.StreamDesc{
	StreamName: "Echo", ServerStreams: true, ClientStreams: true,
	Handler: func(_ any, stream grpc.ServerStream) error {
		for {
			var message wrapperspb.BytesValue
			if err := stream.RecvMsg(&message); errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			if err := stream.SendMsg(&message); err != nil {
				return err
			}
		}
	},
}

func TestStreamRunsOverRDMA(t *testing.T) {
	l, err := rsocket.Listen(enginetest.Address(t))
	require.NoError(t, err)
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "Test", Streams: []grpc.StreamDesc{echo}}, nil)
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()

	client, err := grpc.NewClient("passthrough:///"+l.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return rsocket.DialContext(ctx, "rdma", address)
		}))
	require.NoError(t, err)
	stream, err := client.NewStream(enginetest.Context(t), &echo, "/Test/Echo")
	require.NoError(t, err)

	random := rand.NewChaCha8([32]byte{})
	var answer wrapperspb.BytesValue
	for size := 1; size < 1<<20; size = 3*size + 1 {
		data := make([]byte, size)
		_, _ = random.Read(data) // which never fails
		require.NoError(t, stream.SendMsg(wrapperspb.Bytes(data)))
		require.NoError(t, stream.RecvMsg(&answer))
		require.True(t, bytes.Equal(data, answer.Value), "%d bytes", size)
	}
	require.NoError(t, stream.CloseSend())
	require.Equal(t, io.EOF, stream.RecvMsg(&answer))
	require.NoError(t, client.Close())
	server.GracefulStop()
	require.NoError(t, <-served)
}
