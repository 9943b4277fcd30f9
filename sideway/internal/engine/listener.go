package engine

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	"github.com/rdma/rdma/sideway/cm"
)

// Listener gives connection requests. All its methods may be called concurrently.
type Listener struct {
	cm          *cm.Listener
	cfg         Config
	stopLogging func()

	mu    sync.Mutex // taken after a connection's lock
	stats ListenerStats
	open  map[*Conn]struct{} // the started connections, whose counters are not in stats yet
}

// Listen listens on a "host:port". The context bounds only the look-up of a name.
func Listen(ctx context.Context, cfg Config, address string) (*Listener, error) {
	cfg, err := cfg.Complete()
	if err != nil {
		return nil, err
	}
	bound, err := cfg.cm().Listen(ctx, address)
	if err != nil {
		return nil, err
	}
	l := &Listener{cm: bound, cfg: cfg, stopLogging: func() {}, open: map[*Conn]struct{}{}}
	dev := bound.Device()
	if dev != nil {
		l.stats.Device = dev.Name()
		l.stopLogging = engineOf(dev).logEventsTo(cfg.Logger)
	}
	return l, nil
}

// Next waits for a request, which the caller must Open and Accept, or Reject or Refuse. If Err is
// nil after a failure, the listener still works.
func (l *Listener) Next(ctx context.Context) (*Conn, error) {
	id, err := l.cm.Next(ctx)
	if err != nil {
		return nil, err
	}
	return newConn(id, l.cfg, l), nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.cm.Addr() }

// Err returns why the listener has ended, or nil.
func (l *Listener) Err() error { return l.cm.Err() }

// Close frees the port, and rejects the requests that Next has not given out.
func (l *Listener) Close() error {
	l.stopLogging()
	return l.cm.Close()
}

// count changes the listener's statistics. Like the methods below, it does nothing on nil, which
// is the listener of a connection that was dialed.
func (l *Listener) count(change func(*ListenerStats)) {
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	change(&l.stats)
}

func (l *Listener) countRefusal(why error) {
	l.count(func(s *ListenerStats) {
		if errors.Is(why, cm.ErrBacklogFull) {
			s.RefusedBacklog++
		} else {
			s.RefusedResources++
		}
	})
}

func (l *Listener) countStarted(c *Conn) {
	l.count(func(s *ListenerStats) {
		s.Accepted++
		l.open[c] = struct{}{}
	})
}

// countClosed adds a closed connection to the totals. It needs the connection's lock.
func (l *Listener) countClosed(c *Conn) {
	l.count(func(s *ListenerStats) {
		switch c.state {
		case ended:
			delete(l.open, c)
			s.Counters.add(c.Counters)
		case rejected:
			s.Rejected++
		case abandoned:
			s.FailedHandshakes++
		}
	})
}
