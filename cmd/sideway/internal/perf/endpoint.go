package perf

import (
	"context"
	"net/netip"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

// maxWindowBytes limits the memory of the receives that the server keeps posted. It always posts at least
// two.
const maxWindowBytes = 16 << 20

// endpointConnection is an endpoint with registered buffers. A message above the eager limit moves only once
// its receive is posted, so a bandwidth test of such messages keeps a window of operations in flight. Every
// other test uses blocking calls.
type endpointConnection struct {
	config   endpoint.Config
	listener *endpoint.Listener
	ep       *endpoint.Endpoint
	mr       *sideway.MR // the message to send, and then those that arrive
	size     int

	// Only a bandwidth test of large messages has a window: of sends on the client, and
	// of receives on the server.
	sendWindow, recvWindow int
	completions            endpoint.CompletionQueue
	inFlight, nextSlot     int
}

func newEndpointConnection(s *session, size int) *endpointConnection {
	e := &endpointConnection{size: size, config: endpoint.Config{Device: s.Device, Linger: new(time.Duration(0))}}
	e.config.Bindings = endpoint.Bindings{Transmit: &e.completions, Receive: &e.completions}
	window := min(s.plan.TxDepth, max(maxWindowBytes/size, 2))
	switch {
	case s.plan.Test.Latency || size <= endpoint.DefaultEagerLimit: // no window
	case s.client:
		e.sendWindow = window
	default:
		e.recvWindow = window
	}
	return e
}

func (e *endpointConnection) listen(ctx context.Context, at netip.AddrPort) (_ string, err error) {
	e.listener, err = e.config.Listen(ctx, at.String())
	if err != nil {
		return "", err
	}
	return e.listener.Addr().String(), nil
}

func (e *endpointConnection) connect(ctx context.Context, source, address string, size int) (_ []byte, err error) {
	e.config.Source = source
	if address == "" {
		e.ep, err = e.listener.Accept(ctx)
	} else {
		e.ep, err = e.config.Dial(ctx, address, nil)
	}
	if err != nil {
		return nil, err
	}
	e.mr, err = e.ep.Alloc((1 + max(e.recvWindow, 1)) * size)
	if err != nil {
		return nil, err
	}
	return e.mr.Bytes()[:size], nil
}

func (e *endpointConnection) send(ctx context.Context, n int) error {
	op := endpoint.Send(e.mr.Range(0, n))
	if e.sendWindow == 0 {
		_, err := e.ep.Do(ctx, op)
		return err
	}
	if err := e.drainTo(ctx, e.sendWindow-1); err != nil {
		return err
	}
	e.inFlight++
	return e.ep.Post(0, op)
}

func (e *endpointConnection) flush(ctx context.Context) error {
	if e.sendWindow == 0 {
		return nil
	}
	return e.drainTo(ctx, 0)
}

// drainTo takes completions until at most inFlight operations are left.
func (e *endpointConnection) drainTo(ctx context.Context, inFlight int) (err error) {
	for e.inFlight > inFlight && err == nil {
		_, err = e.next(ctx)
	}
	return err
}

// next waits for the next completion.
func (e *endpointConnection) next(ctx context.Context) (endpoint.Completion, error) {
	done, err := e.completions.Next(ctx)
	if err != nil {
		return done, err
	}
	e.inFlight--
	return done, done.Err
}

// slot returns the buffer of the ith receive.
func (e *endpointConnection) slot(i int) sideway.Buffer { return e.mr.Range((1+i)*e.size, e.size) }

func (e *endpointConnection) receive(ctx context.Context, n int) (_ []byte, err error) {
	var done endpoint.Completion
	if e.recvWindow == 0 {
		done.Len, err = e.ep.Do(ctx, endpoint.Recv(e.slot(0)))
	} else {
		for ; e.inFlight < e.recvWindow && err == nil; e.inFlight++ {
			err = e.ep.Post(uint64(e.nextSlot), endpoint.Recv(e.slot(e.nextSlot)))
			e.nextSlot = (e.nextSlot + 1) % e.recvWindow
		}
		if err == nil {
			done, err = e.next(ctx)
		}
	}
	if err == nil && done.Len != n {
		err = errors.Errorf("a message of %d bytes arrived, where the plan says %d", done.Len, n)
	}
	return e.slot(int(done.ID)).Bytes()[:n], err
}

// abort drops the errors of Close, which only report messages that are no longer wanted.
func (e *endpointConnection) abort() {
	if e.ep != nil {
		_ = e.ep.Close()
	}
	if e.listener != nil {
		_ = e.listener.Close()
	}
}
