package sidewaytest

import (
	"cmp"
	"context"
	"errors"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/driver/soft"
)

// The sizes of an End.
const (
	endMemory = 1 << 20
	endDepth  = 128
	endSGEs   = 4
	endInline = 64
)

// patience is how long a completion may take before the test fails; emulated machines are slow.
const patience = time.Minute

// remoteAccess returns all the remote rights that a device has.
func remoteAccess(dev *sideway.Device) sideway.Access {
	if dev.Attributes().Features.Atomics {
		return sideway.RemoteRead | sideway.RemoteWrite | sideway.RemoteAtomic
	}
	return sideway.RemoteRead | sideway.RemoteWrite
}

// Open opens the device that $SIDEWAY_DEVICE names, or else the software device, which is
// then strict. sideway.Open gives the same device without the checks.
func Open(t testing.TB) *sideway.Device {
	t.Helper()
	dev := open(t)
	t.Cleanup(func() { check(t, dev.Close()) })
	return dev
}

func open(t testing.TB) *sideway.Device {
	t.Helper()
	name := strings.TrimSpace(os.Getenv(sideway.DeviceEnv))
	if name == "" || strings.EqualFold(name, sideway.SoftDevice) {
		return openSoft(t, soft.Default(), false)
	}
	dev, err := sideway.Open(name)
	check(t, err)
	return dev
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

// Connect takes two queue pairs from RESET to RTS, connected to each other. It is
// sideway.ConnectPair, but for iWARP: there it uses package cm, and ignores opts.
func Connect(t testing.TB, a, b *sideway.QP, opts sideway.ConnectOptions) {
	t.Helper()
	devA, devB := a.PD().Device(), b.PD().Device()
	if devA.Transport() != sideway.TransportIWARP {
		check(t, sideway.ConnectPair(a, b, opts))
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	listener, err := cm.Config{Device: devB}.Listen(ctx, HostPort(t, devB))
	check(t, err)
	defer listener.Close()
	var server *cm.ID
	accepted := make(chan error, 1)
	go func() {
		var err error
		server, err = listener.Next(ctx)
		if err == nil {
			err = server.AttachQP(b)
		}
		if err == nil {
			err = server.Accept(ctx, cm.Params{})
		}
		if err != nil {
			_ = server.Close() // which ends the dial
		}
		accepted <- err
	}()
	client, err := cm.Config{Device: devA}.Resolve(ctx, listener.Addr().String())
	check(t, err)
	t.Cleanup(func() { check(t, client.Close()) })
	check(t, client.AttachQP(a))
	check(t, client.Connect(ctx, cm.Params{}))
	check(t, <-accepted)
	t.Cleanup(func() { check(t, server.Close()) })
}

func newEnd(t testing.TB, dev *sideway.Device) (*End, *sideway.QP) {
	t.Helper()
	limits := dev.Attributes().Limits
	depth, sges := min(endDepth, limits.MaxWR, limits.MaxCQEntries/2), min(endSGEs, limits.MaxSGE)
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
		qp, err = b.Build() // the inline limit is the one that cannot be queried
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
	ctx, cancel := context.WithTimeout(context.Background(), patience)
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
