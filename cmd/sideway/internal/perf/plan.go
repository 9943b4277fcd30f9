package perf

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
)

// Limits on a plan. They bound what a client can make a server allocate.
const (
	MaxSize       = 1 << 30
	maxSizes      = 64
	maxMemory     = 2 << 30 // the size of a message times the QPs
	maxQPs        = 1 << 14
	maxDepth      = 1 << 16
	maxRequests   = 1 << 22 // a queue's depth times the QPs
	maxIterations = 1 << 40
	maxDuration   = 366 * 24 * time.Hour
)

// Defaults, which are perftest's.
const (
	defaultSignalEvery = 100
	largestModerated   = 8192 // above this size, every request is signaled
	latencyInline      = 220
	atomicSize         = 8
)

// AutoInline is the value of Plan.Inline that sends the small messages of a latency test inline, if the
// device can.
const AutoInline = -1

// Plan is what both sides of a test must agree on.
type Plan struct {
	Test      Test              `json:"test"`
	Transport qpstate.Transport `json:"connection"`
	Sizes     []int             `json:"sizes"`
	// Iterations is the count for each QP and size. It is 0 when Duration is not.
	Iterations  int64         `json:"iterations"`
	Duration    time.Duration `json:"duration_ns"`
	QPs         int           `json:"qps"`
	TxDepth     int           `json:"tx_depth"`
	RxDepth     int           `json:"rx_depth"`
	PostList    int           `json:"post_list"`
	SignalEvery int           `json:"cq_mod"` // 0 chooses by size
	Inline      int           `json:"inline_size"`
	// Bidirectional makes the server send too.
	Bidirectional bool `json:"bidirectional"`
	// CM connects the QPs through the connection manager. On iWARP the client always sets it.
	CM bool `json:"rdma_cm"`
	// CompareSwap makes an atomic test use compare and swap instead of fetch and add.
	CompareSwap bool `json:"compare_swap"`

	TrafficClass ah.TrafficClass `json:"traffic_class"`
	FlowLabel    ah.FlowLabel    `json:"flow_label"`
	ServiceLevel ah.ServiceLevel `json:"service_level"`
}

// NewPlan returns the defaults that all tests share. Set Test, and then call Complete.
func NewPlan() Plan {
	return Plan{Transport: qpstate.RC, QPs: 1, TxDepth: 128, RxDepth: 512, PostList: 1, Inline: AutoInline}
}

// Complete returns the plan with its test's default size and count, where it has none.
func (p Plan) Complete() Plan {
	switch {
	case len(p.Sizes) > 0:
	case p.Test.Operation == Atomic:
		p.Sizes = []int{atomicSize}
	case p.Test.Latency:
		p.Sizes = []int{2}
	case p.Transport == qpstate.UD:
		p.Sizes = []int{1024}
	default:
		p.Sizes = []int{64 << 10}
	}
	switch {
	case p.Iterations != 0 || p.Duration != 0:
	case p.Test == Test{Operation: Write}:
		p.Iterations = 5000
	default:
		p.Iterations = 1000
	}
	return p
}

// AllSizes returns the powers of two from 2 bytes to 8 MiB.
func AllSizes() (sizes []int) {
	for size := 2; size <= 8<<20; size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes
}

// Check returns the first thing that is wrong with a plan. The server checks its client's plan with it too.
func (p *Plan) Check() error {
	if !slices.Contains(Tests(), p.Test) {
		return errors.New("no test is named")
	}
	if err := p.checkRanges(); err != nil {
		return err
	}
	op := p.Test.Operation
	largest := slices.Max(p.Sizes)
	switch {
	case (p.Iterations == 0) == (p.Duration == 0):
		return errors.New("give either a count (-n) or a duration (-D)")
	case !slices.Contains(op.transports(), p.Transport):
		return errors.Errorf("%v does not run on %v; with -c, choose among %v", p.Test, p.Transport, op.transports())
	case p.Bidirectional && (p.Test.Latency || !p.Test.Verbs()):
		return errors.Errorf("%v does not run both ways at once; drop -b", p.Test)
	case p.CM && p.Transport == qpstate.UC:
		return errors.New("the connection manager has RC and UD only; drop -R or -c")
	case op == Atomic && !slices.Equal(p.Sizes, []int{atomicSize}):
		return errors.Errorf("an atomic is always %d bytes; drop -s and -a", atomicSize)
	case p.Test.Latency && (p.QPs > 1 || p.PostList > 1):
		return errors.New("a latency test has one message in flight; drop -q and -l")
	case p.Test.isReadOrAtomic() && p.Inline > 0:
		return errors.Errorf("%v carries no data to send inline; drop -I", p.Test)
	case p.PostList > p.TxDepth:
		return errors.Errorf("a post list of %d does not fit a send queue of %d; lower -l or raise -t", p.PostList, p.TxDepth)
	case int64(largest)*int64(p.QPs) > maxMemory:
		return errors.Errorf("%d QPs with messages of %d bytes need over %d GiB; lower -q or -s", p.QPs, largest, maxMemory>>30)
	case p.QPs*p.TxDepth > maxRequests || op == Send && p.QPs*p.RxDepth > maxRequests:
		return errors.Errorf("the queues of %d QPs hold over %d requests; lower -q, -t or -r", p.QPs, maxRequests)
	}
	return nil
}

func (p *Plan) checkRanges() error {
	err := cmp.Or(
		within("the number of sizes (-s)", len(p.Sizes), 1, maxSizes),
		within("the count (-n)", p.Iterations, 0, maxIterations),
		within("the duration (-D)", p.Duration, 0, maxDuration),
		within("the number of QPs (-q)", p.QPs, 1, maxQPs),
		within("the send queue's depth (-t)", p.TxDepth, 1, maxDepth),
		within("the receive queue's depth (-r)", p.RxDepth, 1, maxDepth),
		within("the post list (-l)", p.PostList, 1, maxDepth),
		within("the completion interval (-Q)", p.SignalEvery, 0, maxDepth),
		within("the inline size (-I)", p.Inline, AutoInline, math.MaxUint16),
		within("the flow label", int64(p.FlowLabel), 0, int64(ah.MaxFlowLabel)),
		within("the service level (-S)", int(p.ServiceLevel), 0, int(ah.MaxServiceLevel)),
	)
	for _, size := range p.Sizes {
		err = cmp.Or(err, within("the size (-s)", size, 1, MaxSize))
	}
	return err
}

func within[T ~int | ~int64](what string, value, least, most T) error {
	if value < least || value > most {
		return errors.Errorf("%s is %v, but must be from %v to %v", what, value, least, most)
	}
	return nil
}

// transports returns the types of QP that have the operation.
func (op Operation) transports() []qpstate.Transport {
	switch op {
	case Send:
		return []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}
	case Write:
		return []qpstate.Transport{qpstate.RC, qpstate.UC}
	}
	return []qpstate.Transport{qpstate.RC}
}

// signalEvery returns how many requests of a size share one completion.
func (p *Plan) signalEvery(size int) int {
	if p.SignalEvery == 0 && size > largestModerated {
		return 1
	}
	return min(cmp.Or(p.SignalEvery, defaultSignalEvery), p.TxDepth)
}

// inlines reports whether messages of a size are to be sent inline.
func (p *Plan) inlines(size int) bool {
	if p.Inline == AutoInline {
		return p.Test.Latency && !p.Test.isReadOrAtomic() && size <= latencyInline
	}
	return size <= p.Inline
}
