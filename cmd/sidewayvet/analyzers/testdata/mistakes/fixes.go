package mistakes

import (
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

type settings struct{ builder sideway.QPBuilder }

func fixSetters(b sideway.QPBuilder, p *sideway.QPBuilder, s *settings, next func() *settings) {
	b.MaxSendWR(1024).MaxRecvWR(8) // want `dropped`
	p.MaxSendWR(1024)              // want `dropped`
	s.builder.MaxSendWR(1024)      // want `dropped`
	next().builder.MaxSendWR(1024) // want `dropped`
	step := qpstate.RCToRTS()
	step.MinRNRTimer(1) // want `dropped`
	step.SQPSN(1)       // want `dropped`
}

func fixStale(reset sideway.RCReset) {
	init := must(reset.ToInit(toInit))
	again := must(init.ToReset())
	defer again.Close()
	reset.ToInit(toInit) // want `ErrStale`
	init.Connect(peer)   // want `ErrStale`
}

func fixSurplus() {
	must(qpstate.NewQueuePairAttribute().State(qpstate.Init).QKey(7).Port(1).PKeyIndex(0).Access(0).Build(qpstate.RC, qpstate.Reset)) // want `surplus QKey`
}
