package transfer

// This file is the protocol. A link is one endpoint between two agents. The side that dials reads
// and writes through it, and both sides make calls on it: a request and its reply, each one message
// of JSON. docs/reference/transfer-protocol.md lists them.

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
	Agent   id // the agent that listens; zero in a request that takes any agent
	Peer    id // the dialer's Peer
	Link    id
}

func (h hello) encode() []byte {
	h.Magic = magic
	h.Version = protocolVersion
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

// request asks for any of these things, or for none. The reply to an empty one shows that the writes before
// it on its link are in memory.
type request struct {
	ListNICs bool    `json:"list_nics,omitempty"`
	Fence    []id    `json:"fence,omitempty"`   // links to close before anything else is done
	LookUp   []id    `json:"look_up,omitempty"` // regions whose keys are wanted
	Notice   *notice `json:"notice,omitempty"`
	Revoke   id      `json:"revoke,omitempty"` // a region whose keys are to be forgotten; only a listener asks this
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

// message is a request or a reply. A reply has the call number of its request.
type message struct {
	Call    uint64   `json:"call"`
	Request *request `json:"request,omitempty"`
	Reply   reply    `json:"reply,omitzero"`
}

// link is one endpoint between two agents, and the calls that wait for a reply on it.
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
	_ = l.ep.Close() // with no linger this is a reset, whose error tells nothing
	<-l.ep.Done()
}

// serve handles the link's messages until it ends, closes it, and returns the cause. Each request is handled
// on a goroutine of its own.
func (l *link) serve(handle func(*request) reply) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	semaphore := make(chan struct{}, maxHandlers)
	for {
		m, err := l.receive()
		if err != nil {
			l.close(err)
			return context.Cause(l.life)
		}
		if m.Request == nil {
			l.deliverReply(m)
			continue
		}
		semaphore <- struct{}{}
		handlers.Go(func() {
			if err := l.send(l.life, message{Call: m.Call, Reply: handle(m.Request)}); err != nil {
				l.fail(err)
			}
			<-semaphore
		})
	}
}

func (l *link) receive() (message, error) {
	p, err := l.ep.RecvMessage(l.life)
	if err != nil {
		return message{}, err
	}
	return parseMessage(p)
}

func parseMessage(p []byte) (m message, err error) {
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

func (l *link) deliverReply(m message) {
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
	err := l.send(ctx, message{Call: number, Request: &r})
	if err != nil && ctx.Err() == nil {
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
