package perf

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func planOf(name string, change func(*Plan)) Plan {
	p := NewPlan()
	p.Test, p.Iterations, p.RxDepth = must(ParseTest(name)), 20, 64
	if change != nil {
		change(&p)
	}
	return p.Complete()
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// side is on the device under test, and must leave nothing open.
func side(t *testing.T) Side {
	dev := sidewaytest.Open(t)
	sidewaytest.CheckLeaks(t, dev)
	return Side{Device: dev, Address: must(testbed.Host(dev))}
}

// needs skips a test whose plan the device under test cannot run.
func needs(t *testing.T, plan Plan) {
	t.Helper()
	switch {
	case plan.Test.Operation == Atomic:
		sidewaytest.Needs(t, sidewaytest.Atomics)
	case plan.Transport == qpstate.UC:
		sidewaytest.Needs(t, sidewaytest.UC)
	case plan.Transport == qpstate.UD:
		sidewaytest.Needs(t, sidewaytest.UD)
	}
}

func loopback(t *testing.T, s Side, plan Plan) (results []Result) {
	t.Helper()
	s.Finished = func(r Result) { results = append(results, r) }
	require.NoError(t, s.Loopback(bounded(t), plan))
	return results
}

// pair runs a client and a server, and returns the error of each.
func pair(t *testing.T, client, server Side, plan Plan) (clientErr, serverErr error) {
	near, far := net.Pipe()
	served := make(chan error)
	ctx := bounded(t)
	go func() { served <- server.Serve(ctx, far) }()
	return client.Run(ctx, near, plan), <-served
}
