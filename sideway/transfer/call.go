package transfer

// This file makes a Peer's requests, and fences links that have failed.
//
// When a link fails, its writes and requests may still be in the network. They must not take effect after
// those that replace them. So the link is abandoned: its id goes into the Fence field of every later request
// to that agent, which closes the link before it does anything else, until one of those requests has been
// answered.

import (
	"context"
	"slices"
)

// unfencedLinks returns the abandoned links that the peer has not confirmed to be closed.
func (p *Peer) unfencedLinks() []id {
	p.agent.mu.Lock()
	defer p.agent.mu.Unlock()
	return slices.Clone(p.agent.unfenced[p.remote])
}

// abandon fails a link on which something may still reach the peer, and has later requests fence it.
func (p *Peer) abandon(l *link, cause error) {
	l.fail(cause)
	a := p.agent
	a.mu.Lock()
	defer a.mu.Unlock()
	if !slices.Contains(a.unfenced[p.remote], l.id) {
		a.unfenced[p.remote] = append(a.unfenced[p.remote], l.id)
	}
}

// markFenced notes that the peer has closed these links.
func (p *Peer) markFenced(links []id) {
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
	if len(p.unfencedLinks()) > 0 {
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
		r.Fence = p.unfencedLinks()
		answer, err := l.call(ctx, r)
		if err == nil {
			p.markFenced(r.Fence)
			return answer, nil
		}
		if l.life.Err() != nil {
			p.abandon(l, err)
		}
	}
	return reply{}, p.explain(context.Cause(ctx))
}
