package rsocket_test

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// dualAddress returns an address that both the device under test and this host's TCP have.
func dualAddress(t *testing.T) string {
	address := enginetest.Address(t)
	l, err := net.Listen("tcp", address)
	if errors.Is(err, syscall.EADDRNOTAVAIL) {
		t.Skipf("no interface of this host has the device's address: %v", err)
	}
	require.NoError(t, errors.Join(err, l.Close()))
	return address
}

// needsSeparatePorts skips a test that has listeners of RDMA and of TCP on one port number.
func needsSeparatePorts(t *testing.T) {
	if onIWARP(t) {
		t.Skip("iWARP takes its ports from TCP's")
	}
}

func sharesPortsWithTCP(t *testing.T) bool {
	rdma := listenAt(t, calm, dualAddress(t))
	defer rdma.Close()
	tcp, err := net.Listen("tcp", rdma.Addr().String())
	if err == nil {
		require.NoError(t, tcp.Close())
	}
	return errors.Is(err, syscall.EADDRINUSE) && onIWARP(t)
}

func serveEcho(t *testing.T, l net.Listener) string {
	served := inBackground(func() error {
		for {
			conn, err := l.Accept()
			if err != nil {
				return err
			}
			_ = echo(conn) // the client sees a failure
		}
	})
	t.Cleanup(func() {
		require.NoError(t, l.Close())
		require.ErrorIs(t, served(), net.ErrClosed)
	})
	return l.Addr().String()
}

// dialEcho returns why the dialer fell back, or nil if it took RDMA.
func dialEcho(t *testing.T, d *rsocket.DualDialer, address string) error {
	conn := must(d.Dial(enginetest.Context(t), address))
	defer conn.Close()
	require.NoError(t, exchange(conn, []byte{1}, 1, write, io.ReadFull))
	if overTCP, ok := conn.(*rsocket.FallbackConn); ok {
		require.Error(t, overTCP.Reason)
		return overTCP.Reason
	}
	require.IsType(t, &rsocket.Conn{}, conn)
	return nil
}

func patientDialer() *rsocket.DualDialer {
	return &rsocket.DualDialer{Config: calm, FallbackDelay: patience}
}

// failedDevice stands for a host without RDMA.
func failedDevice(t *testing.T) *sideway.Device {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	dev.Fail()
	return dev.Device
}

func TestDualListenerServesBothOnOnePort(t *testing.T) {
	needsSeparatePorts(t)
	l := must(calm.ListenDual(t.Context(), dualAddress(t)))
	address := serveEcho(t, l)
	require.NoError(t, l.RDMAErr())
	require.NoError(t, dialEcho(t, patientDialer(), address))
	plain := must(net.Dial("tcp", address))
	require.NoError(t, errors.Join(exchange(plain, []byte{1}, 1, write, io.ReadFull), plain.Close()))
	require.EqualValues(t, 1, l.Stats().Accepted)
}

func TestServiceComesUpOnAHostWithoutRDMA(t *testing.T) {
	log := new(logBook)
	cfg := rsocket.Config{Device: failedDevice(t), Logger: log.logger()}
	l := must(cfg.ListenDual(t.Context(), "127.0.0.1:0"))
	require.Error(t, l.RDMAErr())
	require.Error(t, dialEcho(t, &rsocket.DualDialer{Config: cfg}, serveEcho(t, l)))
	log.await(t, "listening on TCP only")
	log.await(t, "fell back to TCP")
}

func TestDualListenerGoesOnWhenItsDeviceFails(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	l := must(rsocket.Config{Device: dev.Device}.ListenDual(t.Context(), "127.0.0.1:0"))
	address := serveEcho(t, l)
	require.NoError(t, l.RDMAErr())
	dev.Fail()
	require.Eventually(t, func() bool { return errors.Is(l.RDMAErr(), sideway.ErrDeviceFailed) }, patience, tick)
	require.Error(t, dialEcho(t, &rsocket.DualDialer{Config: rsocket.Config{Device: dev.Device}}, address))
}

func TestDualListenerRefusesAPortThatIsTakenOnEitherSide(t *testing.T) {
	tcp := must(net.Listen("tcp", dualAddress(t)))
	defer tcp.Close()
	for _, taken := range []net.Listener{tcp, listen(t, calm)} {
		require.ErrorIs(t, errOf(rsocket.ListenDual(taken.Addr().String())), syscall.EADDRINUSE)
	}
	require.ErrorContains(t, errOf(rsocket.Config{Backlog: -1}.ListenDual(t.Context(), ":0")), "Backlog")
}

func TestDualListenerSaysWhenThePortCannotBeShared(t *testing.T) {
	if !sharesPortsWithTCP(t) {
		listenTCP := *rsocket.ListenTCP
		defer func() { *rsocket.ListenTCP = listenTCP }()
		*rsocket.ListenTCP = func(ctx context.Context, network, address string) (net.Listener, error) {
			if rsocket.Probe(ctx, address) == nil {
				return nil, syscall.EADDRINUSE
			}
			return listenTCP(ctx, network, address)
		}
	}
	l := must(rsocket.ListenDual(dualAddress(t)))
	require.ErrorIs(t, l.RDMAErr(), rsocket.ErrPortNotShared)
	var want error = syscall.ECONNREFUSED
	if onIWARP(t) {
		want = rsocket.ErrPortNotShared
	}
	require.ErrorIs(t, dialEcho(t, patientDialer(), serveEcho(t, l)), want)
}

func TestDualDialerSendsNoIWARPRequestToATCPServer(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
	d := &rsocket.DualDialer{Config: rsocket.Config{Device: dev.Device}, FallbackDelay: patience}
	require.ErrorIs(t, dialEcho(t, d, serveEcho(t, must(net.Listen("tcp", "127.0.0.1:0")))), rsocket.ErrPortNotShared)
	require.Zero(t, dev.Calls(sidewaytest.CreateQP))
}

func TestDialerRemembersAFallbackForAWhile(t *testing.T) {
	needsSeparatePorts(t)
	address := serveEcho(t, must(net.Listen("tcp", dualAddress(t))))
	lasting, brief := patientDialer(), patientDialer()
	brief.Remember = tick
	for _, d := range []*rsocket.DualDialer{lasting, brief} {
		require.ErrorIs(t, dialEcho(t, d, address), syscall.ECONNREFUSED)
	}
	serveEcho(t, must(calm.Listen(t.Context(), address)))
	time.Sleep(2 * tick)
	require.ErrorIs(t, dialEcho(t, lasting, address), syscall.ECONNREFUSED)
	require.NoError(t, dialEcho(t, brief, address))
}

func TestDialerFallsBackFromAListenerThatNeverAnswers(t *testing.T) {
	needsSeparatePorts(t)
	address := serveEcho(t, must(net.Listen("tcp", dualAddress(t))))
	deaf := must(cm.Listen(address))
	defer deaf.Close()
	reason := dialEcho(t, &rsocket.DualDialer{FallbackDelay: 20 * time.Millisecond}, address)
	require.ErrorIs(t, reason, os.ErrDeadlineExceeded)
	require.ErrorContains(t, reason, "within 20ms")
}

func TestServerThatWasDownIsNotTakenToLackRDMA(t *testing.T) {
	needsSeparatePorts(t)
	gone := must(rsocket.ListenDual(dualAddress(t)))
	address := gone.Addr().String()
	require.NoError(t, gone.Close())
	d := patientDialer()
	err := errOf(d.Dial(t.Context(), address))
	require.ErrorIs(t, err, syscall.ECONNREFUSED)
	require.ErrorContains(t, err, "dial rdma")
	require.ErrorContains(t, errOf(d.DialContext(t.Context(), "udp", address)), "unknown network")

	serveEcho(t, must(calm.ListenDual(t.Context(), address)))
	require.NoError(t, dialEcho(t, d, address))
}
