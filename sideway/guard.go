package sideway

import (
	"runtime"
	"sync/atomic"
)

// guard keeps an MW or MR from being destroyed while a post makes the provider
// read it. Posts are short, so the closer spins.
type guard struct {
	kind  kind
	state atomic.Int64 // posts in progress, plus guardShut
}

const guardShut = -1 << 62

func (g *guard) isShut() bool { return g.state.Load() < 0 }

func (g *guard) enter() bool {
	if g.state.Add(1) < 0 {
		g.leave()
		return false
	}
	return true
}

func (g *guard) leave() { g.state.Add(-1) }

// shut waits out posts in progress and calls destroy. If that fails, posts may go on.
func (g *guard) shut(destroy func() error) error {
	g.state.Add(guardShut)
	for g.state.Load() != guardShut {
		runtime.Gosched()
	}
	err := destroy()
	if err != nil {
		g.reopen()
	}
	return err
}

// reopen lets posts go on after shut.
func (g *guard) reopen() { g.state.Add(-guardShut) }
