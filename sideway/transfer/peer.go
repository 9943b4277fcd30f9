package transfer

// This file opens a peer and keeps its paths up. A path is a NIC of ours and one of the peer's.
//
//  1. discover dials the address from each of our NICs, and asks for the peer's id and its list of NICs.
//  2. pairNICs makes the paths.
//  3. Each path's goroutine (maintain) dials a link, serves it until it fails, and dials again.
//
// Every link names the agent that it expects, so none ever leads to a peer that has restarted. Peer.mu guards
// the paths, and the transfers while they move.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway/endpoint"
)

// openGrace is how long Open waits for the other paths once one is up.
const openGrace = 250 * time.Millisecond

var errDialing = errors.New("the path has not been connected yet")

// Peer is another agent, and the paths that lead to it.
type Peer struct {
	agent       *Agent
	address     string
	id          id
	remote      id // the agent at the other end
	nics        []remoteNIC
	paths       []*path
	completions endpoint.CompletionQueue // for the slices of all paths

	life      context.Context // ends with Close or the peer's restart, and has that as its cause
	end       context.CancelCauseFunc
	transfers sync.WaitGroup     // the calls that Close waits for
	stopPaths context.CancelFunc // Close calls it after that, since the transfers need the paths to end
	running   sync.WaitGroup     // the goroutines that stopPaths stops

	mu               sync.Mutex
	changed          chan struct{}        // wakeWaiters closes and replaces it
	regions          map[id]*remoteRegion // the look-ups that still hold
	confirmedNotices []id                 // the next notice tells the peer to forget these
	freeTransfers    []*transfer
	active           map[*transfer]bool // the transfers that may hold remote keys
	scheduler
}

// path is a pair of NICs, and the link between them.
type path struct {
	pair
	link        *link // nil while the path is down
	stats       PathStats
	meter       meter
	largeSlices largeSliceState
}

// largeSliceState says whether a path's link has carried a large slice. With a wrong MTU a link
// connects and then fails at the first one, and such a path is dialed less and less often.
type largeSliceState uint8

const (
	largeUntried largeSliceState = iota
	largePosted
	largeCarried
)

// PathStats describe a path at one moment.
type PathStats struct {
	Device, RemoteDevice string
	Local, Remote        netip.Addr
	// Err is nil while the path is up, and otherwise says why it is not.
	Err error
	// Failures counts the times that it has gone down.
	Failures int
	// BytesWritten and BytesRead count the slices that it has finished, and InFlight those that it has now.
	BytesWritten, BytesRead int64
	InFlight                int
	// BytesPerSecond is how fast it has drained lately. Until that is measured it is the slower port's rate.
	BytesPerSecond float64
}

// Open connects to the agent that listens on a "host:port", which must be the address of one of its
// NICs. Every NIC of both sides gets a path. Open succeeds if any of them works, and the rest are
// tried again in the background.
func (a *Agent) Open(ctx context.Context, address string) (*Peer, error) {
	p := &Peer{agent: a, address: address, id: newID(), changed: make(chan struct{}), regions: map[id]*remoteRegion{}, active: map[*transfer]bool{}}
	p.life, p.end = context.WithCancelCause(context.Background())
	if err := p.open(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: open %s: %w", address, err), p.Close())
	}
	return p, nil
}

func (p *Peer) open(ctx context.Context) error {
	a := p.agent
	pathsLife, stopPaths := context.WithCancel(context.Background())
	p.stopPaths = stopPaths
	p.transfers.Add(1) // so that Close waits for this
	defer p.transfers.Done()
	if err := a.ifOpen(func() { a.peers[p] = true }); err != nil {
		return err
	}
	ctx, cancel := p.withTimeout(ctx, time.Now())
	defer cancel()
	if err := p.discover(ctx); err != nil {
		return err
	}
	for _, pair := range pairNICs(a.nics, p.nics) {
		ours, theirs := a.nics[pair.local], p.nics[pair.remote]
		stats := PathStats{Device: ours.name, RemoteDevice: theirs.Name, Local: ours.addr, Remote: theirs.Addr.Addr(), Err: errDialing}
		p.paths = append(p.paths, &path{pair: pair, stats: stats, meter: newMeter(ours.rateMbps, theirs.RateMbps)})
	}
	p.running.Go(func() { p.takeCompletions(pathsLife) })
	for _, path := range p.paths {
		p.running.Go(func() { p.maintain(pathsLife, path) })
	}
	if err := p.await(ctx, p.anyUp); err != nil {
		return err
	}
	ctx, cancel = context.WithTimeout(ctx, openGrace)
	defer cancel()
	_ = p.await(ctx, func() bool { // a path that is late joins in by itself
		return !slices.ContainsFunc(p.paths, func(path *path) bool { return errors.Is(path.stats.Err, errDialing) })
	})
	return nil
}

// discover learns the peer's id and its NICs. Only some of our NICs may reach the address, so all of them
// try.
func (p *Peer) discover(ctx context.Context) error {
	trying, stop := context.WithCancel(ctx)
	defer stop()
	errs := make([]error, len(p.agent.nics))
	var first sync.Once
	var tries sync.WaitGroup
	for i, n := range p.agent.nics {
		tries.Go(func() {
			agent, nics, err := p.listNICs(trying, n)
			if err != nil {
				errs[i] = fmt.Errorf("from %s: %w", n.name, err)
				return
			}
			first.Do(func() { p.remote, p.nics = agent, nics })
			stop()
		})
	}
	tries.Wait()
	if p.nics != nil {
		return nil
	}
	return cmp.Or(context.Cause(ctx), errors.Join(errs...))
}

// listNICs is one try of discover, on a link of its own that it closes again.
func (p *Peer) listNICs(ctx context.Context, from *nic) (id, []remoteNIC, error) {
	l, agent, err := p.dial(ctx, from, p.address, 0)
	if err != nil {
		return 0, nil, err
	}
	var serving sync.WaitGroup
	serving.Go(func() { _ = l.serve(p.handleRevoke) }) // the call has the error
	answer, err := l.call(ctx, request{ListNICs: true})
	l.close(net.ErrClosed)
	serving.Wait()
	if err == nil && (len(answer.NICs) == 0 || len(answer.NICs) > maxNICs) {
		err = fmt.Errorf("%w: the peer lists %d NICs", endpoint.ErrProtocol, len(answer.NICs))
	}
	return agent, answer.NICs, err
}

// dial makes a link to an agent, or to any agent if that is zero, and returns the id of the one that has
// answered. The link ends with the context.
func (p *Peer) dial(ctx context.Context, from *nic, address string, agent id) (*link, id, error) {
	cfg := p.agent.endpointConfig(from)
	cfg.Bindings.Transmit = &p.completions
	ours := hello{Agent: agent, Peer: p.id, Link: newID()}
	dialing, cancel := context.WithTimeout(ctx, p.agent.cfg.Timeout/2)
	defer cancel()
	ep, err := cfg.Dial(dialing, address, ours.encode())
	rejection, rejected := errors.AsType[*endpoint.RejectError](err)
	switch {
	case rejected && len(rejection.Data) > 0:
		_, wrong := checkAnswer(rejection.Data, agent)
		return nil, 0, cmp.Or(wrong, fmt.Errorf("%w: the peer does not allow %v; see its Config.Allow", syscall.ECONNREFUSED, from.addr))
	case err != nil && dialing.Err() != nil:
		// The dial's own timeout must not be taken for that of the caller's context.
		return nil, 0, fmt.Errorf("%w: %s does not answer", syscall.ETIMEDOUT, address)
	case err != nil:
		return nil, 0, err
	}
	l := newLink(ctx, ours.Link, ep)
	agent, err = checkAnswer(ep.PeerData(), agent)
	if err != nil {
		l.close(err)
		return nil, 0, err
	}
	return l, agent, nil
}

// checkAnswer returns the agent's id from the data of an acceptance or a rejection. It fails if that is not
// the expected one.
func checkAnswer(data []byte, expected id) (id, error) {
	theirs, err := parseHello(data)
	if err == nil && expected != 0 && theirs.Agent != expected {
		err = fmt.Errorf("%w; open it again, and get its new descriptors", ErrRestarted)
	}
	return theirs.Agent, err
}

// maintain keeps a link up on a path, until the context or the Peer ends.
func (p *Peer) maintain(ctx context.Context, path *path) {
	from := p.agent.nics[path.local]
	to := p.nics[path.remote].Addr
	to = netip.AddrPortFrom(to.Addr().WithZone(from.addr.Zone()), to.Port()) // the peer's zone means nothing here
	log := p.agent.cfg.Logger.With("device", from.name, "remote", to.String())
	pause := firstPause
	for ctx.Err() == nil && p.life.Err() == nil {
		l, _, err := p.dial(ctx, from, to.String(), p.remote)
		wasUp := err == nil
		if wasUp {
			log.Info("RDMA path up")
			p.mu.Lock()
			p.setState(path, l, nil)
			p.mu.Unlock()
			err = l.serve(p.handleRevoke)
		}
		p.mu.Lock()
		isFirstDial := errors.Is(path.stats.Err, errDialing)
		if wasUp && path.largeSlices != largePosted {
			pause = firstPause
		}
		p.setState(path, nil, err)
		p.mu.Unlock()
		if (wasUp || isFirstDial) && ctx.Err() == nil {
			log.Warn("RDMA path down", "error", err.Error())
		}
		pause = backOff(ctx, pause)
	}
}

// setState gives a path a link, or else the reason why it has none. It needs the lock.
func (p *Peer) setState(path *path, l *link, err error) {
	if path.link != nil && p.life.Err() == nil {
		path.stats.Failures++
	}
	if path.link != l {
		p.forgetRegions() // the peer revokes keys only on the links that it had at the look-up
	}
	path.link = l
	path.stats.Err = err
	if l != nil {
		path.meter.reset(time.Now())
		path.largeSlices = largeUntried
		p.expireKeys()
	}
	if errors.Is(err, ErrRestarted) && !p.anyUp() {
		p.end(err)
	}
	p.wakeWaiters()
	p.dispatch()
}

// wakeWaiters has the callers of await check their conditions again. It needs the lock.
func (p *Peer) wakeWaiters() {
	close(p.changed)
	p.changed = make(chan struct{})
}

func (path *path) isUp() bool { return path.link != nil && path.link.life.Err() == nil }

func (p *Peer) anyUp() bool { return slices.ContainsFunc(p.paths, (*path).isUp) }

// await waits until ready, which is called with the lock held, reports true.
func (p *Peer) await(ctx context.Context, ready func() bool) error {
	for {
		p.mu.Lock()
		done := ready()
		changed := p.changed
		p.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return p.explain(context.Cause(ctx))
		}
	}
}

// explain adds to ErrUnreachable what is wrong with each path.
func (p *Peer) explain(err error) error {
	if !errors.Is(err, ErrUnreachable) {
		return err
	}
	for _, s := range p.Stats() {
		if s.Err != nil {
			err = fmt.Errorf("%w; %s to %v: %s", err, s.Device, s.Remote, s.Err.Error())
		}
	}
	return err
}

// withTimeout returns a context that also ends with the Peer, and with ErrUnreachable when Config.Timeout has
// passed since a time.
func (p *Peer) withTimeout(ctx context.Context, since time.Time) (context.Context, context.CancelFunc) {
	timeout := p.agent.cfg.Timeout
	ctx, fail := context.WithCancelCause(ctx)
	stop := context.AfterFunc(p.life, func() { fail(context.Cause(p.life)) })
	timer := time.AfterFunc(time.Until(since.Add(timeout)), func() { fail(fmt.Errorf("%w for %v", ErrUnreachable, timeout)) })
	return ctx, func() {
		stop()
		timer.Stop()
		fail(nil)
	}
}

// Stats returns the state of each path. It also works after Close.
func (p *Peer) Stats() []PathStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	stats := make([]PathStats, len(p.paths))
	for i, path := range p.paths {
		stats[i] = path.stats
		stats[i].InFlight = path.meter.inFlight
		stats[i].BytesPerSecond = path.meter.rate(time.Now())
	}
	return stats
}

// Close cancels the peer's transfers, with net.ErrClosed, waits for them, and closes its paths.
// A second Close does nothing.
func (p *Peer) Close() error {
	p.mu.Lock()
	p.end(fmt.Errorf("the peer is closed: %w", net.ErrClosed))
	p.mu.Unlock()
	p.transfers.Wait()
	p.stopPaths()
	p.running.Wait()
	p.agent.mu.Lock()
	defer p.agent.mu.Unlock()
	delete(p.agent.peers, p)
	return nil
}
