// The test appends the histories to this program, which prints the line of each call that is stale.
package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

type history struct {
	run  func(qp sideway.RCReset, use int)
	uses int
}

var (
	histories []history

	dev    = must(sideway.Open(sideway.SoftDevice))
	self   = must(ah.NewAddressHandleAttribute().DestGID(must(must(dev.QueryGIDs(1)).Select()).GID).Build())
	toInit = qpstate.RCToInit().Port(1).PKeyIndex(0).Access(0)
	toRTR  = qpstate.RCToRTR().AddressVector(self).PathMTU(mtu.MTU1024).DestQPNum(2).RQPSN(0).MaxDestReadAtomic(1).MinRNRTimer(1)
	toRTS  = qpstate.RCToRTS().SQPSN(0).Timeout(14).RetryCount(7).RNRRetry(7).MaxReadAtomic(1)

	_ context.Context
)

func main() {
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	for _, h := range histories {
		for use := range h.uses {
			qp := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).BuildRC())
			h.run(qp, use)
			qp.Close()
		}
	}
}

func printIfStale(err error) {
	if errors.Is(err, sideway.ErrStale) {
		_, _, line, _ := runtime.Caller(1)
		fmt.Printf("main.go:%d:1: %v\n", line, err)
	}
}

func second[T any](_ T, err error) error { return err }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
