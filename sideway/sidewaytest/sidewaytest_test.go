package sidewaytest_test

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var impatient = sideway.ConnectOptions{Timeout: new(qpstate.Timeout(10)), RetryCount: new(qpstate.RetryCount(1))}

func write(t *testing.T, from, to *sidewaytest.End, text string) {
	batch := from.QP.Batch()
	batch.Write(1, from.MR.Range(0, copy(from.MR.Bytes(), text)), to.MR.Remote())
	require.NoError(t, batch.Post())
}

func TestPairIsConnected(t *testing.T) {
	a, b := sidewaytest.Pair(t)
	batch := a.QP.Batch()
	batch.Write(1, a.MR.Range(0, copy(a.MR.Bytes(), "hello")), b.MR.Remote())
	require.NoError(t, batch.Post())

	require.NoError(t, a.Next(t).Err())
	require.Equal(t, "hello", string(b.MR.Bytes()[:5]))
}

func TestDeviceHasItsShape(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{
		Name:          "mlx5_0",
		Limits:        sideway.Limits{MaxWR: 8, MaxSGE: 1},
		MaxInlineData: 16,
		Ports:         []sidewaytest.Port{{Down: true}, {InfiniBand: true, MTU: mtu.MTU4096, LID: 7, PKeys: []uint16{0xffff, 0x8001}}},
	})
	require.Equal(t, "mlx5_0", dev.Name())
	port, err := dev.QueryPort(2)
	require.NoError(t, err)
	require.Equal(t, sideway.InfiniBand, port.LinkLayer)
	require.EqualValues(t, 7, port.LID)
	keys, err := dev.QueryPKeys(2)
	require.NoError(t, err)
	require.Equal(t, []sideway.PKey{0xffff, 0x8001}, keys)

	a, _ := sidewaytest.PairOn(t, dev.Device, dev.Device, sideway.ConnectOptions{})
	attrs, err := a.QP.Query()
	require.NoError(t, err)
	require.Equal(t, mtu.MTU4096, attrs.PathMTU)
	require.Equal(t, 8, a.QP.QP().Capacity().MaxSendWR)
}

func TestFailNextFailsOnlyTheNextCall(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, b := sidewaytest.PairOn(t, dev.Device, dev.Device, sideway.ConnectOptions{})
	dev.FailNext(sidewaytest.RegisterMR, syscall.ENOMEM)
	dev.FailNext(sidewaytest.PostSend, syscall.ENOMEM)
	dev.FailNext(sidewaytest.Poll, syscall.EIO)
	before := dev.Calls(sidewaytest.RegisterMR)

	_, err := a.PD.AllocMR(8, 0)
	require.ErrorIs(t, err, syscall.ENOMEM)
	_, err = a.PD.AllocMR(8, 0)
	require.NoError(t, err)
	require.Equal(t, before+2, dev.Calls(sidewaytest.RegisterMR))

	batch := a.QP.Batch()
	batch.Write(1, a.MR.All(), b.MR.Remote())
	require.ErrorIs(t, batch.Post(), sideway.ErrQueueFull)
	_, err = a.CQ.Poll(make([]sideway.Completion, 1))
	require.ErrorIs(t, err, syscall.EIO)
}

func TestDeadPeerAndDeadLinkExhaustTheRetries(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	for name, cut := range map[string]func(*sidewaytest.Device){
		"peer": func(d *sidewaytest.Device) { d.SetSilent(true) },
		"link": func(d *sidewaytest.Device) { require.NoError(t, d.SetLink(1, false)) },
	} {
		here, there := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
		a, b := sidewaytest.PairOn(t, here.Device, there.Device, impatient)
		cut(there)
		write(t, a, b, "lost")
		done := a.Next(t)
		require.Equal(t, sideway.StatusRetryExceeded, done.Status(), name)
		require.Zero(t, b.MR.Bytes()[0])
	}
}

func TestHoldShowsABufferReusedTooEarly(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Lenient: true})
	a, b := sidewaytest.PairOn(t, dev.Device, dev.Device, sideway.ConnectOptions{})
	release := dev.Hold()
	write(t, a, b, "right")
	n, err := a.CQ.Poll(make([]sideway.Completion, 1))
	require.NoError(t, err)
	require.Zero(t, n)

	copy(a.MR.Bytes(), "wrong")
	release()
	a.Next(t)
	require.Equal(t, "wrong", string(b.MR.Bytes()[:5]))
}

// recorder stands in for a test that is meant to fail.
type recorder struct {
	testing.TB
	cleanups []func()
	errors   []string
}

func (r *recorder) Cleanup(f func()) { r.cleanups = append(r.cleanups, f) }

func (r *recorder) Errorf(format string, args ...any) {
	r.errors = append(r.errors, fmt.Sprintf(format, args...))
}

func (r *recorder) end() {
	for _, f := range slices.Backward(r.cleanups) {
		f()
	}
}

func forgetAnMR(t *testing.T, pd *sideway.PD) {
	_, err := pd.AllocMR(8, 0)
	require.NoError(t, err)
}

func TestCheckLeaksSaysWhereEachObjectWasMade(t *testing.T) {
	dev := sidewaytest.Open(t)
	earlier, err := dev.AllocPD()
	require.NoError(t, err)

	r := &recorder{TB: t}
	sidewaytest.CheckLeaks(r, dev)
	sidewaytest.PairOn(r, dev, dev, sideway.ConnectOptions{})
	forgetAnMR(t, earlier)
	r.end()
	require.Len(t, r.errors, 1)
	require.Regexp(t, `this MR was never closed; it was made at\n\t\S*sidewaytest_test.go:\d+: \S*forgetAnMR\n`, r.errors[0])
}
