package perf

import (
	"cmp"
	"context"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

// warmUpMessages is the count of the untimed round, which grows the batches and takes the page faults.
const warmUpMessages = 16

// Each size has these two rounds. Their numbers are part of the data, so that stale bytes are noticed.
const (
	warmUpRound = 1
	timedRound  = 2
)

// Result is the outcome for one size. Its data has been verified.
type Result struct {
	Size int `json:"bytes"`
	// Messages counts those of all QPs, and of both sides in a bidirectional test, whose rates are
	// the sums of the two sides' own. In a latency test, a message and its answer are one.
	Messages int64   `json:"messages"`
	Seconds  float64 `json:"seconds"`
	// Lost is how many sends on UC or UD did not arrive. The rates leave them out.
	Lost        int64    `json:"lost"`
	MiBPerSec   float64  `json:"mib_per_sec"`
	GbitPerSec  float64  `json:"gbit_per_sec"`
	MessageRate float64  `json:"messages_per_sec"`
	Latency     *Latency `json:"latency_us,omitempty"`
	// MTU, in bytes, and Inline are what a test on queue pairs has used.
	MTU    int  `json:"mtu,omitempty"`
	Inline bool `json:"inline"`
	// Path is this side's data path: "provider", "direct" or "software".
	Path string `json:"path"`
	// Shares says how much each pair of NICs has carried in transfer_bw.
	Shares []Share `json:"shares,omitempty"`
}

var pathNames = map[sideway.DataPath]string{sideway.ProviderPath: "provider", sideway.DirectPath: "direct", sideway.SoftwarePath: "software"}

// DefaultPath returns the data path that the environment gives a device's queues.
func DefaultPath(dev *sideway.Device) (sideway.DataPath, error) {
	cq, err := dev.CQBuilder().Entries(1).Build()
	if err != nil {
		return 0, err
	}
	return cq.DataPath(), cq.Close()
}

// defaultPathName returns the name of the device's default data path, or "" if it is not known.
func (s *session) defaultPathName() string {
	path, err := DefaultPath(s.Device)
	if err != nil {
		return ""
	}
	return pathNames[path]
}

// Progress is how far the timed round of one size has come.
type Progress struct {
	Size     int
	Messages int64
	Elapsed  time.Duration
	Fraction float64
}

// roundCounts is what one side has counted in a round.
type roundCounts struct {
	Messages    int64         `json:"messages"` // sent on all QPs
	FewestPerQP int64         `json:"fewest"`   // sent on the QP that sent least
	Elapsed     time.Duration `json:"elapsed_ns"`
	Lost        int64         `json:"lost"` // messages of the peer that did not arrive
}

// A workload is one side of a test at one size.
type workload interface {
	// open makes the resources that need no peer, and returns the address that the peer needs, if any.
	open(ctx context.Context) (address string, err error)
	// connect connects to the peer, given the address that the peer's open returned.
	connect(ctx context.Context, address string) error
	// prepare fills the buffers with bytes that differ from those of the round before.
	prepare(round int)
	// initiate sends the messages of a round. It starts and stops the meter.
	initiate(ctx context.Context, m *meter) (roundCounts, error)
	// respond serves the initiator, whose message arrives when it has finished.
	respond(ctx context.Context, peer *peerMessage) (lost int64, err error)
	// verify checks the bytes that arrived.
	verify(ctx context.Context, sent roundCounts) error
	// describe adds to a result what only the workload knows.
	describe(*Result)
	Close() error
}

// measure runs the test at one size.
func (s *session) measure(ctx context.Context, size int) (result Result, err error) {
	w := s.workload(size)
	defer func() {
		err = cmp.Or(err, w.Close())
	}()
	if err := s.setUp(ctx, w); err != nil {
		return result, err
	}
	if _, err := s.round(ctx, w, warmUpRound, s.newMeter(size, s.warmUpCount(size), 0)); err != nil {
		return result, err
	}
	return s.round(ctx, w, timedRound, s.newMeter(size, s.plan.Iterations, s.plan.Duration))
}

// setUp opens a workload, and connects it to the peer's.
func (s *session) setUp(ctx context.Context, w workload) error {
	theirs, err := s.step(ctx, func(ctx context.Context, _ *peerMessage) (ours message, err error) {
		ours.Address, err = w.open(ctx)
		return ours, err
	})
	if err != nil {
		return err
	}
	return w.connect(ctx, theirs.Address)
}

// warmUpCount returns enough messages for one post list, but no more than make about 1 MiB.
func (s *session) warmUpCount(size int) int64 {
	const enoughBytes = 1 << 20
	return int64(min(max(warmUpMessages, s.plan.PostList), enoughBytes/size+1))
}

// round fills the buffers, moves the data and verifies it, in one step each. The client works out the
// result, and sends it to the server.
func (s *session) round(ctx context.Context, w workload, number int, m *meter) (Result, error) {
	_, err := s.step(ctx, func(context.Context, *peerMessage) (message, error) {
		w.prepare(number)
		return message{}, nil
	})
	if err != nil {
		return Result{}, err
	}
	ours, peers, err := s.transfer(ctx, w, m)
	if err != nil {
		return Result{}, err
	}
	arrivedHere := peers // the counts of the messages whose data is on this side
	if !s.responds() || s.plan.Test.Operation == Read {
		arrivedHere = ours
	}
	var result *Result
	if s.client {
		result = m.result(s.plan.Test, ours, peers)
		w.describe(result)
	}
	theirs, err := s.step(ctx, func(ctx context.Context, _ *peerMessage) (message, error) {
		return message{Result: result}, w.verify(ctx, arrivedHere)
	})
	switch {
	case err != nil:
		return Result{}, err
	case s.client:
		return *result, nil
	case theirs.Result == nil || theirs.Result.Size != m.size || s.plan.Test.Latency != (theirs.Result.Latency != nil):
		return Result{}, s.protocolError()
	}
	w.describe(theirs.Result)
	return *theirs.Result, nil
}

// transfer runs this side's parts of a round, and returns the counts of both sides.
func (s *session) transfer(ctx context.Context, w workload, m *meter) (ours, theirs roundCounts, err error) {
	got, err := s.step(ctx, func(ctx context.Context, peer *peerMessage) (_ message, err error) {
		if s.initiates() {
			ours, err = s.initiate(ctx, w, m)
		}
		if err == nil && s.plan.Bidirectional { // the peer responds until it has our counts
			err = peer.sendEarly(message{Counts: ours})
		}
		if err == nil && s.responds() {
			ours.Lost, err = w.respond(ctx, peer)
		}
		if isFlush(err) {
			// On iWARP a peer that gives up or dies flushes our requests at once. The control
			// connection is about to say why.
			waitForPeerError(ctx)
		}
		return message{Counts: ours}, err
	})
	if err == nil && s.plan.Bidirectional { // the counts were sent before the losses were known
		got, err = s.exchange(ctx, message{Counts: ours})
	}
	return ours, got.Counts, err
}

func isFlush(err error) bool {
	var failed *sideway.CompletionError
	return errors.As(err, &failed) && failed.Status == sideway.StatusFlushed
}

// initiate runs the initiator's part of a round, and ends it if it makes no progress.
func (s *session) initiate(ctx context.Context, w workload, m *meter) (roundCounts, error) {
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	stopWatching := s.watchProgress(m, fail)
	defer stopWatching()
	defer m.stopTimer()
	// The loops check the context only when the CQ is empty, and on a fast device it never is.
	// They do check timeUp.
	stop := context.AfterFunc(ctx, func() { m.timeUp.Store(true) })
	defer stop()

	sent, err := w.initiate(ctx, m)
	sent.Elapsed = m.elapsed
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return sent, err
}

// watchProgress reports the progress of a round every second, and calls fail if it has stalled.
func (s *session) watchProgress(m *meter, fail func(error)) (stop func()) {
	// Large messages get one more second for each MiB that is sent between two completions.
	mebibytes := int64(m.size) * int64(s.plan.signalEvery(m.size)) >> 20
	stallLimit := s.Timeout + time.Duration(mebibytes)*time.Second
	began := time.Now()
	lastChange := began
	var seen int64
	return every(time.Second, func() {
		p := Progress{Size: m.size, Messages: m.done.Load(), Elapsed: time.Since(began)}
		if p.Messages != seen {
			seen = p.Messages
			lastChange = time.Now()
		} else if time.Since(lastChange) > stallLimit {
			fail(errors.Errorf("nothing has completed for %v, after %d messages: a packet was lost on UC or UD, or the path is dead; "+
				"run `sideway doctor` on both sides", stallLimit, seen))
		}
		if m.duration > 0 {
			p.Fraction = min(float64(p.Elapsed)/float64(m.duration), 1)
		} else {
			p.Fraction = float64(seen) / float64(m.count) / float64(s.plan.QPs)
		}
		if s.Progress != nil {
			s.Progress(p)
		}
	})
}

func (s *session) workload(size int) workload {
	switch s.plan.Test.Operation {
	case Stream:
		return &connectionTest{session: s, size: size, connection: &streamConnection{device: s.Device}}
	case Transfer:
		return newTransferTest(s, size)
	case Endpoint:
		return &connectionTest{session: s, size: size, connection: newEndpointConnection(s, size)}
	}
	return &verbsTest{session: s, size: size}
}
