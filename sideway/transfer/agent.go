package transfer

// How the package works, and where to read on:
//
//   - agent.go, nic.go and region.go have what one process owns: its NICs and its registered memory.
//   - peer.go opens another agent and keeps a link up on each path. listen.go is the other end of that.
//   - transfer.go takes a Read or Write through its steps. schedule.go cuts it into slices and spreads them
//     over the paths, at the rates that meter.go measures.
//   - link.go has the protocol of requests and replies, and call.go repeats a request when its path fails.
//     keys.go uses it to look regions up and revoke them, and notice.go for notices.
//
// Peer.mu is taken before Agent.mu.

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

// DefaultTimeout is the default of Config.Timeout.
const DefaultTimeout = 10 * time.Second

// Config describes an agent. The zero value works, and two agents need not agree on anything.
type Config struct {
	// Devices are the devices to use, which the agent never closes. Each active port that has an IP
	// address is one NIC. The default is the device that $SIDEWAY_DEVICE names, or else all that have such a port.
	Devices []*sideway.Device
	// Address chooses the IP address of a port that has several. If it is nil, or returns the zero
	// value, the choice is that of cm.PortAddr. An error leaves the port out.
	Address func(dev *sideway.Device, port uint8) (netip.Addr, error)
	// Allow decides, by its address, whether a peer's NIC may connect. If nil, all may.
	Allow func(peer netip.Addr) bool
	// Timeout is how long a transfer waits for a path that works, and a call for the peer's answer.
	Timeout time.Duration
	// AckTimeout is as in endpoint.Config. A path that is cut fails after 8 times this, 2 s by default.
	// On iWARP it has no effect, and the keepalive fails the path after 4 s.
	AckTimeout qpstate.Timeout
	// TOS is the type of service of the paths that this agent opens.
	TOS uint8
	// Logger hears of NICs that are left out, and of paths that fail or recover. If nil, nothing is logged.
	Logger *slog.Logger
}

// id names an agent, a Peer, a link, a region or a notice. It is random, and never zero.
type id uint64

func newID() id { return id(rand.Uint64N(math.MaxUint64) + 1) }

// Agent is a process's end of its transfers: its NICs, its regions and its peers.
type Agent struct {
	cfg     Config
	id      id
	nics    []*nic
	opened  []*sideway.Device // the devices that the agent has opened itself, and must close
	notices chan Notice       // those that wait for NextNotice

	life    context.Context // ends with Close
	end     context.CancelFunc
	running sync.WaitGroup // the goroutines that listen and serve
	closing sync.Once

	mu          sync.Mutex
	regions     map[id]*Region
	peers       map[*Peer]bool
	addrs       []netip.AddrPort // one for each NIC, once the agent listens
	inbound     map[id]*inboundLink
	seenNotices map[id]time.Time // when each notice came that a peer may yet send again
	// unfenced has, for each other agent, the failed links that it has not confirmed to be closed.
	// They are kept here and not in the Peer, since their late writes could spoil those of a later Peer.
	unfenced map[id][]id
}

// NewAgent makes an agent. It can open peers at once, and be opened after Listen.
func NewAgent(cfg Config) (*Agent, error) {
	if cfg.Timeout < 0 {
		return nil, fmt.Errorf("transfer: the timeout of %v is negative; leave it 0 for the default", cfg.Timeout)
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, DefaultTimeout)
	cfg.Logger = cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	a := &Agent{
		cfg: cfg, id: newID(), notices: make(chan Notice, maxNotices),
		regions: map[id]*Region{}, peers: map[*Peer]bool{}, inbound: map[id]*inboundLink{},
		seenNotices: map[id]time.Time{}, unfenced: map[id][]id{},
	}
	a.life, a.end = context.WithCancel(context.Background())
	if err := a.findNICs(); err != nil {
		return nil, errors.Join(fmt.Errorf("transfer: %w", err), a.Close())
	}
	return a, nil
}

func (a *Agent) endpointConfig(n *nic) endpoint.Config {
	return endpoint.Config{
		PD: n.pd, Source: n.addr.String(), TOS: a.cfg.TOS, AckTimeout: a.cfg.AckTimeout,
		MaxMessageSize: maxMessage, Linger: new(time.Duration(0)),
	}
}

// ifOpen calls f with the lock held, unless Close has begun.
func (a *Agent) ifOpen(f func()) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.life.Err() != nil {
		return errAgentClosed
	}
	f()
	return nil
}

var errAgentClosed = fmt.Errorf("the agent is closed: %w", net.ErrClosed)

// Close closes the agent's peers, connections and regions. Once it has returned, nobody reaches the
// memory. A second Close does nothing.
func (a *Agent) Close() (err error) {
	a.closing.Do(func() {
		a.mu.Lock()
		a.end()
		peers := slices.Collect(maps.Keys(a.peers))
		regions := slices.Collect(maps.Values(a.regions))
		a.mu.Unlock()
		for _, p := range peers {
			err = errors.Join(err, p.Close())
		}
		a.running.Wait()
		for _, r := range regions {
			err = errors.Join(err, r.Close())
		}
		err = errors.Join(err, a.closeNICs())
	})
	return err
}

// iwarpCloseWait is how long Close waits for the PDs and devices of an agent that has an iWARP NIC.
const iwarpCloseWait = time.Second

// closeNICs closes the PDs, and the devices that the agent has opened. On iWARP the kernel holds the
// QP of a dial that was given up until the peer answers or TCP times out, and so its PD too. Then
// they are left to close in the background.
func (a *Agent) closeNICs() error {
	var timeout <-chan time.Time
	if slices.ContainsFunc(a.nics, (*nic).isIWARP) {
		timeout = time.After(iwarpCloseWait)
	}
	closed := make(chan error, 1)
	go func() {
		var err error
		for _, n := range a.nics {
			err = errors.Join(err, n.pd.Close())
		}
		for _, dev := range a.opened {
			err = errors.Join(err, dev.Close())
		}
		closed <- err
	}()
	select {
	case err := <-closed:
		return err
	case <-timeout:
		return nil
	}
}

// The pause between two tries at something that has failed starts at firstPause, and doubles up to lastPause.
const (
	firstPause = 10 * time.Millisecond
	lastPause  = 4 * time.Second
)

// backOff waits for the pause, or until the context ends, and returns the next pause.
func backOff(ctx context.Context, pause time.Duration) time.Duration {
	select {
	case <-time.After(pause):
	case <-ctx.Done():
	}
	return min(2*pause, lastPause)
}
