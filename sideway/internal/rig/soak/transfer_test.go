//go:build linux

package soak

import (
	"context"
	"errors"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/transfer"
)

// lanes is how many transfer sessions a server's region has room for. A session whose write is
// undefined may still spoil its lane, so each takes the next one.
const lanes = 16

var nextLane = struct {
	sync.Mutex
	of map[transfer.Descriptor]int
}{of: map[transfer.Descriptor]int{}}

func takeLane(region transfer.Descriptor) (offset int) {
	nextLane.Lock()
	defer nextLane.Unlock()
	nextLane.of[region]++
	return nextLane.of[region] % lanes * largest
}

// newAgent has two paths, through the one device.
func newAgent(dev *sideway.Device) (*transfer.Agent, error) {
	cfg := transfer.Config{Devices: []*sideway.Device{dev, dev}, AckTimeout: ackTimeout, Timeout: transferTimeout()}
	if testbed.OnModel() { // no interface lists the addresses of its InfiniBand ports
		cfg.Address = func(dev *sideway.Device, _ uint8) (netip.Addr, error) { return testbed.Host(dev) }
	}
	return transfer.NewAgent(cfg)
}

// transferTimeout keeps a short soak from waiting long for a server that was killed. In a long one,
// and on the kernel, it outlasts the connection manager's repeats under loss.
func transferTimeout() time.Duration {
	if testbed.InVM() || *duration > time.Minute {
		return 30 * time.Second
	}
	return 5 * time.Second
}

func serveTransfers(ctx context.Context, dev *sideway.Device, running *sync.WaitGroup) (address string, _ transfer.Descriptor, err error) {
	agent, err := newAgent(dev)
	if err != nil {
		return "", transfer.Descriptor{}, err
	}
	running.Go(func() {
		defer agent.Close()
		for ctx.Err() == nil {
			_, _ = agent.NextNotice(ctx)
		}
	})
	region, err := agent.Register(make([]byte, lanes*largest), sideway.RemoteRead|sideway.RemoteWrite)
	if err := errors.Join(err, agent.Listen(0)); err != nil {
		return "", transfer.Descriptor{}, err
	}
	return agent.Addrs()[0].String(), region.Descriptor(), nil
}

func transferSession(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (verified int, err error) {
	ctx := context.Background()
	agent, err := newAgent(dev)
	if err != nil {
		return 0, err
	}
	defer agent.Close()
	local, err := agent.Register(make([]byte, 2*largest), sideway.LocalWrite)
	if err != nil {
		return 0, err
	}
	peer, err := agent.Open(dialing, to.Transfer)
	if err != nil {
		return 0, err
	}
	lane := takeLane(to.Region)
	for range random.IntN(30) {
		n := size(random)
		cut := random.IntN(n + 1)
		want := fill(random, local.Bytes()[:n])
		blocks := []transfer.Block{
			{Local: local, LocalOffset: cut, Remote: to.Region, RemoteOffset: lane + cut, Len: n - cut},
			{Local: local, Remote: to.Region, RemoteOffset: lane, Len: cut},
		}
		err := peer.WriteNotify(ctx, blocks, nil)
		if err == nil {
			err = peer.Read(ctx, []transfer.Block{{Local: local, LocalOffset: largest, Remote: to.Region, RemoteOffset: lane, Len: n}})
		}
		if err == nil {
			err = compare(want, local.Bytes()[largest:][:n])
		}
		if err != nil {
			return verified, err
		}
		verified += n
	}
	return verified, agent.Close()
}
