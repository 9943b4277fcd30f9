package rsocket

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
)

// ErrPortNotShared is why a DualListener serves only TCP, and a DualDialer takes it, where RDMA
// uses TCP's ports, as iWARP does.
var ErrPortNotShared = errors.New("RDMA and TCP cannot share a port here, as on iWARP; use Listen and Dial with another port for RDMA")

// portTries is how many free RDMA ports are tried for one that is free in TCP too.
const portTries = 16

// listenTCP is a variable so that tests can give RDMA and TCP one port space.
var listenTCP = new(net.ListenConfig).Listen

// DualListener is a net.Listener that serves RDMA and TCP on one port number, or only TCP on a
// host without RDMA. All its methods may be called concurrently.
type DualListener struct {
	cfg      Config
	tcp      net.Listener
	rdma     *Listener // nil if there is none
	accepted chan acceptResult
	life     context.Context
	end      context.CancelFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	rdmaErr error
}

type acceptResult struct {
	conn net.Conn
	err  error
}

// ListenDual is Config.ListenDual with the zero Config.
func ListenDual(address string) (*DualListener, error) {
	return Config{}.ListenDual(context.Background(), address)
}

// ListenDual listens on a "host:port" over both RDMA and TCP. If RDMA is not to be had there, it
// serves TCP alone, and RDMAErr says why. It fails if TCP does, and if another RDMA listener holds
// the port, since that one would get the dialers. TCP has Go's defaults.
func (c Config) ListenDual(ctx context.Context, address string) (*DualListener, error) {
	c, err := c.complete()
	if err != nil {
		return nil, setupError(ctx, "listen", err)
	}
	hostPort, _ := CutPrefix(address)
	l := &DualListener{cfg: c, accepted: make(chan acceptResult)}
	err = l.bind(ctx, hostPort)
	for tries := 1; tries < portTries && wantsAnyPort(hostPort) && errors.Is(err, syscall.EADDRINUSE); tries++ {
		err = l.bind(ctx, hostPort)
	}
	if err != nil {
		return nil, err
	}
	l.life, l.end = context.WithCancel(context.Background())
	l.running.Go(l.serveTCP)
	if l.rdma != nil {
		l.running.Go(l.serveRDMA)
	} else {
		l.serveOnlyTCP(l.rdmaErr)
	}
	return l, nil
}

func wantsAnyPort(hostPort string) bool {
	_, port, _ := net.SplitHostPort(hostPort) // a wrong address has been refused already
	return port == "" || port == "0"
}

// bind takes the port in RDMA, if it can, and then in TCP.
func (l *DualListener) bind(ctx context.Context, hostPort string) (err error) {
	l.rdma, l.rdmaErr = l.cfg.Listen(ctx, hostPort)
	if errors.Is(l.rdmaErr, syscall.EADDRINUSE) {
		return l.rdmaErr
	}
	if l.rdmaErr != nil {
		l.tcp, err = listenTCP(ctx, "tcp", hostPort)
		return err
	}
	hostPort = tcpAddress(l.rdma.requests.Addr())
	l.tcp, err = listenTCP(ctx, "tcp", hostPort)
	if err == nil {
		return nil
	}
	_ = l.rdma.Close() // the first error says more
	if !errors.Is(err, syscall.EADDRINUSE) {
		return err
	}
	// If the port is free now, it was the RDMA listener that held it.
	l.rdma = nil
	l.rdmaErr = ErrPortNotShared
	l.tcp, err = listenTCP(ctx, "tcp", hostPort)
	return err
}

// tcpAddress leaves a wildcard's family to package net, which knows whether the host has IPv6.
func tcpAddress(addr netip.AddrPort) string {
	if addr.Addr() == netip.IPv6Unspecified() {
		return net.JoinHostPort("", strconv.Itoa(int(addr.Port())))
	}
	return addr.String()
}

func (l *DualListener) serveTCP() {
	for l.life.Err() == nil {
		l.handOver(l.tcp.Accept())
	}
}

func (l *DualListener) serveRDMA() {
	for {
		conn, err := l.rdma.Accept()
		switch {
		case err == nil:
			l.handOver(conn, nil)
		case l.life.Err() != nil:
			return
		case l.rdma.acceptor.Err() != nil:
			l.serveOnlyTCP(err)
			return
		default:
			// One dialer was refused. That is logged and counted, and the dialer can fall back to TCP.
		}
	}
}

// handOver passes a result to Accept, or closes the connection if the listener is closed first.
func (l *DualListener) handOver(conn net.Conn, err error) {
	select {
	case l.accepted <- acceptResult{conn, err}:
	case <-l.life.Done():
		stream, isRDMA := conn.(*Conn)
		if isRDMA {
			stream.discard()
		} else if err == nil {
			_ = conn.Close() // it was never the caller's
		}
	}
}

func (l *DualListener) serveOnlyTCP(why error) {
	l.mu.Lock()
	l.rdmaErr = why
	l.mu.Unlock()
	l.cfg.Logger.Warn("listening on TCP only", "local", l.Addr().String(), "error", why.Error())
}

// RDMAErr returns nil while the listener serves RDMA, and otherwise why it serves only TCP.
func (l *DualListener) RDMAErr() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rdmaErr
}

// Addr returns the TCP address, whose port is RDMA's too.
func (l *DualListener) Addr() net.Addr { return l.tcp.Addr() }

// Stats returns the statistics of the RDMA side.
func (l *DualListener) Stats() ListenerStats {
	if l.rdma == nil {
		return ListenerStats{}
	}
	return l.rdma.Stats()
}

// Accept waits for a connection, which is a *Conn or a *net.TCPConn. Its errors are those of TCP:
// if the RDMA side fails, the listener goes on without it.
func (l *DualListener) Accept() (net.Conn, error) {
	select {
	case result := <-l.accepted:
		return result.conn, result.err
	case <-l.life.Done():
		return nil, &net.OpError{Op: "accept", Net: "tcp", Addr: l.Addr(), Err: net.ErrClosed}
	}
}

// Close frees both ports, ends calls of Accept, and closes the connections that it has not given out.
func (l *DualListener) Close() error {
	if l == nil {
		return nil
	}
	l.end()
	defer l.running.Wait()
	return errors.Join(l.tcp.Close(), l.rdma.Close())
}
