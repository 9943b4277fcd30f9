package perf

import (
	"context"
	"net/netip"
	"sync"

	"github.com/pkg/errors"
)

// A pipe is a connection of package rsocket or endpoint, with its buffers.
type pipe interface {
	listen(ctx context.Context, at netip.AddrPort) (address string, err error)
	// connect dials an address from a source, either of which may be empty; with no address, it accepts.
	// It returns the buffer that send takes its bytes from.
	connect(ctx context.Context, source, address string, size int) (out []byte, err error)
	// send may go on using the buffer until flush returns.
	send(ctx context.Context, n int) error
	flush(ctx context.Context) error
	// receive returns the next n bytes, which stay until the next call.
	receive(ctx context.Context, n int) ([]byte, error)
	// reset ends the connection at once, and so the calls that wait.
	reset()
}

// piped is a test on a pipe. The first byte of a round's last message is zero, and the
// server answers that message, so the clock stops when everything has arrived.
type piped struct {
	*session
	pipe
	size     int
	out, in  []byte
	received int64
	closing  sync.Once
}

func (p *piped) open(ctx context.Context) (string, error) {
	if p.client {
		return "", nil
	}
	addr, err := p.listenAddr()
	if err != nil {
		return "", err
	}
	return p.listen(ctx, addr)
}

func (p *piped) connect(ctx context.Context, address string) error {
	_, err := p.step(ctx, func(ctx context.Context, _ *answer) (_ message, err error) {
		ctx, cancel := context.WithTimeout(ctx, p.Timeout)
		defer cancel()
		source, to := "", ""
		if p.client {
			source, to, err = p.dialAddrs(address)
			if err != nil {
				return message{}, err
			}
		}
		p.out, err = p.pipe.connect(ctx, source, to, p.size)
		return message{}, err
	})
	return err
}

func (p *piped) prepare(round int) {
	fill(p.out, round)
	p.in, p.received = nil, 0
}

// guard resets the pipe if the context ends. A peer that gives up does the same, and its
// reason says more than the broken pipe, so after a failure release waits for that.
func (p *piped) guard(ctx context.Context) (release func(*error)) {
	stop := context.AfterFunc(ctx, func() { p.closing.Do(p.reset) })
	return func(err *error) {
		if stop(); *err != nil {
			awaitReason(ctx)
		}
	}
}

func (p *piped) lead(ctx context.Context, m *meter) (_ tally, err error) {
	defer p.guard(ctx)(&err)
	if p.plan.Test.Latency {
		return m.timeExchanges(func(last bool) error { return p.put(ctx, last) }, func() error { return p.take(ctx) })
	}
	m.start()
	for n := int64(1); ; n++ {
		last := m.last(n)
		if err := p.put(ctx, last); err != nil {
			return tally{}, err
		}
		if m.done.Store(n); last {
			_, err := p.pipe.receive(ctx, 1)
			m.stop()
			if err == nil {
				err = p.flush(ctx)
			}
			return tally{Messages: n}, err
		}
	}
}

func (p *piped) follow(ctx context.Context, _ *answer) (_ int64, err error) {
	defer p.guard(ctx)(&err)
	for {
		if err := p.take(ctx); err != nil {
			return 0, err
		}
		last := p.in[0] == 0
		if p.plan.Test.Latency {
			err = p.put(ctx, last)
		} else if last {
			err = p.pipe.send(ctx, 1)
		}
		if err != nil || last {
			return 0, err
		}
	}
}

func (p *piped) put(ctx context.Context, last bool) error {
	if last {
		if err := p.flush(ctx); err != nil {
			return err
		}
		p.out[0] = 0
	}
	return p.pipe.send(ctx, p.size)
}

func (p *piped) take(ctx context.Context) (err error) {
	p.received++
	p.in, err = p.pipe.receive(ctx, p.size)
	return err
}

func (p *piped) verify(_ context.Context, sent tally) error {
	switch {
	case p.client && !p.plan.Test.Latency:
		return nil
	case p.received != sent.Messages:
		return errors.Errorf("%d messages were sent, but %d arrived", sent.Messages, p.received)
	}
	p.out[0] = 0
	return compare(p.in, p.out)
}

func (p *piped) describe(r *Result) {
	path, err := DefaultPath(p.Device)
	if err == nil {
		r.Path = pathNames[path]
	}
}

// Close has nothing to wait for: either all was verified, or the test has failed.
func (p *piped) Close() error {
	p.closing.Do(p.reset)
	return nil
}
