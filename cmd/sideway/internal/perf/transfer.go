package perf

import (
	"context"
	"encoding/json"
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/transfer"
)

// maxTransferBytes limits the total size of the blocks in one transfer, which has at least one block.
const maxTransferBytes = 64 << 20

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

// transferTest is the workload on package transfer. A message is a block, and the client writes one list of
// blocks after another. They land in reverse order, so that the library cannot merge neighbouring blocks.
type transferTest struct {
	*session
	size, depth int
	roundNumber int
	agent       *transfer.Agent
	region      *transfer.Region
	target      *transfer.Peer
	blocks      []transfer.Block
	before      []transfer.PathStats // at the start of the round
}

func newTransferTest(s *session, size int) *transferTest {
	return &transferTest{session: s, size: size, depth: min(s.plan.TxDepth, max(maxTransferBytes/size, 1))}
}

func (t *transferTest) open(context.Context) (_ string, err error) {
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
	// An empty preference uses every NIC, whichever NUMA node the memory is on.
	if err := t.region.Prefer(); err != nil {
		return "", err
	}
	if t.client {
		return "", nil
	}
	if err := t.agent.Listen(0); err != nil {
		return "", err
	}
	offer, err := json.Marshal(transferOffer{t.agent.Addrs(), t.region.Descriptor()})
	return string(offer), errors.WithStack(err)
}

// addressOf chooses the address of the side's own port as the other tests do. For other ports it returns the
// zero value, which leaves the choice to package transfer.
func (t *transferTest) addressOf(dev *sideway.Device, port uint8) (netip.Addr, error) {
	if dev.Name() != t.Device.Name() || port != t.port.Num {
		return netip.Addr{}, nil
	}
	return t.localAddr(netip.Addr{})
}

func (t *transferTest) connect(ctx context.Context, address string) error {
	_, err := t.step(ctx, func(ctx context.Context, _ *peerMessage) (_ message, err error) {
		if !t.client {
			return message{}, nil
		}
		var offer transferOffer
		if json.Unmarshal([]byte(address), &offer) != nil || len(offer.Addrs) == 0 {
			return message{}, t.protocolError()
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
func (t *transferTest) place(block int) int { return (t.depth - 1 - block) * t.size }

func (t *transferTest) prepare(round int) {
	t.roundNumber = round
	if t.client {
		fill(t.region.Bytes(), round)
		t.before = t.target.Stats()
	}
}

func (t *transferTest) initiate(ctx context.Context, m *meter) (roundCounts, error) {
	m.start()
	for sent := int64(0); ; {
		n := min(int64(t.depth), m.count-sent)
		if err := t.target.Write(ctx, t.blocks[:n]); err != nil {
			return roundCounts{}, err
		}
		sent += n
		m.done.Store(sent)
		if m.last(sent) {
			// The notice returns once all the data is in the server's memory.
			err := t.target.WriteNotify(ctx, t.blocks[:0], nil)
			m.stop()
			return roundCounts{Messages: sent}, err
		}
	}
}

func (t *transferTest) respond(ctx context.Context, _ *peerMessage) (int64, error) {
	_, err := t.agent.NextNotice(ctx)
	return 0, err
}

func (t *transferTest) verify(_ context.Context, sent roundCounts) error {
	if t.client {
		return nil
	}
	want := make([]byte, t.region.Len())
	fill(want, t.roundNumber)
	for i := range int(min(max(sent.Messages, 1), int64(t.depth))) {
		if err := compare(t.region.Bytes()[t.place(i):][:t.size], want[i*t.size:][:t.size]); err != nil {
			return err
		}
	}
	return nil
}

func (t *transferTest) describe(r *Result) {
	r.Path = t.defaultPathName()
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

func (t *transferTest) Close() error {
	if t.agent == nil {
		return nil
	}
	return t.agent.Close()
}
