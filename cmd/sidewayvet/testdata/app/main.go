// A user's program that compiles, with one mistake of each kind.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

func main() {
	dev := must(sideway.Open(sideway.SoftDevice))
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	mr := must(pd.AllocMR(4096, sideway.LocalWrite))

	b := pd.QPBuilder().SendCQ(cq).RecvCQ(cq)
	b.MaxSendWR(1024) // reported: the result of MaxSendWR is dropped
	reset := must(b.BuildRC())

	toInit := qpstate.RCToInit().Port(1).PKeyIndex(0).Access(0)
	init := must(reset.ToInit(toInit))
	must(reset.ToInit(toInit)) // reported: ToInit would fail with ErrStale

	init.RecvBatch().Recv(1, mr.All()) // reported: never posted

	done := make([]sideway.Completion, 1)
	must(cq.Wait(context.Background(), done))
	fmt.Println(mr.Bytes()[:done[0].Len()]) // reported: nobody reads its status

	attr := qpstate.NewQueuePairAttribute()
	fmt.Println(attr.RetryCount(8))                                // reported: RetryCount 8 is out of range: use 0 to 7
	must(attr.State(qpstate.RTS).Build(qpstate.RC, qpstate.Reset)) // reported: illegal transition
	fmt.Println(attr.SQPSN(1 << 24))                               //sidewayvet:ignore badattribute This one is deliberate.
}

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}
