package transfer

import (
	"bytes"
	"context"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const readWrite = sideway.RemoteRead | sideway.RemoteWrite

func TestMain(m *testing.M) { enginetest.Main(m) }

// rig is two agents with a region each. The near one has opened the far one.
type rig struct {
	near, far     *Agent
	peer          *Peer
	local, remote *Region
}

// twice returns the device under test as two NICs.
func twice(t *testing.T) Config {
	sidewaytest.Needs(t, sidewaytest.RC)
	dev := sidewaytest.Open(t)
	sidewaytest.CheckLeaks(t, dev)
	return Config{Devices: []*sideway.Device{dev, dev}}
}

func newAgent(t testing.TB, cfg Config) *Agent {
	if testbed.OnModel() { // no interface lists the addresses of its InfiniBand ports
		cfg.Address = func(dev *sideway.Device, _ uint8) (netip.Addr, error) { return testbed.Host(dev) }
	}
	a, err := NewAgent(cfg)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, a.Close()) })
	return a
}

// register returns a region whose preference does not depend on the machine's NUMA nodes.
func register(t testing.TB, a *Agent, size int, access sideway.Access) *Region {
	r, err := a.Register(make([]byte, size), access)
	require.NoError(t, err)
	require.NoError(t, r.Prefer())
	return r
}

func newRig(t testing.TB, near, far Config, size int) *rig {
	r := &rig{near: newAgent(t, near), far: newAgent(t, far)}
	require.NoError(t, r.far.Listen(0))
	r.local, r.remote = register(t, r.near, size, sideway.LocalWrite), register(t, r.far, size, readWrite)
	r.open(t)
	return r
}

func (r *rig) open(t testing.TB) {
	var err error
	r.peer, err = r.near.Open(t.Context(), r.far.Addrs()[0].String())
	require.NoError(t, err)
	r.awaitAllUp(t)
}

func (r *rig) awaitAllUp(t testing.TB) {
	eventually(t, func() bool {
		return !slices.ContainsFunc(r.peer.Stats(), func(s PathStats) bool { return s.Err != nil })
	})
}

func eventually(t testing.TB, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, time.Minute, time.Millisecond)
}

func (r *rig) block(localOffset, remoteOffset, length int) Block {
	return Block{r.local, localOffset, r.remote.Descriptor(), remoteOffset, length}
}

func (r *rig) all() []Block { return []Block{r.block(0, 0, r.local.Len())} }

func (r *rig) same() bool { return bytes.Equal(r.local.Bytes(), r.remote.Bytes()) }

// writeAll writes new bytes to the whole region, and checks them.
func (r *rig) writeAll(t testing.TB, seed byte) {
	t.Helper()
	fill(r.local.Bytes(), seed)
	require.NoError(t, r.peer.Write(t.Context(), r.all()))
	require.True(t, r.same())
}

func (r *rig) moved() (sum int64) {
	for _, s := range r.peer.Stats() {
		sum += s.BytesWritten + s.BytesRead
	}
	return sum
}

// notices returns those that are waiting.
func (r *rig) notices() (all []string) {
	ended, cancel := context.WithCancel(context.Background())
	cancel()
	for {
		n, err := r.far.NextNotice(ended)
		if err != nil {
			return all
		}
		all = append(all, string(n.Data))
	}
}

func fill(p []byte, seed byte) { _, _ = rand.NewChaCha8([32]byte{seed}).Read(p) }

// start runs f on its own goroutine, and returns a function that waits for its result.
func start(f func() error) (wait func() error) {
	result := make(chan error, 1)
	go func() { result <- f() }()
	return func() error { return <-result }
}
