package sidewaytest

import (
	"cmp"
	"context"
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// The sizes of an End.
const (
	endMemory = 1 << 20
	endDepth  = 128
	endSGEs   = 4
	endInline = 64
)

// waitTimeout is how long a completion or a connection may take before the test fails. Emulated machines are
// slow.
const waitTimeout = time.Minute

// remoteAccess returns all the remote rights that a device has.
func remoteAccess(dev *sideway.Device) sideway.Access {
	if dev.Attributes().Features.Atomics {
		return sideway.RemoteRead | sideway.RemoteWrite | sideway.RemoteAtomic
	}
	return sideway.RemoteRead | sideway.RemoteWrite
}

// End is one side of a connected pair, in a PD of its own.
type End struct {
	PD *sideway.PD
	// CQ gets the completions of both sends and receives.
	CQ *sideway.CQ
	// MR is 1 MiB that the other end may read, write and use for atomics.
	MR *sideway.MR
	// QP takes 128 sends and 128 receives of up to 4 buffers, and 64 bytes inline, or
	// less on a device whose limits are lower. A device may round these up.
	QP sideway.RCRTS
}

// Pair returns two RC queue pairs that are connected to each other, on the device of Open.
func Pair(t testing.TB) (a, b *End) {
	t.Helper()
	dev := Open(t)
	return PairOn(t, dev, dev, sideway.ConnectOptions{})
}

// PairOn is Pair on given devices. With no Access in opts, each end gets all remote rights.
func PairOn(t testing.TB, devA, devB *sideway.Device, opts sideway.ConnectOptions) (a, b *End) {
	t.Helper()
	a, qpA := newEnd(t, devA)
	b, qpB := newEnd(t, devB)
	opts.Access = cmp.Or(opts.Access, remoteAccess(devA)|remoteAccess(devB))
	Connect(t, qpA, qpB, opts)
	var err error
	a.QP, err = sideway.As[sideway.RCRTS](qpA)
	check(t, err)
	b.QP, err = sideway.As[sideway.RCRTS](qpB)
	check(t, err)
	return a, b
}

// Connect takes two queue pairs from RESET to RTS, connected to each other. On InfiniBand and RoCE it calls
// sideway.ConnectPair. On iWARP it uses package cm, and ignores opts.
func Connect(t testing.TB, a, b *sideway.QP, opts sideway.ConnectOptions) {
	t.Helper()
	devA := a.PD().Device()
	devB := b.PD().Device()
	if devA.Transport() != sideway.TransportIWARP {
		check(t, sideway.ConnectPair(a, b, opts))
		return
	}
	listener, err := cm.Config{Device: devB}.Listen(context.Background(), HostPort(t, devB))
	check(t, err)
	defer listener.Close()

	clientCfg := cm.Config{Device: devA, Source: source(t, "", devA, devB)}
	dial := func(ctx context.Context) (*cm.ID, error) {
		id, err := clientCfg.Resolve(ctx, listener.Addr().String())
		if err != nil {
			return nil, err
		}
		if err := id.AttachQP(a); err != nil {
			return id, err
		}
		return id, id.Connect(ctx, cm.Params{})
	}
	accept := func(ctx context.Context) (*cm.ID, error) {
		id, err := listener.Next(ctx)
		if err != nil {
			return nil, err
		}
		if err := id.AttachQP(b); err != nil {
			return id, err
		}
		return id, id.Accept(ctx, cm.Params{})
	}
	handshake(t, dial, accept, func(id *cm.ID) { check(t, id.Close()) })
}

// newEnd makes the parts of an End. It returns the queue pair separately, since that is still in RESET.
func newEnd(t testing.TB, dev *sideway.Device) (*End, *sideway.QP) {
	t.Helper()
	limits := dev.Attributes().Limits
	depth := min(endDepth, limits.MaxWR, limits.MaxCQEntries/2)
	sges := min(endSGEs, limits.MaxSGE)
	cq, err := dev.CQBuilder().Entries(2 * depth).Build()
	check(t, err)
	t.Cleanup(func() { check(t, cq.Close()) })
	pd, err := dev.AllocPD()
	check(t, err)
	t.Cleanup(func() { check(t, pd.Close()) })
	mr, err := pd.AllocMR(int(min(endMemory, limits.MaxMRSize)), remoteAccess(dev))
	check(t, err)
	b := pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(depth).MaxRecvWR(depth).MaxSendSGE(sges).MaxRecvSGE(sges)
	qp, err := b.MaxInlineData(endInline).Build()
	if errors.Is(err, syscall.EINVAL) {
		qp, err = b.Build() // the device allows less inline data, and no query gives that limit
	}
	check(t, err)
	return &End{PD: pd, CQ: cq, MR: mr}, qp
}

// Next waits for the end's next completion; see the function Next.
func (e *End) Next(t testing.TB) *sideway.Completion {
	t.Helper()
	return Next(t, e.CQ)
}

// Next waits for a CQ's next completion, and returns it whether its request succeeded or
// not. It fails the test if none comes within a minute.
func Next(t testing.TB, cq *sideway.CQ) *sideway.Completion {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), waitTimeout)
	defer cancel()
	var done [1]sideway.Completion
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		t.Fatalf("sidewaytest: no completion: %v", err)
	}
	return &done[0]
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("sidewaytest: %v", err)
	}
}
