package perf

import (
	"context"
	"encoding/json"
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/transfer"
)

// transferBytes bounds the blocks of one transfer, unless a single one is larger.
const transferBytes = 64 << 20

// Share is what one path of transfer_bw has carried in the timed round.
type Share struct {
	Device       string `json:"device"`
	RemoteDevice string `json:"remote_device"`
	Bytes        int64  `json:"bytes"`
	// Error says why the path is down.
	Error string `json:"error,omitempty"`
}

// transferOffer is what the server tells its client.
type transferOffer struct {
	Addrs  []netip.AddrPort    `json:"addrs"`
	Region transfer.Descriptor `json:"region"`
}

// transfers is a test of package transfer. A message is a block, and the client writes one list of
// them after another. They land in reverse order, so that no two can be joined.
type transfers struct {
	*session
	size, depth int
	number      int // of the round
	agent       *transfer.Agent
	region      *transfer.Region
	target      *transfer.Peer
	blocks      []transfer.Block
	before      []transfer.PathStats
}

func newTransfers(s *session, size int) *transfers {
	return &transfers{session: s, size: size, depth: min(s.plan.TxDepth, max(transferBytes/size, 1))}
}

func (t *transfers) open(context.Context) (_ string, err error) {
	cfg := transfer.Config{Timeout: t.Timeout, Address: t.addressOf}
	if !t.AllDevices || t.soft() {
		cfg.Devices = []*sideway.Device{t.Device}
	}
	t.agent, err = transfer.NewAgent(cfg)
	if err != nil {
		return "", err
	}
	var access sideway.Access
	if !t.client {
		access = sideway.RemoteWrite
	}
	if !t.StrictOrdering {
		access |= sideway.RelaxedOrdering
	}
	t.region, err = t.agent.Register(make([]byte, t.depth*t.size), access)
	if err != nil {
		return "", err
	}
	if err := t.region.Prefer(); err != nil || t.client { // every NIC, wherever the memory lies
		return "", err
	}
	if err := t.agent.Listen(0); err != nil {
		return "", err
	}
	offer, err := json.Marshal(transferOffer{t.agent.Addrs(), t.region.Descriptor()})
	return string(offer), errors.WithStack(err)
}

// addressOf gives the side's own port the address that the other tests would use.
func (t *transfers) addressOf(dev *sideway.Device, port uint8) (netip.Addr, error) {
	if dev.Name() != t.Device.Name() || port != t.port.Num {
		return netip.Addr{}, nil
	}
	return t.localAddr(netip.Addr{})
}

func (t *transfers) connect(ctx context.Context, address string) error {
	_, err := t.step(ctx, func(ctx context.Context, _ *answer) (_ message, err error) {
		if !t.client {
			return message{}, nil
		}
		var offer transferOffer
		if json.Unmarshal([]byte(address), &offer) != nil || len(offer.Addrs) == 0 {
			return message{}, t.stranger()
		}
		for i := range t.depth {
			t.blocks = append(t.blocks, transfer.Block{
				Local: t.region, LocalOffset: i * t.size, Remote: offer.Region, RemoteOffset: t.place(i), Len: t.size,
			})
		}
		for _, addr := range offer.Addrs {
			t.target, err = t.agent.Open(ctx, addr.String())
			if err == nil {
				break
			}
		}
		return message{}, err
	})
	return err
}

// place returns the server's offset for a block.
func (t *transfers) place(block int) int { return (t.depth - 1 - block) * t.size }

func (t *transfers) prepare(round int) {
	t.number = round
	if t.client {
		fill(t.region.Bytes(), round)
		t.before = t.target.Stats()
	}
}

func (t *transfers) lead(ctx context.Context, m *meter) (tally, error) {
	m.start()
	for sent := int64(0); ; {
		n := min(int64(t.depth), m.count-sent)
		if err := t.target.Write(ctx, t.blocks[:n]); err != nil {
			return tally{}, err
		}
		sent += n
		m.done.Store(sent)
		if m.last(sent) {
			// The notice returns once all the data is in the server's memory.
			err := t.target.WriteNotify(ctx, t.blocks[:0], nil)
			m.stop()
			return tally{Messages: sent}, err
		}
	}
}

func (t *transfers) follow(ctx context.Context, _ *answer) (int64, error) {
	_, err := t.agent.NextNotice(ctx)
	return 0, err
}

func (t *transfers) verify(_ context.Context, sent tally) error {
	if t.client {
		return nil
	}
	want := make([]byte, t.region.Len())
	fill(want, t.number)
	for i := range int(min(max(sent.Messages, 1), int64(t.depth))) {
		if err := compare(t.region.Bytes()[t.place(i):][:t.size], want[i*t.size:][:t.size]); err != nil {
			return err
		}
	}
	return nil
}

func (t *transfers) describe(r *Result) {
	path, err := DefaultPath(t.Device)
	if err == nil {
		r.Path = pathNames[path]
	}
	if !t.client {
		return
	}
	for i, s := range t.target.Stats() {
		share := Share{Device: s.Device, RemoteDevice: s.RemoteDevice, Bytes: s.BytesWritten - t.before[i].BytesWritten}
		if s.Err != nil {
			share.Error = s.Err.Error()
		}
		r.Shares = append(r.Shares, share)
	}
}

func (t *transfers) Close() error {
	if t.agent == nil {
		return nil
	}
	return t.agent.Close()
}
