package mistakes

import (
	"fmt"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/cmd/sidewayvet/analyzers/testdata/mistakes/helper"
	. "github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

const (
	retries  = MaxRetryCount + 1
	firstPSN = 1 << 24
)

var atPackageLevel = UDToRTS().SQPSN(firstPSN) // want `SQPSN 16777216 is out of range: use 0 to 16777215`

func constants(b QueuePairAttribute, n RetryCount) {
	_ = RCToRTS().RetryCount(retries)                   // want `RetryCount 8 is out of range: use 0 to 7`
	_ = RCToInit().Port(0)                              // want `Port 0 is out of range: ports are numbered from 1`
	_ = b.PathMTU(9)                                    // want `PathMTU code 9 is out of range`
	_ = b.Access(sideway.ZeroBased)                     // want `Access .* does not apply to a queue pair`
	_ = ah.NewAddressHandleAttribute().ServiceLevel(16) // want `ServiceLevel 16 is out of range: use 0 to 15`
	_ = cm.Params{}.RNRRetry(8)                         // want `RNRRetry 8 is out of range`
	_ = sideway.ConnectOptions{PSN: new(PSN(firstPSN))} // want `^PSN 16777216 is out of range`
	_ = sideway.ConnectOptions{FlowLabel: 1 << 20}      // want `FlowLabel 0x100000 is out of range`
	timeout := 32
	_ = b.Timeout(Timeout(timeout)) // want `Timeout 32 is out of range`

	_ = b.RetryCount(7).SQPSN(MaxPSN).Timeout(0).CurrentState(SQD).RetryCount(n).SQDAsyncNotify(true)
	_ = b.RetryCount(8).Port(1).RetryCount(7)
	_ = b.RetryCount(8).Without(MaskRetryCount)
	_ = ah.NewAddressHandleAttribute().DestLID(0).Port(0)
	_ = sideway.ConnectOptions{Port: 0, MTU: 0, RetryCount: new(RetryCount(7)), ReadDepth: 200}
	wraps := 256
	_ = b.RetryCount(RetryCount(wraps))
}

func optionChangedLater(qp *sideway.QP) {
	count := RetryCount(8)
	opts := sideway.ConnectOptions{RetryCount: &count}
	count = 7
	qp.Prepare(opts)
}

func chains(transport Transport, to State, given QueuePairAttribute) error {
	init := NewQueuePairAttribute().State(Init).Port(1).PKeyIndex(0)
	must(init.Build(RC, Reset))                             // want `^qpstate: RC RESET -> INIT: missing Access \(set it\)$`
	must(QueuePairAttribute{}.State(RTS).Build(UD, Reset))  // want `illegal transition: go RESET -> INIT -> RTR -> RTS`
	must(init.Access(0).Without(MaskPort).Build(RC, Reset)) // want `missing Port`
	must(init.State(RTS).Build(transport, Reset))           // want `suit no transition`
	must(init.Access(0).Build(RC, Reset))
	must(init.State(RTS).State(Init).Build(RC, Init))
	must(init.QKey(1).Build(transport, Reset))
	must(init.State(to).Build(RC, Reset))
	must(given.State(Init).Build(RC, Reset))

	_, err := init.Build(RC, Reset)
	fmt.Println(err)
	_, err = init.Build(RC, Reset) // want `missing Access`
	return err
}

func chainsWithBranches() {
	var attr QueuePairAttribute
	attr = attr.State(Init).Port(1)
	if helper.Maybe() {
		attr = attr.Access(0)
	}
	for range 2 {
		attr = attr.Port(2)
	}
	must(attr.PKeyIndex(0).Build(RC, Reset))
	must(attr.Build(RC, Reset)) // want `missing PKeyIndex \(set it\)`
}

func modify(pd *sideway.PD, given *sideway.QP, rts sideway.UCRTS) {
	attr := NewQueuePairAttribute()
	check(given.Modify(attr.State(RTR)))
	check(given.Modify(attr.State(Init).QKey(1).Access(0))) // want `suit no transition that the QP can make; the nearest is qpstate: .* surplus`
	check(rts.QP().Modify(attr.MinRNRTimer(1)))             // want `UC .* surplus MinRNRTimer`

	first := must(pd.QPBuilder().MaxSendWR(4).Build())
	defer first.Close()
	check(first.Modify(attr.State(Init).Port(1))) // want `^qpstate: RC RESET -> INIT: missing Access, PKeyIndex`

	skips := must(pd.QPBuilder().Transport(UD).Build())
	check(skips.Modify(attr.State(Init).Port(1).PKeyIndex(0).QKey(1)))
	check(skips.Modify(attr.State(RTS).SQPSN(0))) // want `UD INIT -> RTS: illegal transition: go INIT -> RTR -> RTS`

	right := must(pd.QPBuilder().Transport(UD).Build())
	check(right.Modify(attr.State(Init).Port(1).PKeyIndex(0).QKey(1)))
	check(right.Modify(attr.State(RTR)))
	check(right.Modify(attr.State(RTS).SQPSN(0)))

	moved := must(pd.QPBuilder().Build())
	helper.Take(moved)
	check(moved.Modify(attr.State(SQD)))

	inClosure := must(pd.QPBuilder().Build())
	func() { helper.Take(inClosure) }()
	check(inClosure.Modify(attr.State(SQD)))
}

func connected(qp *sideway.QP) *sideway.QP {
	check(sideway.ConnectPair(qp, qp, sideway.ConnectOptions{}))
	return qp
}

func movedByAHelper(pd *sideway.PD) {
	qp := connected(must(pd.QPBuilder().Build()))
	check(qp.Modify(NewQueuePairAttribute().State(SQD)))
}
