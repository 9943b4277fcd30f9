package transfer

// This file is the protocol. A link is one endpoint between two agents. The side that dials reads
// and writes through it, and both sides make calls on it: a request and its reply, each one message
// of JSON. docs/transfer.md lists them.

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"sync"

	"github.com/rdma/rdma/sideway/endpoint"
)

const (
	protocolVersion = 1
	maxMessage      = 1 << 20
	maxLookUp       = 128 // regions in one request, so that the reply fits a message
	maxHandlers     = 64  // requests that one link works on at once
)

var magic = [3]byte{'S', 'T', 'R'}

// hello is the private data of a request for a link, of its acceptance and of its rejection.
type hello struct {
	Magic   [3]byte
	Version uint8
	Agent   id // that listens; zero in a request that takes any
	Peer    id // the dialer's Peer
	Link    id
}

func (h hello) encode() []byte {
	h.Magic, h.Version = magic, protocolVersion
	p, _ := binary.Append(nil, binary.BigEndian, h) // it has a fixed size, so this cannot fail
	return p
}

func parseHello(p []byte) (h hello, err error) {
	_, err = binary.Decode(p, binary.BigEndian, &h)
	switch {
	case err != nil || h.Magic != magic:
		return h, fmt.Errorf("%w: the other side is no agent of package transfer; check the port", endpoint.ErrProtocol)
	case h.Version != protocolVersion:
		return h, fmt.Errorf("%w: the other side speaks version %d of package transfer's protocol, and this side %d", endpoint.ErrProtocol, h.Version, protocolVersion)
	}
	return h, nil
}

// request asks for any of these things. An empty one shows that the writes before it have landed.
type request struct {
	ListNICs bool    `json:"list_nics,omitempty"`
	Fence    []id    `json:"fence,omitempty"`   // links to close, before anything else
	LookUp   []id    `json:"look_up,omitempty"` // regions
	Notice   *notice `json:"notice,omitempty"`
	Revoke   id      `json:"revoke,omitempty"` // a region, from the side that listens
}

type notice struct {
	ID     id     `json:"id"`
	Data   []byte `json:"data"`
	Forget []id   `json:"forget,omitempty"` // earlier notices that will not be sent again
}

type reply struct {
	NICs    []remoteNIC          `json:"nics,omitempty"`
	Regions map[id]*remoteRegion `json:"regions,omitempty"` // those that exist
	Full    bool                 `json:"full,omitempty"`    // there was no room for the notice
}

type message struct {
	Call    uint64   `json:"call"`
	Request *request `json:"request,omitempty"`
	Reply   reply    `json:"reply,omitzero"`
}

type link struct {
	id   id
	ep   *endpoint.Endpoint
	life context.Context // its cause is why the link has ended
	fail context.CancelCauseFunc

	mu       sync.Mutex
	lastCall uint64
	calls    map[uint64]chan reply
}

func newLink(ctx context.Context, name id, ep *endpoint.Endpoint) *link {
	l := &link{id: name, ep: ep, calls: map[uint64]chan reply{}}
	l.life, l.fail = context.WithCancelCause(ctx)
	return l
}

// close returns once the queue pair has stopped, so that nothing more lands through it.
func (l *link) close(cause error) {
	l.fail(cause)
	_ = l.ep.Close() // it is a reset, whose error tells nothing
	<-l.ep.Done()
}

// serve takes messages until the link ends, closes it, and returns the cause.
func (l *link) serve(handle func(*request) reply) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	slots := make(chan struct{}, maxHandlers)
	for {
		m, err := l.receive()
		if err != nil {
			l.close(err)
			return context.Cause(l.life)
		}
		if m.Request == nil {
			l.answered(m)
			continue
		}
		slots <- struct{}{}
		handlers.Go(func() {
			if err := l.send(l.life, message{Call: m.Call, Reply: handle(m.Request)}); err != nil {
				l.fail(err)
			}
			<-slots
		})
	}
}

func (l *link) receive() (m message, err error) {
	p, err := l.ep.RecvMessage(l.life)
	if err != nil {
		return m, err
	}
	if err := json.Unmarshal(p, &m); err != nil {
		return m, fmt.Errorf("%w: %w", endpoint.ErrProtocol, err)
	}
	return m, nil
}

func (l *link) send(ctx context.Context, m message) error {
	p, err := json.Marshal(m)
	if err != nil {
		return err
	}
	return l.ep.Send(ctx, p)
}

func (l *link) answered(m message) {
	l.mu.Lock()
	defer l.mu.Unlock()
	select {
	case l.calls[m.Call] <- m.Reply:
	default: // the caller has gone
	}
}

// call returns the reply to a request. Unless the context has ended, an error ends the link.
func (l *link) call(ctx context.Context, r request) (reply, error) {
	replied := make(chan reply, 1)
	l.mu.Lock()
	l.lastCall++
	number := l.lastCall
	l.calls[number] = replied
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.calls, number)
	}()
	if err := l.send(ctx, message{Call: number, Request: &r}); err != nil && ctx.Err() == nil {
		l.fail(err)
	}
	select {
	case answer := <-replied:
		return answer, nil
	case <-l.life.Done():
		return reply{}, context.Cause(l.life)
	case <-ctx.Done():
		return reply{}, context.Cause(ctx)
	}
}
