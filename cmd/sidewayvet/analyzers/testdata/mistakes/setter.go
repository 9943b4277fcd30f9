package mistakes

import (
	"time"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
)

func droppedSetters(pd *sideway.PD, cq sideway.CQBuilder, address ah.AddressHandleAttribute, params cm.Params, op endpoint.Op) {
	cq.Entries(8)                             // want `the result of Entries is dropped, so the call does nothing; assign it to cq`
	pd.SRQBuilder().MaxWR(8)                  // want `MaxWR is dropped, so the call does nothing; it returns a changed copy`
	address.DestLID(1)                        // want `DestLID is dropped`
	params.PrivateData(nil)                   // want `PrivateData is dropped`
	op.Notify(1)                              // want `Notify is dropped`
	(qpstate.NewQueuePairAttribute().Port(1)) // want `Port is dropped`
}

func notSetters(b sideway.QPBuilder, batch *sideway.RCBatch, receives *sideway.RecvBatch, now time.Time) {
	_ = b.MaxSendWR(1)
	b.Build()
	batch.Send(1, buf).Inline().Unsignaled()
	receives.Recv(1, buf).Add(buf)
	now.Add(time.Second)
}
