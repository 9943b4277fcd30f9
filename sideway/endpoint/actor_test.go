package endpoint_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/rpc"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

// Actor is one end of a connection after another, which does as a script says. It is called
// through net/rpc, so that it can be in another process.
type Actor struct {
	cfg      endpoint.Config
	listener *endpoint.Listener // nil for the one that dials

	ctx    context.Context
	cancel context.CancelFunc
	ep     *endpoint.Endpoint
	queue  *endpoint.CompletionQueue
	ops    []Outcome // by id
	memory [][]byte
}

// Step is a send or a receive.
type Step struct {
	Kind       endpoint.Kind
	Seed, Size int
	Registered bool
}

// Outcome is what became of a Step.
type Outcome struct {
	Step
	Ended, Canceled bool
	Err             string
}

// Arrival is a message as a receive saw it.
type Arrival struct {
	Start []byte
	Size  int
}

// Report is all that an Actor saw of a connection.
type Report struct {
	Ops      []Outcome
	Arrivals []Arrival
	EOF      bool
	Dropped  bool // the end has dropped messages whose sends had succeeded
}

// How an Actor ends its connection.
const (
	waits = iota
	shutsDown
	breaks
)

func (a *Actor) serve(conn io.ReadWriteCloser) {
	server := rpc.NewServer()
	if err := server.Register(a); err != nil {
		panic(err)
	}
	server.ServeConn(conn)
	a.drop()
}

// drop ends what a script that failed has left.
func (a *Actor) drop() {
	if a.ep != nil {
		_, _ = a.ep.Shutdown(canceled()), a.ep.Close()
	}
	if a.cancel != nil {
		a.cancel()
	}
}

// Connect dials the address, or accepts.
func (a *Actor) Connect(address string, _ *struct{}) (err error) {
	a.drop()
	a.ctx, a.cancel = context.WithTimeout(context.Background(), enginetest.Patience)
	a.ops, a.memory, a.queue = nil, nil, new(endpoint.CompletionQueue)
	shakeHands := (*endpoint.Endpoint).Connect
	if a.listener == nil {
		a.ep, err = patient(a.cfg).Resolve(a.ctx, address)
	} else {
		shakeHands = (*endpoint.Endpoint).Accept
		a.ep, err = a.listener.Next(a.ctx)
	}
	if err != nil {
		return err
	}
	return errors.Join(a.ep.Bind(endpoint.Bindings{Transmit: a.queue, Receive: a.queue}), shakeHands(a.ep, a.ctx, nil))
}

func sendOrRecv[M endpoint.Memory](kind endpoint.Kind, m M) endpoint.Op {
	if kind == endpoint.KindSend {
		return endpoint.Send(m)
	}
	return endpoint.Recv(m)
}

// Post takes the steps one after the other. One of no Kind cancels the operation from Size ago.
func (a *Actor) Post(steps []Step, _ *struct{}) error {
	for _, s := range steps {
		if s.Kind == 0 {
			a.ep.Cancel(uint64(len(a.ops) - s.Size))
			continue
		}
		p := pattern(s.Seed, s.Size)
		op := sendOrRecv(s.Kind, p)
		if s.Registered && s.Size > 0 {
			mr, err := a.ep.Register(p)
			if err != nil {
				return err
			}
			op = sendOrRecv(s.Kind, mr.All())
		}
		if err := a.ep.Post(uint64(len(a.ops)), op); err != nil {
			return err
		}
		a.ops, a.memory = append(a.ops, Outcome{Step: s}), append(a.memory, p)
	}
	return nil
}

// Finish receives until the connection has ended, and closes it.
func (a *Actor) Finish(how int, r *Report) error {
	var rest []Arrival
	drained := start(func() error {
		for {
			p, err := a.ep.RecvMessage(a.ctx)
			if err != nil {
				return err
			}
			rest = append(rest, Arrival{p, len(p)})
		}
	})
	var err error
	if how == shutsDown {
		err = a.ep.Shutdown(a.ctx)
	} else if how == breaks && a.ep.Shutdown(canceled()) == nil {
		err = errors.New("a shutdown with no time has succeeded")
	}
	if errors.Is(err, endpoint.ErrShutdown) {
		r.Dropped, err = true, nil
	}
	r.EOF = errors.Is(<-drained, io.EOF)
	if err := errors.Join(err, a.ctx.Err(), a.collect(r)); err != nil {
		return err
	}
	<-a.ep.Done()
	r.Ops, r.Arrivals = a.ops, append(r.Arrivals, rest...)
	err = a.ep.Close()
	if errors.Is(err, endpoint.ErrShutdown) {
		r.Dropped, err = true, nil
	}
	if err != nil || a.queue.Poll(make([]endpoint.Completion, 1)) == 0 {
		return err
	}
	return errors.New("there are more completions than operations")
}

func (a *Actor) collect(r *Report) error {
	var lastRecv uint64 // that got a message
	for range a.ops {
		done, err := a.queue.Next(a.ctx)
		if err != nil {
			return err
		}
		op := &a.ops[done.ID]
		if op.Ended || op.Kind != done.Kind {
			return fmt.Errorf("%+v has had the completion %+v", *op, done)
		}
		if op.Ended, op.Canceled = true, errors.Is(done.Err, context.Canceled); done.Err != nil {
			op.Err = done.Err.Error()
		}
		size := done.Len
		if cut, ok := errors.AsType[*endpoint.TruncatedError](done.Err); ok {
			size = cut.Len
		} else if done.Err != nil || op.Kind != endpoint.KindRecv {
			continue
		}
		if done.ID < lastRecv || done.Len != min(size, op.Size) {
			return fmt.Errorf("%+v has had the completion %+v, after that of receive %d", *op, done, lastRecv)
		}
		r.Arrivals, lastRecv = append(r.Arrivals, Arrival{a.memory[done.ID][:done.Len], size}), done.ID
	}
	return nil
}
