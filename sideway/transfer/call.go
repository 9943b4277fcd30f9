package transfer

// This file has the calls that a Peer makes, which go on by another path when theirs fails.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"
)

// unfenced returns the failed links that the peer has yet to close.
func (p *Peer) unfenced() []id {
	p.agent.mu.Lock()
	defer p.agent.mu.Unlock()
	return slices.Clone(p.agent.unfenced[p.remote])
}

// abandon gives up a link on which something may still reach the peer.
func (p *Peer) abandon(l *link, cause error) {
	l.fail(cause)
	a := p.agent
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.unfenced[p.remote], l.id) {
		a.unfenced[p.remote] = append(a.unfenced[p.remote], l.id)
	}
}

func (p *Peer) fenced(links []id) {
	a := p.agent
	a.mu.Lock()
	defer a.mu.Unlock()
	a.unfenced[p.remote] = slices.DeleteFunc(a.unfenced[p.remote], func(l id) bool { return slices.Contains(links, l) })
	if len(a.unfenced[p.remote]) == 0 {
		delete(a.unfenced, p.remote)
	}
}

// fence returns once the peer has closed every link that was abandoned before.
func (p *Peer) fence(ctx context.Context) (err error) {
	if len(p.unfenced()) > 0 {
		_, err = p.call(ctx, request{})
	}
	return err
}

// call repeats a request until it is answered, on the path that has the least to do. Each try also
// fences, so no earlier try can take effect after it.
func (p *Peer) call(ctx context.Context, r request) (reply, error) {
	for ctx.Err() == nil {
		var l *link
		err := p.await(ctx, func() bool {
			l = p.quickestLink()
			return l != nil
		})
		if err != nil {
			break
		}
		r.Fence = p.unfenced()
		answer, err := l.call(ctx, r)
		if err == nil {
			p.fenced(r.Fence)
			return answer, nil
		}
		if l.life.Err() != nil {
			p.abandon(l, err)
		}
	}
	return reply{}, p.explain(context.Cause(ctx))
}

// notify is step 4 of a transfer.
func (p *Peer) notify(ctx context.Context, t *transfer, n *notice) error {
	bounded, cancel := p.bound(ctx, time.Now())
	defer cancel()
	if err := p.flush(bounded, t.wroteOn); err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	// Once the notice has left only the peer's answer settles the outcome, so that gets some time more.
	extended, fail := context.WithCancelCause(context.Background())
	defer fail(nil)
	defer context.AfterFunc(bounded, func() {
		time.AfterFunc(p.grace(), func() { fail(context.Cause(bounded)) })
	})()
	n.ID = newID()
	p.mu.Lock()
	n.Forget, p.forget = p.forget, nil
	p.mu.Unlock()
	for pause := firstPause; ; {
		answer, err := p.call(extended, request{Notice: n})
		if err != nil {
			return doubtful(ctx, ErrUnconfirmed, err)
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
	p.forget = append(p.forget, n.ID)
	return nil
}

// flush returns once the writes that these links have finished are in the peer's memory. A NIC may
// acknowledge a write before that, and a notice that takes another NIC could then overtake it. A
// message cannot overtake the writes of its own link, and neither can the closing of that link.
func (p *Peer) flush(ctx context.Context, links []*link) error {
	var flushing sync.WaitGroup
	for _, l := range links {
		flushing.Go(func() {
			if _, err := l.call(ctx, request{}); err != nil && l.life.Err() != nil {
				p.abandon(l, err) // which the notice fences
			}
		})
	}
	flushing.Wait()
	return p.explain(context.Cause(ctx))
}
