package cm

// iWARP forbids the side that accepts to send first, and Soft-iWARP drops a connection on which
// it does so too soon. So between two ids of this package, the dialer always sends a greeting:
//
//  1. Each side registers a control region of 8 bytes, which holds none of the program's data.
//  2. The request has greetingMagic after its padded private data, and then the RemoteBuffer of
//     that region. The reply has the same.
//  3. The dialer writes the first word of the peer's region before Connect returns.
//  4. The side that accepts sees that word change, and only then is established.
//
// A write takes no receive, and gives that side no completion, so the QP's user sees nothing
// of this. Other programs ignore what follows their private data, and get no greeting.
//
// The regions last as long as their ids, since the QPs read them in place of empty reads
// (see driver/iwarp/probe.go).

import (
	"bytes"
	"context"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/iwarp"
)

const (
	greetingMagic = "\xffgreet1\x00"
	// A control region has the word of the greeting, then the byte that the peer's probes read,
	// and then the byte into which our own do.
	probeSourceOffset = 4
	probeTargetOffset = 5
	controlSize       = 8
)

// greeting is guarded by ID.mu.
type greeting struct {
	control *sideway.MR          // ours, from Connect or Accept on
	peer    sideway.RemoteBuffer // the peer's control region, if it has offered one
}

func (g *greeting) offered() bool { return g.peer.Len() == controlSize }

func (g *greeting) word() *atomic.Uint32 {
	return (*atomic.Uint32)(unsafe.Pointer(&g.control.Bytes()[0]))
}

// isAwaited reports whether the side that accepts has asked for a greeting, and not got it yet.
func (g *greeting) isAwaited() bool { return g.control != nil && g.word().Load() == 0 }

// readOffer takes the peer's offer, if there is one, from the end of its private data. It returns
// the program's own data, padded to size.
func (g *greeting) readOffer(data []byte, size int) []byte {
	data = padded(data, size)
	place, found := bytes.CutPrefix(data[size:], []byte(greetingMagic))
	if !found || g.peer.UnmarshalBinary(place) != nil {
		return data
	}
	return data[:size:size]
}

// padded fills data up to the size that it has on the other transports.
func padded(data []byte, size int) []byte {
	return slices.Concat(data, make([]byte, max(size-len(data), 0)))
}

// offerGreeting registers our control region, and returns the private data that announces it.
func (id *ID) offerGreeting(data []byte, size int) ([]byte, error) {
	control, err := id.QP().PD().AllocMR(controlSize, sideway.RemoteRead|sideway.RemoteWrite)
	if err != nil {
		return nil, err
	}
	id.mu.Lock()
	id.iwarp.greeting.control = control
	id.mu.Unlock()
	return control.Remote().AppendBinary(append(padded(data, size), greetingMagic...))
}

func (id *ID) greeting() greeting {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.iwarp.greeting
}

// setProbe tells the QP of both control regions.
func (g *greeting) setProbe(qp *sideway.QP) error {
	return bridge.UseQP(qp, func(drv driver.QP) error {
		drv.(iwarp.Prober).SetProbe(iwarp.Probe{
			Local:      driver.SGE{Addr: g.control.Remote().Addr() + probeTargetOffset, Len: 1, LKey: uint32(g.control.LKey())},
			RemoteAddr: g.peer.Addr() + probeSourceOffset,
			RemoteKey:  uint32(g.peer.Key()),
		})
		return nil
	})
}

// sendGreeting is the dialer's step 3. It revokes our control region if the peer has no use for it.
func (id *ID) sendGreeting(ctx context.Context) error {
	g := id.greeting()
	if g.control == nil || !g.offered() || id.ended() != nil {
		return g.control.Close()
	}
	if err := g.setProbe(id.QP()); err != nil {
		return err
	}
	g.word().Store(1)
	return bridge.WriteUnseen(ctx, id.QP(), g.control, g.peer.Addr(), uint32(g.peer.Key()))
}

// expectGreeting prepares step 4 if the dialer has offered a greeting, and returns the private data of the reply.
func (id *ID) expectGreeting(data []byte) ([]byte, error) {
	g := id.greeting()
	if !g.offered() || id.QP() == nil {
		return data, nil
	}
	reply, err := id.offerGreeting(data, MaxAcceptData)
	if err != nil {
		return nil, err
	}
	g = id.greeting()
	if err := g.setProbe(id.QP()); err != nil {
		return nil, err
	}
	go id.awaitGreeting(g)
	return reply, nil
}

// awaitGreeting establishes the id once the dialer has written its word. A write brings no event,
// so it polls. That takes one round trip, unless the dialer has stopped.
func (id *ID) awaitGreeting(g greeting) {
	const firstPause, longestPause = 20 * time.Microsecond, 10 * time.Millisecond
	for pause := firstPause; g.isAwaited(); pause = min(2*pause, longestPause) {
		select {
		case <-time.After(pause):
		case <-id.life.Done():
			return
		}
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.err == nil && id.phase == accepting {
		id.stopAnswerTimer()
		id.phase = established
		id.channel.push(Event{Type: Established, ID: id, Peer: id.peer})
	}
}
