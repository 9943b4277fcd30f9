package soft

import (
	"net"
	"time"

	"github.com/pkg/errors"
)

// dial connects to a process of this user. It does not wait for that process.
func dial(to *net.UnixAddr) (*net.UnixConn, error) {
	conn, err := net.DialUnix("unix", nil, to)
	if err != nil {
		return nil, err
	}
	if err := checkPeer(conn); err != nil {
		_ = conn.Close() // nothing was written
		return nil, err
	}
	return conn, nil
}

// acceptAll gives take each connection from a process of this user, until the listener is closed.
func acceptAll(listener *net.UnixListener, take func(*net.UnixConn)) {
	for {
		conn, err := listener.AcceptUnix()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors; the caller stays queued
			time.Sleep(10 * time.Millisecond)
		case checkPeer(conn) != nil:
			_ = conn.Close() // nothing was written
		default:
			take(conn)
		}
	}
}
