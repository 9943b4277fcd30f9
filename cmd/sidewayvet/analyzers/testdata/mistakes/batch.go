package mistakes

import (
	"github.com/rdma/rdma/cmd/sidewayvet/analyzers/testdata/mistakes/helper"
	"github.com/rdma/rdma/sideway"
)

func neverPosted(rts sideway.RCRTS, qp *sideway.QP, srq *sideway.SRQ, ud sideway.UDRTS) int {
	rts.Batch().Send(1, buf).Inline()               // want `Send only adds a request to the batch, which is never posted afterwards; call Post on it`
	qp.Batch().Read(1, buf, sideway.RemoteBuffer{}) // want `Read only adds`
	ud.Batch().Send(1, buf, sideway.Destination{})  // want `Send only adds`
	receives := srq.RecvBatch()
	for id := range uint64(4) {
		receives.Recv(id, buf) // want `Recv only adds`
	}
	return receives.Len()
}

func addedAfterThePost(rts sideway.RCRTS) {
	b := rts.Batch()
	b.Send(1, buf)
	check(b.Post())
	b.Send(2, buf) // want `never posted afterwards`
}

func postedInTheOtherBranch(rts sideway.RCRTS) {
	b := rts.Batch()
	if helper.Maybe() {
		b.Send(1, buf) // want `never posted`
	} else {
		check(b.Post())
	}
}

func newBatchEachRound(rts sideway.RCRTS) {
	for {
		b := rts.Batch()
		check(b.Post())
		b.Send(1, buf) // want `never posted`
	}
}

func posted(rts sideway.RCRTS, done []sideway.Completion) error {
	a, b, c, d := rts.Batch(), rts.Batch(), rts.Batch(), rts.Batch()
	a.Send(1, buf)
	if err := helper.Try(); err != nil {
		return err
	}
	must(a.PostAndPoll(done))
	b.Send(1, buf)
	b.Discard()
	defer c.Post()
	c.Send(1, buf)
	for {
		check(d.Post())
		d.Send(1, buf)
	}
}

func madeOnFirstUse(rts sideway.RCRTS, ids []uint64) {
	var b *sideway.RCBatch
	for _, id := range ids {
		if b == nil {
			b = rts.Batch()
		}
		b.Send(id, buf)
	}
	if b != nil {
		check(b.Post())
	}
}

type sender struct{ batch *sideway.RCBatch }

func handedOn(rts sideway.RCRTS, s *sender, given *sideway.RCBatch, out chan *sideway.RCBatch) (*sideway.RCBatch, func() error) {
	a, b, c, d, e, f := rts.Batch(), rts.Batch(), rts.Batch(), rts.Batch(), rts.Batch(), rts.Batch()
	s.batch = a
	a.Send(1, buf)
	b.Send(1, buf)
	helper.Take(b)
	c.Send(1, buf)
	out <- c
	d.Send(1, buf)
	go func() { check(d.Post()) }()
	given.Send(1, buf)
	e.Send(1, buf)
	f.Send(1, buf)
	return e, f.Post
}
