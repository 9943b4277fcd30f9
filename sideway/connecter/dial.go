package connecter

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
)

// Dial is Config.Dial with the zero Config.
func Dial(ctx context.Context, address string) (*Conn, error) { return Config{}.Dial(ctx, address) }

// Dial connects to a listener at "host:port", or at "host" and DefaultPort. It tries again
// until the context ends, so the two sides may start in any order. A wrong address or a
// failed TLS handshake is not tried again.
func (cfg Config) Dial(ctx context.Context, address string) (*Conn, error) {
	c, err := dial(ctx, address, cfg)
	return c, errors.Wrapf(err, "connecter: cannot dial %s", spell.Quote(address))
}

func dial(ctx context.Context, address string, cfg Config) (*Conn, error) {
	host, port, err := readAddress(ctx, address)
	if err != nil {
		return nil, err
	}
	if port == 0 {
		return nil, errors.New("nothing listens on port 0; use the port of the listener's Addr")
	}
	conn, err := dialUntilDone(ctx, net.JoinHostPort(host, strconv.Itoa(port)), cfg)
	if err != nil {
		return nil, err
	}
	if cfg.TLS != nil && cfg.TLS.ServerName == "" {
		cfg.TLS = cfg.TLS.Clone()
		cfg.TLS.ServerName, _, _ = strings.Cut(host, "%") // a certificate names no zone
	}
	c := Client(conn, cfg)
	secure, ok := c.conn.(*tls.Conn)
	if ok {
		if err := c.doIO(ctx, secure.Handshake); err != nil {
			_ = conn.Close()
			return nil, errors.Wrap(err, "TLS handshake")
		}
	}
	return c, nil
}

func dialUntilDone(ctx context.Context, address string, cfg Config) (net.Conn, error) {
	var last error
	var retry backoff
	for {
		attempt, cancel := cfg.withTimeout(ctx)
		conn, err := new(net.Dialer).DialContext(attempt, "tcp", address)
		cancel()
		if err == nil {
			return conn, nil
		}
		// An attempt that the context cut short says less than the one before it, so keep that one's error.
		if last == nil || ctx.Err() == nil && !errors.Is(err, context.DeadlineExceeded) {
			last = err
		}
		if !retry.pause(ctx.Done()) {
			return nil, errors.WithStack(fmt.Errorf("%w; is the listener running? Last attempt: %w", contextError(ctx), last))
		}
	}
}

// backoff spaces attempts out, from 5 ms to 200 ms apart.
type backoff struct{ delay time.Duration }

// pause sleeps until the next attempt. It reports false if done is closed first.
func (b *backoff) pause(done <-chan struct{}) bool {
	b.delay = min(max(2*b.delay, 5*time.Millisecond), 200*time.Millisecond)
	select {
	case <-done:
		return false
	case <-time.After(b.delay):
		return true
	}
}
