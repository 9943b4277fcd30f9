package connecter_test

import (
	"context"
	"flag"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var cycles = flag.Int("cycles", 100, "connect-and-close cycles in the leak test")

// cycle listens, dials, connects, swaps buffers and closes, and reports whether it got through.
// Each side has its own context.
func cycle(t *testing.T, dev *sideway.Device, transport qpstate.Transport, cfg connecter.Config, limits [2]time.Duration) bool {
	a, b := newEnd(dev, transport), newEnd(dev, transport)
	defer a.close(t)
	defer b.close(t)
	l := must(cfg.Listen(t.Context(), loopback))
	defer l.Close()

	// A side that fails with no Conn cannot tell the other.
	all, abandon := context.WithCancel(t.Context())
	defer abandon()
	side := func(e *end, limit time.Duration, open func(context.Context) (*connecter.Conn, error)) error {
		ctx, cancel := context.WithCancel(all)
		defer cancel()
		defer time.AfterFunc(limit, cancel).Stop()
		c, err := open(ctx)
		if err != nil {
			abandon()
			return err
		}
		defer c.Close()
		if err := e.connect(ctx, c); err != nil {
			return err
		}
		return errOf(c.SwapBuffers(ctx, e.mr.Remote()))
	}
	wait := beside(func() error { return side(a, limits[0], l.Accept) })
	clientErr := side(b, limits[1], func(ctx context.Context) (*connecter.Conn, error) {
		return cfg.Dial(ctx, l.Addr().String())
	})
	serverErr := wait()
	for _, e := range []*end{a, b} {
		if e.err != nil {
			require.NotErrorIs(t, e.err, os.ErrDeadlineExceeded, "a side was left waiting")
			requireState(t, qpstate.Reset, e)
		}
	}
	return clientErr == nil && serverErr == nil
}

func TestCyclesCancelledAtRandomLeakNothing(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	dev := sidewaytest.Open(t)
	configs := []connecter.Config{calm, calm, calm, mutualTLS(t)}
	require.True(t, cycle(t, dev, qpstate.RC, calm, [2]time.Duration{patience, patience})) // makes what the device keeps

	// The collector would close a forgotten socket, and hide it.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	descriptors := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	before, running := descriptors(), goleak.IgnoreCurrent()
	checkKernel := watchKernel(t, dev)
	sidewaytest.CheckLeaks(t, dev)

	// The span follows the machine's speed, so that about a third of the cycles get through.
	spans, completed := make([]time.Duration, len(configs)), 0
	for i := range *cycles {
		span := &spans[i%len(configs)]
		*span = max(*span, 200*time.Microsecond)
		limits := [2]time.Duration{patience, patience}
		limits[rand.N(2)] = rand.N(*span)
		if cycle(t, dev, transports[i%len(transports)], configs[i%len(configs)], limits) {
			completed++
			*span /= 4
		} else {
			*span *= 2
		}
	}
	t.Logf("%d of %d cycles completed", completed, *cycles)
	require.True(t, 0 < completed && completed < *cycles)
	goleak.VerifyNone(t, running)
	require.Equal(t, before, descriptors())
	checkKernel()
}
