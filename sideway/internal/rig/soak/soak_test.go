//go:build linux

package soak

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

var (
	duration     = flag.Duration("soak", 2*time.Second, "how long to go on")
	longestRound = flag.Duration("round", 30*time.Second, "how long to go on between two measurements of what is held")
	seed         = flag.Uint64("seed", 1, "seeds the sizes, the data and the faults")
)

const (
	// slow is how long a session may take before it is logged.
	slow = 15 * time.Second
	// hang is how long one session may take. The slowest honest end is the connection manager's own timeout.
	hang = 3 * time.Minute
	// The Go heap and the resident set may end this far above where the second round left them.
	heapSlack     = 1 << 20
	residentSlack = 48 << 20
)

func TestMain(m *testing.M) {
	if os.Getenv(victimVariable) != "" {
		runVictim()
	}
	enginetest.Main(m)
}

// network is two devices with a link between them that can be made to misbehave.
type network struct {
	near, far *sideway.Device
	setLoss   func(on bool)
	setLink   func(up bool)
	// cut, if not nil, takes the place of setLink until the last round, because the connection
	// manager may not work again after a flap.
	cut       func(up bool)
	lastRound bool
	// dropped counts lost packets, where that can be done.
	dropped func() int
	// kernel describes what the kernel holds.
	kernel func() string
}

// faultLog counts up when a fault begins and when it is over, so the count is odd during one.
// A session may fail only if it has overlapped a fault.
type faultLog struct{ changes atomic.Uint64 }

func (f *faultLog) during(fault func()) {
	f.changes.Add(1)
	fault()
	f.changes.Add(1)
}

// noneSince reports whether there has been no fault since the count was changes.
func (f *faultLog) noneSince(changes uint64) bool {
	return changes%2 == 0 && f.changes.Load() == changes
}

// target is a server, and the way to it.
type target struct {
	name   string
	dev    *sideway.Device
	ports  atomic.Pointer[ports]
	faults faultLog // kills and link flaps; packet loss is no reason to fail
}

type tally struct{ sessions, broken, bytes, kills, flaps, losses atomic.Int64 }

func TestSoak(t *testing.T) {
	net, home := newNetwork(t), sidewaytest.Open(t)
	for _, dev := range []*sideway.Device{net.near, net.far, home} {
		sidewaytest.CheckLeaks(t, dev)
	}
	var (
		total    tally
		baseline usage
	)
	length := min(*duration/2, *longestRound)
	for round, start := uint64(1), time.Now(); !net.lastRound && !t.Failed(); round++ {
		net.lastRound = round >= 2 && time.Since(start)+length >= *duration
		runRound(t, net, home, rand.New(rand.NewPCG(*seed, round)), length, &total)
		now := awaitUsage(t, net, baseline, round > 1)
		t.Logf("round %d: %v", round, now)
		if round == 1 || round == 2 && !net.lastRound {
			baseline = now
		}
	}
	t.Logf("%d sessions were whole and %d met a fault; %d MiB verified; %d kills, %d flaps, %d spells of loss, %d drops counted",
		total.sessions.Load(), total.broken.Load(), total.bytes.Load()>>20, total.kills.Load(), total.flaps.Load(), total.losses.Load(), net.dropped())
	require.Positive(t, total.sessions.Load())
}

// runRound has one server across the bad link, and one in a process that keeps being killed.
func runRound(t *testing.T, net *network, home *sideway.Device, random *rand.Rand, length time.Duration, total *tally) {
	far := &target{name: "across the link", dev: net.near}
	victim := &target{name: "in the victim", dev: home}
	served, stop, err := serve(net.far)
	require.NoError(t, err)
	defer stop()
	far.ports.Store(&served)
	kill := startVictim(t, victim)
	defer func() { kill() }()

	over, end := context.WithCancel(t.Context())
	var clients sync.WaitGroup
	defer clients.Wait()
	defer end()
	for _, to := range []*target{far, victim} {
		for name, session := range sessions {
			own := rand.New(rand.NewPCG(random.Uint64(), 0))
			clients.Go(func() { repeat(over, t, to, name, session, own, total) })
		}
	}

	pause := func(most time.Duration) { time.Sleep(time.Duration(random.Int64N(int64(min(most, length/4))))) }
	flap := func(setLink func(up bool)) {
		total.flaps.Add(1)
		far.faults.during(func() {
			setLink(false)
			pause(3 * time.Second)
			setLink(true)
		})
	}
	if net.lastRound {
		defer flap(net.setLink) // before the clients end
	}
	for start := time.Now(); time.Since(start) < length; {
		pause(4 * time.Second)
		switch fault := random.IntN(3); {
		case fault == 0:
			total.kills.Add(1)
			victim.faults.during(func() {
				kill()
				kill = startVictim(t, victim)
			})
		case fault == 1 && net.cut != nil:
			flap(net.cut)
		case fault == 1:
			flap(net.setLink)
		default: // Every session must survive this.
			total.losses.Add(1)
			net.setLoss(true)
			pause(3 * time.Second)
			net.setLoss(false)
		}
	}
}

// repeat runs one kind of session against one server until the round is over.
func repeat(over context.Context, t *testing.T, to *target, name string, run session, random *rand.Rand, total *tally) {
	for over.Err() == nil {
		changes := to.faults.changes.Load()
		watchdog := time.AfterFunc(hang, func() {
			debug.SetTraceback("all")
			panic(fmt.Sprintf("%s %s hangs", name, to.name))
		})
		start := time.Now()
		n, err := run(over, to.dev, *to.ports.Load(), random)
		watchdog.Stop()
		took := time.Since(start)
		if took > slow {
			t.Logf("%s %s took %v: %v", name, to.name, took.Round(time.Second), err)
		}
		total.bytes.Add(int64(n))
		switch {
		case err == nil:
			total.sessions.Add(1)
		case errors.Is(err, context.Canceled) && over.Err() != nil && !isCorruption(err):
		case isCorruption(err) || to.faults.noneSince(changes):
			t.Errorf("%s %s, after %d good bytes: %v", name, to.name, n, err)
			return
		default:
			total.broken.Add(1)
			time.Sleep(50 * time.Millisecond) // or refusals would be all that is tested
		}
	}
}

// counts must return to their baseline after each round.
type counts struct {
	goroutines, descriptors int
	kernel                  string
}

type usage struct {
	counts
	heap, resident uint64
}

func (u usage) String() string {
	return fmt.Sprintf("%d goroutines, %d descriptors, heap %d KiB, resident %d KiB, kernel %s",
		u.goroutines, u.descriptors, u.heap>>10, u.resident>>10, u.kernel)
}

func (u usage) isWithin(baseline usage) bool {
	return u.goroutines <= baseline.goroutines && u.descriptors <= baseline.descriptors && u.kernel == baseline.kernel &&
		u.heap < baseline.heap+heapSlack && u.resident < baseline.resident+residentSlack
}

// awaitUsage waits until the counts are steady, and all is back at the baseline if there is one.
// The heap takes time too, since a stopped timer can keep a closed connection's buffers for a while.
func awaitUsage(t *testing.T, net *network, baseline usage, haveBaseline bool) usage {
	var before usage
	for start := time.Now(); ; time.Sleep(200 * time.Millisecond) {
		now := measureUsage(t, net)
		if now.counts == before.counts && (!haveBaseline || now.isWithin(baseline)) {
			return now
		}
		require.Less(t, time.Since(start), hang/2, "still %v, after %v", now, baseline)
		before = now
	}
}

func measureUsage(t *testing.T, net *network) usage {
	descriptors, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	held := counts{runtime.NumGoroutine(), len(descriptors), net.kernel()}
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	statm, err := os.ReadFile("/proc/self/statm")
	require.NoError(t, err)
	var size, pages uint64
	_, err = fmt.Sscan(string(statm), &size, &pages)
	require.NoError(t, err)
	return usage{counts: held, heap: stats.HeapAlloc, resident: pages * uint64(os.Getpagesize())}
}
