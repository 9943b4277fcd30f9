package transfer

import (
	"context"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestCloseDoesNotWaitForAnUnansweredDialOnIWARP(t *testing.T) {
	dev := sidewaytest.Open(t)
	if !testbed.IWARP() {
		t.Skip("only the kernel's iWARP holds the QP of a request that is unanswered")
	}
	host, err := testbed.Host(dev)
	require.NoError(t, err)
	silent, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(host, 0)))
	require.NoError(t, err)
	defer silent.Close()

	a := newAgent(t, Config{Devices: []*sideway.Device{dev}})
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	opened := start(func() error {
		_, err := a.Open(ctx, silent.Addr().String())
		return err
	})
	conn, err := silent.Accept()
	require.NoError(t, err)
	defer conn.Close()
	request := make([]byte, 1024)
	_, err = conn.Read(request)
	require.NoError(t, err)
	cancel()
	require.Error(t, opened())

	require.NoError(t, a.Close())
	// The device hangs up when it gives up on the request, so that must be still to come.
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
	for err == nil {
		_, err = conn.Read(request)
	}
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
}
