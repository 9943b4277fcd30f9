package cm

// iWARP forbids the side that accepts to send first, and Soft-iWARP drops a connection on which
// it does so too soon. So two ids of this package exchange a greeting before either reports that
// it is connected:
//
//  1. Each side registers a small control region, which holds none of the program's data.
//  2. The request has greetingMagic after its padded private data, and then the RemoteBuffer of
//     that region. The reply has the same.
//  3. When the device reports the connection, the id holds that event back. The dialer writes a
//     word into the peer's region.
//  4. The side that accepts sees the word arrive, writes one back, and releases its event.
//  5. The dialer sees that word arrive, and releases its event. Until then it writes again from
//     time to time, because Soft-iWARP overlooks data that comes while its accept call is still
//     running, until more comes.
//
// A write takes no receive, and gives the peer no completion, so the QP's user sees nothing of
// this. Other programs ignore what follows their private data, and get no greeting.
//
// The regions last as long as their ids, since the QPs read them in place of empty reads
// (see driver/iwarp/probe.go).

import (
	"bytes"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/iwarp"
)

const greetingMagic = "\xffgreet1\x00"

// The layout of a control region.
const (
	wordSize = 4

	incomingWordOffset = 0 // the peer writes its greeting here
	outgoingWordOffset = 4 // our greeting is sent from here
	probeSourceOffset  = 8 // the peer's probes read this byte
	probeTargetOffset  = 9 // our probes read into this byte
	controlSize        = 12
)

// A write brings no event, so each side polls for the peer's word, with pauses that double.
const (
	firstGreetingPause   = 20 * time.Microsecond
	longestGreetingPause = 10 * time.Millisecond
	// repeatGreetingAfter is how long the dialer waits before it first writes again. That doubles too.
	repeatGreetingAfter = 20 * time.Millisecond
)

// greeting is an id's part in the exchange. It is guarded by ID.mu.
type greeting struct {
	control *sideway.MR          // ours, from Connect or Accept on
	peer    sideway.RemoteBuffer // the peer's control region, if it has offered one
	held    *driver.CMEvent      // the event of the new connection, while it is held back
}

func (g *greeting) peerOffered() bool { return g.peer.Len() == controlSize }

// agreed reports whether both sides have offered a greeting.
func (g *greeting) agreed() bool { return g.control != nil && g.peerOffered() }

// arrived reports whether the peer has written its word.
func (g *greeting) arrived() bool {
	word := (*atomic.Uint32)(unsafe.Pointer(&g.control.Bytes()[incomingWordOffset]))
	return word.Load() != 0
}

// currentGreeting returns a copy of the id's greeting.
func (id *ID) currentGreeting() greeting {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.iwarp.greeting
}

// offerGreeting registers our control region, and returns the private data that announces it.
func (id *ID) offerGreeting(data []byte, size int) ([]byte, error) {
	control, err := id.QP().PD().AllocMR(controlSize, sideway.RemoteRead|sideway.RemoteWrite)
	if err != nil {
		return nil, err
	}
	control.Bytes()[outgoingWordOffset] = 1
	id.mu.Lock()
	id.iwarp.greeting.control = control
	id.mu.Unlock()
	return control.Remote().AppendBinary(append(padded(data, size), greetingMagic...))
}

// readOffer takes the peer's offer, if there is one, from the end of its private data. It returns
// the program's own data, padded to size.
func (g *greeting) readOffer(data []byte, size int) []byte {
	data = padded(data, size)
	region, found := bytes.CutPrefix(data[size:], []byte(greetingMagic))
	if !found || g.peer.UnmarshalBinary(region) != nil {
		return data
	}
	return data[:size:size]
}

// padded fills data up to the size that it has on the other transports.
func padded(data []byte, size int) []byte {
	return slices.Concat(data, make([]byte, max(size-len(data), 0)))
}

// startGreeting holds the event of the new connection back, and runs steps 3 to 5 on a goroutine.
// The caller holds id.mu.
func (id *ID) startGreeting(connected *driver.CMEvent) {
	id.iwarp.greeting.held = connected
	g := id.iwarp.greeting
	go func() {
		err := id.exchangeGreetings(&g)
		if err != nil {
			state, _ := id.QP().QueryState() // a QP that cannot be queried is not in ERR
			if state == qpstate.Err {
				return // the connection has ended, and its own event says so
			}
		}
		id.mu.Lock()
		defer id.mu.Unlock()
		switch {
		case id.err != nil:
		case err != nil:
			id.endWithEvent(ConnectError, id.setUpOp(), err)
		default:
			id.releaseHeldEvent()
		}
	}()
}

func (id *ID) exchangeGreetings(g *greeting) error {
	qp := id.QP()
	if _, err := qp.QueryState(); err != nil { // so that the QP learns that the device has moved it to RTS
		return err
	}
	write := func() error {
		return bridge.WriteUnseen(id.ctx, qp, g.control, outgoingWordOffset, wordSize, g.peer.Addr()+incomingWordOffset, uint32(g.peer.Key()))
	}
	if id.passive {
		if err := id.awaitGreeting(g, nil); err != nil {
			return err
		}
		return write()
	}
	for wait := repeatGreetingAfter; !g.arrived(); wait *= 2 {
		if err := write(); err != nil {
			return err
		}
		if err := id.awaitGreeting(g, time.After(wait)); err != nil {
			return err
		}
	}
	return nil
}

// awaitGreeting returns when the peer's word has arrived or the timeout has come. It fails if the id ends first.
func (id *ID) awaitGreeting(g *greeting, timeout <-chan time.Time) error {
	for pause := firstGreetingPause; !g.arrived(); pause = min(2*pause, longestGreetingPause) {
		select {
		case <-time.After(pause):
		case <-timeout:
			return nil
		case <-id.ctx.Done():
			return id.ctx.Err()
		}
	}
	return nil
}

// releaseHeldEvent reports the connection, unless that has been done. The caller holds id.mu.
func (id *ID) releaseHeldEvent() {
	held := id.iwarp.greeting.held
	id.iwarp.greeting.held = nil
	if held != nil {
		id.recordEvent(held)
	}
}

// setUpProbe readies the QP for its user. If both sides have a control region, the QP will read
// the peer's in place of an empty read. Otherwise ours has no use, and its key is revoked.
func (id *ID) setUpProbe() error {
	g := id.currentGreeting()
	if !g.agreed() {
		return g.control.Close()
	}
	probe := iwarp.Probe{
		Local:      driver.SGE{Addr: g.control.Remote().Addr() + probeTargetOffset, Len: 1, LKey: uint32(g.control.LKey())},
		RemoteAddr: g.peer.Addr() + probeSourceOffset,
		RemoteKey:  uint32(g.peer.Key()),
	}
	return bridge.UseQP(id.QP(), func(drv driver.QP) error {
		prober, ok := drv.(iwarp.Prober)
		if ok {
			prober.SetProbe(probe)
		}
		return nil
	})
}
