package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMetricsShowTheTrafficOfBothProtocols(t *testing.T) {
	dev := sidewaytest.Open(t)
	t.Setenv(sideway.DeviceEnv, dev.Name())
	address := sidewaytest.HostPort(t, dev)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	served := make(chan error, 1)
	go func() {
		err := run(ctx, addresses{address, address, "127.0.0.1:0"}, out)
		out.CloseWithError(err)
		served <- err
	}()
	var at addresses
	_, err := fmt.Fscanf(printed, "Streams on %s messages on %s metrics on %s\n", &at.stream, &at.messages, &at.metrics)
	require.NoError(t, err)

	stream, err := rsocket.Dial(ctx, at.stream)
	require.NoError(t, err)
	defer stream.Close()
	_, err = stream.Write(make([]byte, 5))
	require.NoError(t, err)
	_, err = io.ReadFull(stream, make([]byte, 5))
	require.NoError(t, err)

	messages, err := endpoint.Dial(ctx, at.messages)
	require.NoError(t, err)
	defer messages.Close()
	require.NoError(t, messages.Send(ctx, make([]byte, 7)))
	_, err = messages.RecvMessage(ctx)
	require.NoError(t, err)

	response, err := http.Get(at.metrics)
	require.NoError(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	for _, line := range []string{
		`rdma_bytes_total{direction="received",protocol="rsocket"} 5`,
		`rdma_bytes_total{direction="sent",protocol="endpoint"} 7`,
		`rdma_connections_open{protocol="rsocket"} 1`,
		fmt.Sprintf(`rdma_port_active{device=%q,port="1"} 1`, dev.Name()),
	} {
		require.Contains(t, string(page), line+"\n")
	}
	counters, err := dev.QueryCounters(1)
	require.NoError(t, err)
	for name := range counters {
		require.Contains(t, string(page), fmt.Sprintf(`rdma_port_counter{device=%q,name=%q,port="1"} `, dev.Name(), name))
	}
	stop()
	require.NoError(t, <-served)
}
