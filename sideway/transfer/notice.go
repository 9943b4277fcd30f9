package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/rdma/rdma/sideway/endpoint"
)

// This file sends and receives notices. A notice arrives after all the data of its transfer, and once:
//
//  1. The sender makes a call on each link that has carried its writes (flush). The replies show that the
//     data is in the peer's memory.
//  2. It sends the notice with a random id, and repeats it on another link if the first fails.
//  3. The receiver remembers the id, and drops a repeat. A later notice tells it which ids it may forget.

const (
	// MaxNoticeSize is the most bytes that a notice carries.
	MaxNoticeSize = 4096
	// maxNotices is how many notices may wait for NextNotice.
	maxNotices = 4096
	// noticeRetention is how long the id of a notice is kept for a peer that never says to forget it.
	noticeRetention = time.Hour
)

// Notice tells that a peer's transfer has moved all its data.
type Notice struct {
	// Data is what the peer passed to WriteNotify or ReadNotify.
	Data []byte
	// From is the address of one of the peer's NICs.
	From netip.Addr
}

// notify sends the notice of a transfer that has moved all its data.
func (p *Peer) notify(ctx context.Context, t *transfer, n *notice) error {
	bounded, cancel := p.withTimeout(ctx, time.Now())
	defer cancel()
	if err := p.flush(bounded, t.wroteOn); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	// Once the notice has left, only the peer's answer tells whether it has arrived. So the call
	// has a context of its own, which ends a little later.
	extended, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	stop := context.AfterFunc(bounded, func() {
		time.AfterFunc(p.lastAnswerTimeout(), func() { fail(context.Cause(bounded)) })
	})
	defer stop()

	n.ID = newID()
	p.mu.Lock()
	n.Forget = p.confirmedNotices
	p.confirmedNotices = nil
	p.mu.Unlock()
	pause := firstPause
	for {
		answer, err := p.call(extended, request{Notice: n})
		if err != nil {
			return uncertain(ctx, ErrUnconfirmed, err)
		}
		if !answer.Full {
			break
		}
		pause = backOff(bounded, min(pause, 10*firstPause))
		if errors.Is(context.Cause(bounded), ErrUnreachable) {
			return fmt.Errorf("%w: the data has moved, but %d notices wait there; it must call NextNotice", context.Cause(bounded), maxNotices)
		}
		if bounded.Err() != nil {
			return cmp.Or(ctx.Err(), context.Cause(bounded))
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.confirmedNotices = append(p.confirmedNotices, n.ID)
	return nil
}

// flush returns once the writes that these links have finished are in the peer's memory. A NIC may
// acknowledge a write before that, and a notice that takes another NIC could then overtake it. A
// message cannot overtake the writes of its own link, and neither can the closing of that link.
func (p *Peer) flush(ctx context.Context, links []*link) error {
	var flushing sync.WaitGroup
	for _, l := range links {
		flushing.Go(func() {
			_, err := l.call(ctx, request{})
			if err != nil && l.life.Err() != nil {
				p.abandon(l, err) // the notice's own request then fences it
			}
		})
	}
	flushing.Wait()
	return p.explain(context.Cause(ctx))
}

// takeNotice queues a notice, unless it came before by another link. It reports false if it cannot.
func (a *Agent) takeNotice(from *inboundLink, n *notice) bool {
	if len(n.Data) > MaxNoticeSize {
		from.fail(endpoint.ErrProtocol)
	}
	if from.life.Err() != nil {
		return false // the link may have been fenced, and the notice sent again and forgotten
	}
	for _, name := range n.Forget {
		delete(a.seenNotices, name)
	}
	if !a.seenNotices[n.ID].IsZero() {
		return true
	}
	select {
	case a.notices <- Notice{n.Data, from.ep.RemoteAddr().Addr()}:
		a.seenNotices[n.ID] = time.Now()
		return true
	default:
		return false
	}
}

// NextNotice waits for a notice from any peer. Each goes to one caller. While 4,096 are waiting,
// the transfers that bring further ones wait too.
func (a *Agent) NextNotice(ctx context.Context) (Notice, error) {
	var err error
	select {
	case n := <-a.notices:
		return n, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-a.life.Done():
		err = fmt.Errorf("transfer: %w", errAgentClosed)
	}
	// A notice that is waiting is returned even so.
	select {
	case n := <-a.notices:
		return n, nil
	default:
		return Notice{}, err
	}
}
