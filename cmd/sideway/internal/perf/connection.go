package perf

import (
	"context"
	"net/netip"
	"sync"

	"github.com/pkg/errors"
)

// A connection is an rsocket or an endpoint, with its buffers.
type connection interface {
	listen(ctx context.Context, at netip.AddrPort) (address string, err error)
	// connect dials address from source, which may be empty. If address is empty, it accepts instead.
	// It returns the buffer that send takes its bytes from.
	connect(ctx context.Context, source, address string, size int) (out []byte, err error)
	// send sends the first n bytes of that buffer, and may go on reading them until flush returns.
	send(ctx context.Context, n int) error
	flush(ctx context.Context) error
	// receive returns the next n bytes, which are valid until the next call.
	receive(ctx context.Context, n int) ([]byte, error)
	// abort closes the connection at once, which ends the calls that wait on it.
	abort()
}

// connectionTest is the workload on a connection. The client marks the last message of a round by a zero in
// its first byte. The server answers that message, so the clock stops only when everything has arrived.
type connectionTest struct {
	*session
	connection
	size     int
	out, in  []byte
	received int64
	closing  sync.Once
}

func (p *connectionTest) open(ctx context.Context) (string, error) {
	if p.client {
		return "", nil
	}
	addr, err := p.listenAddr()
	if err != nil {
		return "", err
	}
	return p.listen(ctx, addr)
}

func (p *connectionTest) connect(ctx context.Context, address string) error {
	_, err := p.step(ctx, func(ctx context.Context, _ *peerMessage) (_ message, err error) {
		ctx, cancel := context.WithTimeout(ctx, p.Timeout)
		defer cancel()
		source := ""
		to := ""
		if p.client {
			source, to, err = p.dialAddrs(address)
			if err != nil {
				return message{}, err
			}
		}
		p.out, err = p.connection.connect(ctx, source, to, p.size)
		return message{}, err
	})
	return err
}

func (p *connectionTest) prepare(round int) {
	fill(p.out, round)
	p.in = nil
	p.received = 0
}

// closeOnCancel aborts the connection if ctx ends before release is called. A peer that gives up aborts too,
// and its own error says more than our broken connection. So if *err is set, release waits for the peer's
// error.
func (p *connectionTest) closeOnCancel(ctx context.Context) (release func(*error)) {
	stop := context.AfterFunc(ctx, func() { p.closing.Do(p.abort) })
	return func(err *error) {
		stop()
		if *err != nil {
			waitForPeerError(ctx)
		}
	}
}

func (p *connectionTest) initiate(ctx context.Context, m *meter) (_ roundCounts, err error) {
	defer p.closeOnCancel(ctx)(&err)
	if p.plan.Test.Latency {
		return m.timeExchanges(func(last bool) error { return p.sendMessage(ctx, last) }, func() error { return p.receiveMessage(ctx) })
	}
	m.start()
	for n := int64(1); ; n++ {
		last := m.last(n)
		if err := p.sendMessage(ctx, last); err != nil {
			return roundCounts{}, err
		}
		m.done.Store(n)
		if last {
			_, err := p.connection.receive(ctx, 1)
			m.stop()
			if err == nil {
				err = p.flush(ctx)
			}
			return roundCounts{Messages: n}, err
		}
	}
}

func (p *connectionTest) respond(ctx context.Context, _ *peerMessage) (_ int64, err error) {
	defer p.closeOnCancel(ctx)(&err)
	for {
		if err := p.receiveMessage(ctx); err != nil {
			return 0, err
		}
		last := p.in[0] == 0
		if p.plan.Test.Latency {
			err = p.sendMessage(ctx, last)
		} else if last {
			err = p.connection.send(ctx, 1)
		}
		if err != nil || last {
			return 0, err
		}
	}
}

// sendMessage sends one message, and marks it if it is the last of the round.
func (p *connectionTest) sendMessage(ctx context.Context, last bool) error {
	if last {
		if err := p.flush(ctx); err != nil {
			return err
		}
		p.out[0] = 0
	}
	return p.connection.send(ctx, p.size)
}

func (p *connectionTest) receiveMessage(ctx context.Context) (err error) {
	p.received++
	p.in, err = p.connection.receive(ctx, p.size)
	return err
}

func (p *connectionTest) verify(_ context.Context, sent roundCounts) error {
	switch {
	case p.client && !p.plan.Test.Latency:
		return nil
	case p.received != sent.Messages:
		return errors.Errorf("%d messages were sent, but %d arrived", sent.Messages, p.received)
	}
	p.out[0] = 0
	return compare(p.in, p.out)
}

func (p *connectionTest) describe(r *Result) {
	r.Path = p.defaultPathName()
}

// Close has nothing to wait for: either all was verified, or the test has failed.
func (p *connectionTest) Close() error {
	p.closing.Do(p.abort)
	return nil
}
