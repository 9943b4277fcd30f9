package endpoint_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/link/linktest"
)

// posted is an operation of a script, and what became of it.
type posted struct {
	kind endpoint.Kind
	data []byte
	done *endpoint.Completion
}

// arrival is a message as a receive saw it.
type arrival struct {
	start []byte
	size  int
}

// actor is one end of a connection that follows a random script.
type actor struct {
	*endpoint.Endpoint
	queue    *endpoint.CompletionQueue
	ops      []*posted // by id
	pending  int
	arrivals []arrival
	lastRecv uint64 // that got a message
}

func (a *actor) post(t *rapid.T, kind endpoint.Kind, data []byte) {
	op := map[endpoint.Kind]endpoint.Op{endpoint.KindSend: endpoint.Send(data), endpoint.KindRecv: endpoint.Recv(data)}[kind]
	if len(data) > 0 && rapid.Bool().Draw(t, "registered") {
		mr, err := a.Register(data)
		require.NoError(t, err)
		op = map[endpoint.Kind]endpoint.Op{endpoint.KindSend: endpoint.Send(mr.All()), endpoint.KindRecv: endpoint.Recv(mr.All())}[kind]
	}
	require.NoError(t, a.Post(uint64(len(a.ops)), op))
	a.ops, a.pending = append(a.ops, &posted{kind: kind, data: data}), a.pending+1
}

func (a *actor) collect(ctx context.Context, t *rapid.T) {
	for ; a.pending > 0; a.pending-- {
		done, err := a.queue.Next(ctx)
		require.NoError(t, err)
		op := a.ops[done.ID]
		require.Nil(t, op.done, "operation %d completed twice", done.ID)
		require.Equal(t, op.kind, done.Kind)
		op.done = &done
		size := done.Len
		if cut, ok := errors.AsType[*endpoint.TruncatedError](done.Err); ok {
			size = cut.Len
			require.Len(t, op.data, done.Len)
		} else if done.Err != nil || op.kind != endpoint.KindRecv {
			continue
		}
		require.GreaterOrEqual(t, done.ID, a.lastRecv, "receives complete in their order")
		a.arrivals, a.lastRecv = append(a.arrivals, arrival{op.data[:done.Len], size}), done.ID
	}
}

// explains reports whether the arrivals are the sends that succeeded, in order. After a break they
// may stop short, and may include sends whose outcome the break has hidden.
func explains(ops []*posted, arrivals []arrival, broken bool) bool {
	if len(ops) == 0 || broken && len(arrivals) == 0 {
		return len(arrivals) == 0
	}
	op := ops[0]
	if op.kind != endpoint.KindSend || errors.Is(op.done.Err, context.Canceled) || !broken && op.done.Err != nil {
		return explains(ops[1:], arrivals, broken)
	}
	arrived := len(arrivals) > 0 && arrivals[0].size == len(op.data) && bytes.HasPrefix(op.data, arrivals[0].start)
	return arrived && explains(ops[1:], arrivals[1:], broken) || op.done.Err != nil && explains(ops[1:], arrivals, broken)
}

func TestRandomScriptsKeepOrderContentAndExactlyOnce(t *testing.T) {
	const limit, window = 1024, 4096
	base := endpoint.Config{EagerLimit: limit, RecvBuffer: window, Frames: 4}
	l := listen(t, base)
	sizes := rapid.Custom(func(t *rapid.T) int {
		// The inline limit, half a frame, the eager limit, the window, and one request.
		edges := []int{1, 244, limit / 2, limit, limit, window}
		if linktest.OnSoft() {
			edges = append(edges, pastChunk-1)
		}
		return rapid.SampledFrom(edges).Draw(t, "edge") + rapid.IntRange(-1, 1).Draw(t, "off")
	})
	rapid.Check(t, func(t *rapid.T) {
		ctx, cancel := context.WithTimeout(t.Context(), linktest.Patience)
		defer cancel()
		actors := connectActors(ctx, t, base, l)
		for seed := range rapid.IntRange(0, 60).Draw(t, "steps") {
			a := actors[rapid.IntRange(0, 1).Draw(t, "side")]
			switch rapid.SampledFrom([]string{"send", "send", "recv", "recv", "cancel"}).Draw(t, "step") {
			case "send":
				a.post(t, endpoint.KindSend, pattern(seed, sizes.Draw(t, "size")))
			case "recv":
				a.post(t, endpoint.KindRecv, make([]byte, sizes.Draw(t, "size")))
			default:
				a.Cancel(uint64(len(a.ops) - rapid.IntRange(0, 4).Draw(t, "ago")))
			}
		}
		finishScript(ctx, t, actors, rapid.SampledFrom([]string{"one", "both", "break"}).Draw(t, "end"))
	})
}

func connectActors(ctx context.Context, t *rapid.T, cfg endpoint.Config, l *endpoint.Listener) (actors [2]*actor) {
	join := func(i int, e *endpoint.Endpoint, err error) {
		require.NoError(t, err)
		t.Cleanup(func() { _, _ = e.Shutdown(canceled()), e.Close() }) // the script has checked its end
		q := new(endpoint.CompletionQueue)
		require.NoError(t, e.Bind(endpoint.Bindings{Transmit: q, Receive: q}))
		actors[i] = &actor{Endpoint: e, queue: q}
	}
	e, err := patient(cfg).Resolve(ctx, l.Addr().String())
	join(0, e, err)
	connected := start(func() error { return actors[0].Connect(ctx, nil) })
	e, err = l.Next(ctx)
	join(1, e, err)
	require.NoError(t, errors.Join(e.Accept(ctx, nil), <-connected))
	return actors
}

func finishScript(ctx context.Context, t *rapid.T, actors [2]*actor, end string) {
	var rest [2][]arrival
	var drained [2]<-chan error
	for i, a := range actors {
		drained[i] = start(func() error {
			for {
				p, err := a.RecvMessage(ctx)
				if err != nil {
					return err
				}
				rest[i] = append(rest[i], arrival{p, len(p)})
			}
		})
	}
	switch end {
	case "one":
		require.NoError(t, actors[0].Shutdown(ctx))
	case "both":
		other := start(func() error { return actors[1].Shutdown(ctx) })
		require.NoError(t, errors.Join(actors[0].Shutdown(ctx), <-other))
	default:
		require.Error(t, actors[0].Shutdown(canceled()))
	}
	for i, a := range actors {
		err := <-drained[i]
		require.NoError(t, ctx.Err())
		require.Equal(t, end != "break", errors.Is(err, io.EOF), "%v", err)
		a.collect(ctx, t)
		<-a.Done()
		require.NoError(t, a.Close())
		require.Zero(t, a.queue.Poll(make([]endpoint.Completion, 1)))
	}
	for _, op := range actors[0].ops {
		if end == "one" && op.kind == endpoint.KindSend && op.done.Err != nil {
			require.ErrorIs(t, op.done.Err, context.Canceled, "a shutdown finishes its own side's sends")
		}
	}
	for i, a := range actors {
		require.True(t, explains(actors[1-i].ops, append(a.arrivals, rest[i]...), end == "break"), "side %d got other messages than were sent", i)
	}
}
