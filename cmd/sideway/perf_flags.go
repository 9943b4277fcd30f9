package main

import (
	"encoding"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"
	"github.com/spf13/pflag"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
)

// perfFlags are the flags of sideway perf, under perftest's names.
type perfFlags struct {
	set  *pflag.FlagSet
	plan perf.Plan
	side perf.Side

	all, loopback, gbits, ipv6 bool
	gidIndex                   gid.Filter
	device, bind               string
	port                       uint16
}

func newPerfFlags(set *pflag.FlagSet) *perfFlags {
	f := &perfFlags{set: set, plan: perf.NewPlan(), side: perf.Side{Timeout: perf.DefaultTimeout}}
	set.SortFlags = false
	set.BoolVar(&f.loopback, "loopback", false, "run both sides in this process")
	set.BoolVarP(&f.all, "all", "a", false, "run the sizes from 2 to 8M that the port can carry")
	bindPlan(set, &f.plan)

	opts := &f.side.Options
	set.StringVarP(&f.device, "device", "d", "", "`name` of the device (default $SIDEWAY_DEVICE, or the first active one)")
	set.Uint8VarP(&opts.Port, "ib-port", "i", 0, "the device's port `number` (default the first active one)")
	set.FuncP("gid-index", "x", "source GID `index` (default the best; see sideway gids)", func(text string) error {
		index, err := strconv.ParseUint(text, 0, 16)
		if err != nil {
			return errors.New("give an index from 0, as `sideway gids` lists them")
		}
		f.gidIndex = gid.AtIndex(int(index))
		return nil
	})
	set.BoolVar(&f.ipv6, "ipv6", false, "use an IPv6 GID, unless -x names one")
	set.FuncP("mtu", "m", "largest path MTU in `bytes` (default the port's)", fromText(&opts.MTU))
	set.FuncP("qp-timeout", "u", "ACK timeout `code`, 4.096 us times 2^code (default 16)", func(text string) error {
		code, err := strconv.ParseUint(text, 0, 5)
		if err != nil {
			return errors.New("give a code from 0 to 31")
		}
		opts.Timeout = new(qpstate.Timeout(code))
		return nil
	})
	set.Func("retry-count", "`number` of times that a packet is sent again (default 6)", func(text string) error {
		count, err := strconv.ParseUint(text, 0, 3)
		if err != nil {
			return errors.New("give a number from 0 to 7")
		}
		opts.RetryCount = new(qpstate.RetryCount(count))
		return nil
	})
	set.Uint8VarP(&opts.ReadDepth, "outs", "o", 0, "`number` of reads and atomics in flight (default the device's limit)")
	set.Uint8VarP(&opts.HopLimit, "hop-limit", "L", 0, "most `hops` (default 64)")
	set.Uint16Var(&opts.PKeyIndex, "pkey-index", 0, "the partition's `index`")
	set.BoolVarP(&f.side.Events, "events", "e", false, "sleep until each completion, instead of polling")
	set.Uint16VarP(&f.port, "port", "p", 18515, "TCP `port` of the server")
	set.StringVar(&f.bind, "bind", "", "`address` that the server listens on (default all)")
	set.Var(seconds{&f.side.Timeout}, "timeout", "give up on a silent peer after this `time`")
	set.BoolVar(&f.gbits, "report-gbits", false, "show bandwidth in Gbit/s instead of MiB/s")
	set.BoolVar(&f.side.StrictOrdering, "disable-pcie-relaxed", false, "register a bandwidth test's memory without relaxed ordering")
	defineIgnored(set)
	return f
}

// bindPlan defines the flags that the server takes from its client.
func bindPlan(set *pflag.FlagSet, p *perf.Plan) {
	set.VarP(sizes{&p.Sizes}, "size", "s", "message `sizes`, such as 64K or 64,4K,1M (default 64K, and 2 for latency)")
	set.Int64VarP(&p.Iterations, "iters", "n", p.Iterations, "`count` of messages for each QP and size (default 1000, and 5000 for write_bw)")
	set.VarP(seconds{&p.Duration}, "duration", "D", "run each size for this `time`: seconds, or such as 500ms")
	set.BoolVarP(&p.Bidirectional, "bidirectional", "b", p.Bidirectional, "send both ways at once, and add the two rates")
	set.BoolVarP(&p.CM, "rdma-cm", "R", p.CM, "connect the queue pairs through the connection manager (always so on iWARP)")
	set.VarP(transport{&p.Transport}, "connection", "c", "`transport`: RC, UC or UD")
	set.IntVarP(&p.QPs, "qp", "q", p.QPs, "`number` of queue pairs")
	set.IntVarP(&p.TxDepth, "tx-depth", "t", p.TxDepth, "`depth` of each send queue")
	set.IntVarP(&p.RxDepth, "rx-depth", "r", p.RxDepth, "`depth` of each receive queue")
	set.IntVarP(&p.PostList, "post-list", "l", p.PostList, "`number` of requests in one post")
	set.IntVarP(&p.SignalEvery, "cq-mod", "Q", p.SignalEvery, "signal one request in this `number` (default 100, and 1 above 8K)")
	set.IntVarP(&p.Inline, "inline-size", "I", p.Inline, "send up to so many `bytes` inline; -1 is 220 for latency if the device can, else 0")
	set.VarP(atomicKind{&p.CompareSwap}, "atomic-type", "A", "`kind` of atomic: FETCH_AND_ADD or CMP_AND_SWAP")
	set.Uint8Var((*uint8)(&p.TrafficClass), "tclass", uint8(p.TrafficClass), "traffic `class`, which is DSCP times 4")
	set.Uint8VarP((*uint8)(&p.TrafficClass), "tos", "T", uint8(p.TrafficClass), "type of `service`, which is the traffic class")
	set.Uint32Var((*uint32)(&p.FlowLabel), "flow-label", uint32(p.FlowLabel), "flow `label`")
	set.Uint8VarP((*uint8)(&p.ServiceLevel), "sl", "S", uint8(p.ServiceLevel), "service `level`")
}

// verbsOnlyFlags have no meaning for a test of a stream, an endpoint or a transfer.
var verbsOnlyFlags = []string{
	"qp", "rx-depth", "post-list", "cq-mod", "inline-size", "tclass", "tos", "flow-label", "sl",
	"mtu", "qp-timeout", "retry-count", "outs", "hop-limit", "pkey-index", "events",
}

// routeFlags set values that the connection manager takes from the route instead.
var routeFlags = []string{"mtu", "sl", "flow-label", "hop-limit", "pkey-index"}

// nonIWARPFlags set values that iWARP does not have, or leaves to TCP and the routing table.
var nonIWARPFlags = append([]string{"gid-index", "ipv6", "qp-timeout", "retry-count"}, routeFlags...)

// check refuses flags that do not suit the test, and fills in the rest of the plan.
func (f *perfFlags) check() error {
	switch {
	case f.set.Changed("iters") && f.plan.Iterations <= 0:
		return errors.New("the count (-n) must be at least 1")
	case f.set.Changed("atomic-type") && f.plan.Test.Operation != perf.Atomic:
		return errors.Errorf("-A does not apply to %v", f.plan.Test)
	case f.plan.Test.Operation == perf.Transfer && slices.ContainsFunc([]string{"ib-port", "gid-index", "ipv6"}, f.set.Changed):
		return errors.Errorf("-i, -x and --ipv6 do not apply to %v, which uses every active port", f.plan.Test)
	case f.set.Changed("tx-depth") && f.plan.Test.Operation == perf.Stream:
		return errors.Errorf("-t does not apply to %v", f.plan.Test)
	}
	// As in perftest, -a takes the place of -s, and -D that of -n.
	if f.all {
		f.plan.Sizes = perf.AllSizes()
		f.side.Trim = true
	}
	if f.plan.Duration != 0 {
		f.plan.Iterations = 0
	}
	for _, name := range verbsOnlyFlags {
		if f.set.Changed(name) && !f.plan.Test.Verbs() {
			return errors.Errorf("--%s does not apply to %v", name, f.plan.Test)
		}
	}
	f.plan = f.plan.Complete()
	if err := f.plan.Check(); err != nil {
		return err
	}
	return f.checkSide()
}

// checkSide checks and applies the flags that are this side's own.
func (f *perfFlags) checkSide() error {
	switch {
	case f.set.Changed("gid-index"):
		f.side.Options.GIDFilters = []gid.Filter{f.gidIndex}
	case f.ipv6:
		f.side.Options.GIDFilters = []gid.Filter{gid.InSubnet(netip.MustParsePrefix("::/0"))}
	}
	if f.side.Timeout < perf.MinTimeout {
		return errors.Errorf("--timeout must be at least %v", perf.MinTimeout)
	}
	return nil
}

// checkClientPlan refuses a client's plan that differs from a flag given to the server.
func (f *perfFlags) checkClientPlan(plan perf.Plan) (err error) {
	if f.all && !slices.Equal(plan.Sizes, perf.AllSizes()) {
		return errors.New("the server has -a, but the client does not; the server needs no such flag")
	}
	theirs := pflag.NewFlagSet("", pflag.ContinueOnError)
	bindPlan(theirs, &plan)
	theirs.VisitAll(func(their *pflag.Flag) {
		our := f.set.Lookup(their.Name)
		if our.Changed && our.Value.String() != their.Value.String() {
			err = errors.Errorf("--%s is %v on the server, but %v on the client; the server needs no such flag", our.Name, our.Value, their.Value)
		}
	})
	return err
}

func fromText(v encoding.TextUnmarshaler) func(string) error {
	return func(text string) error { return v.UnmarshalText([]byte(text)) }
}

// transport is the value of the flag -c.
type transport struct{ *qpstate.Transport }

func (t transport) Set(text string) error {
	if t.UnmarshalText([]byte(text)) != nil {
		return errors.New("use RC, UC or UD")
	}
	return nil
}

func (transport) Type() string { return "transport" }

// atomicKind is the value of the flag -A.
type atomicKind struct{ compareSwap *bool }

func (k atomicKind) Set(text string) error {
	switch strings.NewReplacer("ibv_wr_atomic_", "", "_", "", "-", "", " ", "", "and", "").Replace(strings.ToLower(text)) {
	case "fetchadd", "faa":
		*k.compareSwap = false
	case "cmpswap", "cmpswp", "compareswap", "cas":
		*k.compareSwap = true
	default:
		return errors.New("use FETCH_AND_ADD or CMP_AND_SWAP")
	}
	return nil
}

func (k atomicKind) String() string {
	if *k.compareSwap {
		return "CMP_AND_SWAP"
	}
	return "FETCH_AND_ADD"
}

func (atomicKind) Type() string { return "kind" }

// seconds is a duration, in which a bare number means seconds.
type seconds struct{ d *time.Duration }

func (s seconds) Set(text string) (err error) {
	text = strings.ToLower(strings.TrimSpace(text))
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	*s.d, err = time.ParseDuration(text)
	if err != nil || *s.d <= 0 {
		return errors.New("give a positive number of seconds, or a time such as 500ms or 2m")
	}
	return nil
}

func (s seconds) String() string {
	if *s.d == 0 {
		return "0"
	}
	return s.d.String()
}

func (seconds) Type() string { return "time" }

// sizes is a list of sizes. As in perftest, K is 1,024.
type sizes struct{ list *[]int }

var (
	sizeForm = regexp.MustCompile(`^\s*(0x[0-9a-f]+|\d+(?:\.\d+)?)\s*(?:([kmg])i?)?b?\s*$`)
	// grouped finds a comma that more likely groups the digits of one size, as in 4,096 or 65,536.
	grouped = regexp.MustCompile(`,0\d\d\b|\b(8,192|16,384|32,768|65,536|262,144|524,288|4,194,304|8,388,608)\b`)
)

func (s sizes) Set(text string) error {
	*s.list = nil
	for part := range strings.SplitSeq(strings.ToLower(text), ",") {
		match := sizeForm.FindStringSubmatch(part)
		if match == nil || grouped.MatchString(text) {
			return errors.New("give sizes from 1 to 1G, such as 4096, 64K or 1MiB, with commas only between them")
		}
		if strings.HasPrefix(match[1], "0x") {
			match[1] += "p0" // ParseFloat reads hex only with an exponent
		}
		size, _ := strconv.ParseFloat(match[1], 64) // too large a number gives infinity
		size *= map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[match[2]]
		if size < 1 || size > perf.MaxSize || size != float64(int(size)) {
			return errors.New("a size is a whole number of bytes from 1 to 1G")
		}
		*s.list = append(*s.list, int(size))
	}
	return nil
}

func (s sizes) String() string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(*s.list), "[]"), " ", ",")
}

func (sizes) Type() string { return "sizes" }
