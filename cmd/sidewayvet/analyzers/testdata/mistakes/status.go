package mistakes

import (
	"fmt"

	"github.com/rdma/rdma/cmd/sidewayvet/analyzers/testdata/mistakes/helper"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/endpoint"
)

func lengthOnly(cq *sideway.CQ, data []byte) []byte {
	var done [1]sideway.Completion
	must(cq.Wait(ctx, done[:]))
	return data[:done[0].Len()] // want `the completion is used, but nobody reads its status, so a failed request passes for a success; check its Err first`
}

func idsOnly(cq *sideway.CQ, size int, free func(uint64)) {
	done := make([]sideway.Completion, size)
	for {
		n := must(cq.Poll(done))
		for _, c := range done[:n] {
			free(c.ID) // want `nobody reads its status`
		}
	}
}

func throughPointers(b *sideway.RCBatch) {
	done := make([]sideway.Completion, 16)
	for i := range must(b.PostAndPoll(done)) {
		c := &done[i]
		fmt.Println(c.Opcode(), len(done)) // want `nobody reads its status`
	}
}

func idOf(c *sideway.Completion) uint64 { return c.ID } // want `nobody reads its status`

func throughHelpers(ch *sideway.CompletionChannel) uint64 {
	done := make([]sideway.Completion, 1)
	wait := func() { ch.Wait(ctx, done) }
	wait()
	return idOf(&done[0])
}

type poller struct {
	careless []sideway.Completion
	careful  [4]sideway.Completion
	Shared   [4]sideway.Completion
}

func newPoller() *poller { return &poller{careless: make([]sideway.Completion, 4)} }

func (p *poller) poll(cq *sideway.CQ) uint64 {
	must(cq.Poll(p.careless))
	must(cq.Poll(p.careful[:]))
	must(cq.Poll(p.Shared[:]))
	sum := p.careful[0].ID + p.Shared[0].ID
	return sum + p.careless[0].ID // want `nobody reads its status`
}

func (p *poller) err() error { return p.careful[0].Err() }

func endpointCompletions(q *endpoint.CompletionQueue) int {
	careless := must(q.Next(ctx))
	total := careless.Len // want `nobody reads its status`
	careful := must(q.Next(ctx))
	check(careful.Err)
	done := make([]endpoint.Completion, 4)
	q.Poll(done)
	return total + careful.Len + done[0].Len // want `nobody reads its status`
}

func failedIfAny(done []sideway.Completion) error {
	for i := range done {
		if err := done[i].Err(); err != nil {
			return err
		}
	}
	return nil
}

func statusIsRead(cq *sideway.CQ) {
	var a, b, c, d, e, f, g [1]sideway.Completion
	cq.Poll(a[:])
	cq.Poll(b[:])
	cq.Poll(c[:])
	cq.Poll(d[:])
	cq.Poll(e[:])
	cq.Poll(f[:])
	cq.Poll(g[:])
	helper.Take(a[0].ID, b[0].ID, c[0].ID, d[0].ID, e[0].ID, f[0].ID, g[0].ID)
	check(a[0].Err())
	helper.Take(b[0].Status())
	check(failedIfAny(c[:]))
	fmt.Println(d[0])
	must(e[0].Datagram(nil))
	if f[0].Opcode() != sideway.OpRecv {
		return
	}
	if _, ok := g[0].Imm(); !ok {
		return
	}
}

func othersMayReadIt(cq *sideway.CQ, given []sideway.Completion, out chan sideway.Completion, id *cm.ID) []sideway.Completion {
	cq.Poll(given)
	sent, returned := make([]sideway.Completion, 1), make([]sideway.Completion, 1)
	cq.Poll(sent)
	cq.Poll(returned)
	out <- sent[0]
	checked := must(id.WaitRecv(ctx))
	helper.Take(given[0].ID, sent[0].ID, returned[0].ID, checked.Len())
	return returned
}

func onlyCounted(cq *sideway.CQ) int {
	var done [8]sideway.Completion
	return must(cq.Poll(done[:]))
}
