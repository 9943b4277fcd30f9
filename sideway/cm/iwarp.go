package cm

// On iWARP the device makes the connection, over TCP, and itself moves the QP to RTS. This file
// makes that look as it does on InfiniBand and RoCE: private data is padded, the side that dials
// gets a response, and a rejection has a reason.
//
// iWARP also forbids the side that accepts to send first, and Soft-iWARP drops a connection on
// which it does so too soon. So between two ids of this package, the dialer always sends first:
//
//  1. The request has greetingMagic after its padded private data.
//  2. The reply has the same, and then the place of one word that the dialer may write.
//  3. The dialer writes that word before Connect returns.
//  4. The side that accepts sees it change, revokes its key, and only then is established.
//
// A write takes no receive, and gives that side no completion, so the QP's user sees nothing
// of this. Other programs ignore the magic, and get no step 2.

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
)

const (
	greetingMagic = "\xffgreet1\x00"
	greetingSize  = 4
)

// iwarpState is what an id has only on iWARP. It is guarded by ID.mu.
type iwarpState struct {
	// The side that accepts:
	offered bool           // the peer's request offers a greeting
	word    *atomic.Uint32 // where our reply has asked for it

	// The side that dials:
	connectReturned chan struct{} // closed when the driver's Connect has
	unanswered      bool
	place           sideway.RemoteBuffer // for the greeting, from the peer's reply
}

func isIWARP(dev *sideway.Device) bool {
	return dev != nil && dev.Transport() == sideway.TransportIWARP
}

func (id *ID) onIWARP() bool { return isIWARP(id.Device()) }

// padded fills data up to the size that it has on the other transports.
func padded(data []byte, size int) []byte {
	return slices.Concat(data, make([]byte, max(size-len(data), 0)))
}

// cutGreeting splits private data into the program's own, at its full size, and what follows the magic.
func cutGreeting(data []byte, size int) (own, rest []byte, found bool) {
	data = padded(data, size)
	rest, found = bytes.CutPrefix(data[size:], []byte(greetingMagic))
	if found {
		data = data[:size:size]
	}
	return data, rest, found
}

// readRequest completes the private data of a request, on any transport. Nobody else has the id yet.
func (id *ID) readRequest() {
	if !id.datagram() {
		id.peer.PrivateData, _, id.iwarp.offered = cutGreeting(id.peer.PrivateData, MaxConnectData)
	}
}

// translateIWARP turns an event of iWARP's into the one that InfiniBand would give, and reports
// whether there is one. The caller holds id.mu.
func (id *ID) translateIWARP(e *driver.CMEvent) bool {
	p := &e.Params
	id.iwarp.unanswered = false
	switch {
	case e.Type == driver.CMDisconnected && id.iwarp.word != nil && id.iwarp.word.Load() == 0:
		e.Type, e.Errno = driver.CMConnectError, syscall.ECONNABORTED // the dialer had given up
	case e.Type == driver.CMEstablished && id.passive:
		return id.iwarp.word == nil
	case e.Type == driver.CMEstablished:
		e.Type = driver.CMConnectResponse
		var place []byte
		p.PrivateData, place, _ = cutGreeting(p.PrivateData, MaxAcceptData)
		_ = id.iwarp.place.UnmarshalBinary(place) // without a place there is no greeting
		if bridge.QuirksOf(id.Device()).SwapsReadDepths {
			p.InitiatorDepth, p.ResponderResources = p.ResponderResources, p.InitiatorDepth
		}
	case e.Type == driver.CMRejected:
		e.Reason = driver.RejectByPeer
		if e.Errno == syscall.ECONNREFUSED && len(p.PrivateData) == 0 {
			e.Reason = driver.RejectNoListener
		}
		p.PrivateData = padded(p.PrivateData, MaxRejectData)
	}
	return true
}

// connectIWARP is the driver's Connect. A device may open the TCP connection within that call,
// which no context can end. So it runs aside, and its failure becomes an event.
func (id *ID) connectIWARP(asked driver.CMParams) error {
	drv, qp, returned := id.drv, id.QP(), make(chan struct{})
	connect := func() error { return drv.Connect(asked) }
	if qp != nil {
		asked.PrivateData = append(padded(asked.PrivateData, MaxConnectData), greetingMagic...)
		// The QP is kept open meanwhile, or its number could come to name another.
		connect = func() error { return bridge.UseQP(qp, func(driver.QP) error { return drv.Connect(asked) }) }
	}
	id.mu.Lock()
	id.iwarp.connectReturned, id.iwarp.unanswered = returned, true
	id.mu.Unlock()
	go func() {
		err := connect()
		close(returned)
		if err == nil {
			return
		}
		e := driver.CMEvent{Type: driver.CMConnectError}
		e.Errno, _ = errors.AsType[syscall.Errno](err)
		switch e.Errno {
		case syscall.ECONNREFUSED, syscall.ECONNRESET:
			e.Type = driver.CMRejected
		case syscall.ETIMEDOUT, syscall.EHOSTUNREACH:
			e.Type = driver.CMUnreachable
		default:
		}
		id.onEvent(e)
	}()
	return nil
}

// letGo runs f, which frees objects of the id. iWARP cannot take a request back, and the kernel
// frees neither the id nor its QP until the peer answers or the request times out. So while the
// request is unanswered, f runs in the background.
func (id *ID) letGo(f func() error) error {
	id.mu.Lock()
	returned, unanswered := id.iwarp.connectReturned, id.iwarp.unanswered
	id.mu.Unlock()
	free := func() error {
		if returned != nil {
			<-returned
		}
		return f()
	}
	if !unanswered {
		return free()
	}
	go func() { _ = free() }() // there is nobody left to tell of a failure
	return nil
}

// portTries is how often a free port is chosen, since iWARP may then find it taken in TCP.
const portTries = 8

// metTCPSocket reports whether the id has failed on iWARP for want of its local TCP port.
func (id *ID) metTCPSocket(err error) bool {
	return id.onIWARP() && (errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL))
}

// hasIWARP reports whether one of the devices that the manager's ids may use is an iWARP device.
func (m manager) hasIWARP() bool {
	if m.device != nil {
		return isIWARP(m.device)
	}
	return ibverbs.HasIWARP()
}

// bindIPv4Too gives an id on every IPv6 address a twin for IPv4, which iWARP does not map to IPv6.
func (id *ID) bindIPv4Too(port uint16) (err error) {
	id.ipv4Twin, err = id.manager.NewID(driver.PortSpaceTCP, id.onEvent)
	if err != nil {
		return err
	}
	_, err = id.ipv4Twin.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), port))
	return err
}

// finishConnectIWARP follows the peer's answer.
func (id *ID) finishConnectIWARP(ctx context.Context) error {
	if err := id.bringUp(); err != nil {
		return err
	}
	id.mu.Lock()
	place := id.iwarp.place
	id.mu.Unlock()
	if place.Len() == greetingSize && id.ended() == nil {
		word, err := id.QP().PD().AllocMR(greetingSize, 0)
		if err != nil {
			return err
		}
		defer word.Close()
		word.Bytes()[0] = 1
		err = bridge.WriteUnseen(ctx, id.QP(), word, place.Addr(), uint32(place.Key()))
		if err != nil {
			return err
		}
	}
	return id.establish()
}

// acceptIWARP is the driver's Accept.
func (id *ID) acceptIWARP(asked driver.CMParams) (err error) {
	var word *sideway.MR
	if id.iwarp.offered && id.QP() != nil {
		word, err = id.QP().PD().AllocMR(greetingSize, sideway.RemoteWrite)
		if err != nil {
			return err
		}
		reply := append(padded(asked.PrivateData, MaxAcceptData), greetingMagic...)
		asked.PrivateData, _ = word.Remote().AppendBinary(reply) // that of an MR is valid
		value := (*atomic.Uint32)(unsafe.Pointer(&word.Bytes()[0]))
		id.mu.Lock()
		id.iwarp.word = value
		id.mu.Unlock()
		go id.awaitGreeting(word, value)
	}
	err = id.drv.Accept(asked)
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		return errPeerLeft
	}
	if err == nil && id.QP() != nil {
		_, err = id.QP().QueryState() // which the device has changed
	}
	return err
}

// awaitGreeting establishes the id once the dialer has written word. A write brings no event, so
// it polls. That takes one round trip, unless the dialer has stopped.
func (id *ID) awaitGreeting(word *sideway.MR, value *atomic.Uint32) {
	for pause := 20 * time.Microsecond; value.Load() == 0 && id.life.Err() == nil; pause = min(2*pause, 10*time.Millisecond) {
		select {
		case <-time.After(pause):
		case <-id.life.Done():
		}
	}
	_ = word.Close() // if this fails, closing the PD reports it
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.err == nil && id.phase == accepting {
		id.stopAnswerTimer()
		id.phase = established
		id.channel.push(Event{Type: Established, ID: id, Peer: id.peer})
	}
}
