package perf

import (
	"context"
	"net/netip"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

// windowBytes bounds the receives that an endpoint's server keeps posted, unless two are larger.
const windowBytes = 16 << 20

// endpointPipe is an endpoint with registered buffers. A large message waits for its
// receive, so for bandwidth a window of them is kept posted. All else uses blocking calls.
type endpointPipe struct {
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

func newEndpointPipe(s *session, size int) *endpointPipe {
	e := &endpointPipe{size: size, config: endpoint.Config{Device: s.Device, Linger: new(time.Duration(0))}}
	e.config.Bindings = endpoint.Bindings{Transmit: &e.completions, Receive: &e.completions}
	switch window := min(s.plan.TxDepth, max(windowBytes/size, 2)); {
	case s.plan.Test.Latency || size <= endpoint.DefaultEagerLimit:
	case s.client:
		e.sendWindow = window
	default:
		e.recvWindow = window
	}
	return e
}

func (e *endpointPipe) listen(ctx context.Context, at netip.AddrPort) (_ string, err error) {
	if e.listener, err = e.config.Listen(ctx, at.String()); err != nil {
		return "", err
	}
	return e.listener.Addr().String(), nil
}

func (e *endpointPipe) connect(ctx context.Context, source, address string, size int) (_ []byte, err error) {
	if e.config.Source = source; address == "" {
		e.ep, err = e.listener.Accept(ctx)
	} else {
		e.ep, err = e.config.Dial(ctx, address, nil)
	}
	if err != nil {
		return nil, err
	}
	if e.mr, err = e.ep.Alloc((1 + max(e.recvWindow, 1)) * size); err != nil {
		return nil, err
	}
	return e.mr.Bytes()[:size], nil
}

func (e *endpointPipe) send(ctx context.Context, n int) error {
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

func (e *endpointPipe) flush(ctx context.Context) error {
	if e.sendWindow == 0 {
		return nil
	}
	return e.drainTo(ctx, 0)
}

func (e *endpointPipe) drainTo(ctx context.Context, inFlight int) (err error) {
	for e.inFlight > inFlight && err == nil {
		_, err = e.next(ctx)
	}
	return err
}

func (e *endpointPipe) next(ctx context.Context) (endpoint.Completion, error) {
	done, err := e.completions.Next(ctx)
	if err != nil {
		return done, err
	}
	e.inFlight--
	return done, done.Err
}

func (e *endpointPipe) slot(i int) sideway.Buffer { return e.mr.Range((1+i)*e.size, e.size) }

func (e *endpointPipe) receive(ctx context.Context, n int) (_ []byte, err error) {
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

// reset drops the errors of Close, which tell of messages that nobody wants any more.
func (e *endpointPipe) reset() {
	if e.ep != nil {
		_ = e.ep.Close()
	}
	if e.listener != nil {
		_ = e.listener.Close()
	}
}
