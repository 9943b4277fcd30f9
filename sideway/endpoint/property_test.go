package endpoint_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

const (
	scriptLimit, scriptWindow = 1024, 4096
	actorRole                 = "actor"
)

// tight gives a Config limits that a short script reaches.
func tight(cfg endpoint.Config) endpoint.Config {
	cfg.EagerLimit, cfg.RecvBuffer, cfg.Frames = scriptLimit, scriptWindow, 4
	return cfg
}

func TestRandomScriptsInOneProcess(t *testing.T) {
	l := listen(t, tight(endpoint.Config{}))
	checkScripts(t, endpoint.Config{}, direct(t, &Actor{listener: l}), l.Addr().String())
}

func TestRandomScriptsInTwoProcesses(t *testing.T) {
	child, address := spawn(t, actorRole)
	far := rpc.NewClient(child)
	checkScripts(t, endpoint.Config{}, far, address)
	require.NoError(t, far.Close())
	require.NoError(t, child.Wait())
}

// playActor is the other process.
func playActor() error {
	l, err := patient(tight(endpoint.Config{})).Listen(context.Background(), os.Getenv(addressVariable))
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	(&Actor{listener: l}).serve(struct {
		io.Reader
		io.WriteCloser
	}{os.Stdin, os.Stdout})
	return l.Close()
}

// direct returns the way to an actor of this process.
func direct(t *testing.T, a *Actor) *rpc.Client {
	near, far := net.Pipe()
	served := start(func() error { a.serve(far); return nil })
	client := rpc.NewClient(near)
	t.Cleanup(func() { require.NoError(t, errors.Join(client.Close(), <-served)) })
	return client
}

var steps = rapid.Custom(func(t *rapid.T) Step {
	kind := rapid.SampledFrom([]endpoint.Kind{endpoint.KindSend, endpoint.KindSend, endpoint.KindRecv, endpoint.KindRecv, 0}).Draw(t, "kind")
	if kind == 0 {
		return Step{Size: rapid.IntRange(0, 4).Draw(t, "ago")}
	}
	// The inline limit, half the eager limit, the eager limit, the window, and one request.
	edges := []int{1, 244, scriptLimit / 2, scriptLimit, scriptLimit, scriptWindow}
	if enginetest.OnSoft() {
		edges = append(edges, pastChunk-1)
	}
	size := rapid.SampledFrom(edges).Draw(t, "edge") + rapid.IntRange(-1, 1).Draw(t, "off")
	return Step{Kind: kind, Size: size, Registered: rapid.Bool().Draw(t, "registered")}
})

// checkScripts holds order, content and exactly-once, between an actor that dials with cfg and
// one that listens at the address.
func checkScripts(t *testing.T, cfg endpoint.Config, far *rpc.Client, address string) {
	actors := [2]*rpc.Client{direct(t, &Actor{cfg: tight(cfg)}), far}
	rapid.Check(t, func(t *rapid.T) {
		both := func(method string, args, replies [2]any) {
			other := actors[1].Go(method, args[1], replies[1], nil)
			require.NoError(t, errors.Join(actors[0].Call(method, args[0], replies[0]), (<-other.Done).Error))
		}
		both("Actor.Connect", [2]any{address, address}, [2]any{})
		// The sides take the steps of a round at the same time.
		seed := 0
		for range rapid.IntRange(0, 8).Draw(t, "rounds") {
			var round [2]any
			for side := range round {
				some := rapid.SliceOfN(steps, 0, 12).Draw(t, "steps")
				for i := range some {
					seed++
					some[i].Seed = seed
				}
				round[side] = some
			}
			both("Actor.Post", round, [2]any{})
		}
		end := rapid.SampledFrom([][2]int{{shutsDown, waits}, {waits, shutsDown}, {shutsDown, shutsDown}, {breaks, waits}, {waits, breaks}}).Draw(t, "end")
		var reports [2]Report
		both("Actor.Finish", [2]any{end[0], end[1]}, [2]any{&reports[0], &reports[1]})

		broken := end[0] == breaks || end[1] == breaks
		for side, r := range reports {
			require.Equal(t, !broken, r.EOF)
			require.True(t, explains(reports[1-side].Ops, r.Arrivals, broken, broken || reports[1-side].Dropped), "side %d got other messages than were sent", side)
			for _, op := range r.Ops {
				if end[side] == shutsDown && end[1-side] == waits && op.Kind == endpoint.KindSend {
					require.True(t, op.Err == "" || op.Canceled, "a shutdown finishes its own side's sends: %s", op.Err)
				}
			}
		}
	})
}

// explains reports whether the arrivals are the sends that were not canceled, in order and with no
// gap. They may stop before a send that failed or, if mayStop is set, before any. After a break
// they may include sends whose outcome the break has hidden, or whose cancel it has.
func explains(ops []Outcome, arrivals []Arrival, broken, mayStop bool) bool {
	if len(ops) == 0 || mayStop && len(arrivals) == 0 {
		return len(arrivals) == 0
	}
	op, rest := ops[0], ops[1:]
	if op.Kind != endpoint.KindSend || op.Canceled {
		return explains(rest, arrivals, broken, mayStop)
	}
	if op.Err != "" && !broken {
		return len(arrivals) == 0 && explains(rest, nil, broken, mayStop)
	}
	arrived := len(arrivals) > 0 && arrivals[0].Size == op.Size && bytes.HasPrefix(pattern(op.Seed, op.Size), arrivals[0].Start)
	return arrived && explains(rest, arrivals[1:], broken, mayStop) || op.Err != "" && explains(rest, arrivals, broken, mayStop)
}
