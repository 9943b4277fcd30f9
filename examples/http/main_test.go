package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestClientFetchesFromServer(t *testing.T) {
	dev := sidewaytest.Open(t)
	t.Setenv(sideway.DeviceEnv, dev.Name())
	host, err := testbed.Host(dev)
	require.NoError(t, err)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	served := make(chan error, 1)
	go func() {
		defer out.Close()
		served <- run(ctx, []string{"serve", net.JoinHostPort(host.String(), "0")}, out)
	}()
	var url string
	_, err = fmt.Fscanf(printed, "Serving %s over RDMA\n", &url)
	require.NoError(t, err)

	for _, base := range []string{url, "RDMA@" + strings.TrimPrefix(url, "http://")} {
		var page strings.Builder
		require.NoError(t, run(ctx, []string{"get", base + "a page"}, &page))
		require.Contains(t, page.String(), `You asked for "/a page".`)
	}
	stop()
	require.NoError(t, <-served)
	require.ErrorIs(t, run(t.Context(), []string{"get", url}, io.Discard), syscall.ECONNREFUSED)
}

func TestWrongArgumentsGetTheUsage(t *testing.T) {
	require.ErrorContains(t, run(t.Context(), []string{"put", "x"}, io.Discard), "serve HOST:PORT or get URL")
}

func TestALinkLocalAddressKeepsItsZone(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, sideway.SoftDevice)
	sidewaytest.Needs(t, sidewaytest.RoCE) // whose first GID is a link-local address
	table, err := sidewaytest.Open(t).QueryGIDs(1)
	require.NoError(t, err)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	served := make(chan error, 1)
	go func() {
		defer out.Close()
		served <- run(ctx, []string{"serve", "[" + table[0].GID.String() + "%eth0]:0"}, out)
	}()
	var url string
	_, err = fmt.Fscanf(printed, "Serving %s over RDMA\n", &url)
	require.NoError(t, err)
	require.Contains(t, url, "%25eth0]")
	for _, spelling := range []string{url, strings.Replace(url, "%25", "%", 1)} {
		require.NoError(t, run(ctx, []string{"get", spelling}, io.Discard))
	}
	stop()
	require.NoError(t, <-served)
}
