//go:build !rxe

package soft

import (
	"fmt"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// next waits for a completion, without allocating.
func (h *Host) next(done []driver.Completion, spins int) {
	for i := 0; must(h.cq.Poll(done)) == 0; i++ {
		switch {
		case i == spins:
			_ = h.cq.Arm(false)
		case i > spins:
			<-h.notified
			i = -1
		}
	}
	if done[0].Status != driver.Success {
		panic(fmt.Sprint("status ", done[0].Status))
	}
}

// Rally is one side of a ping-pong.
type Rally struct {
	Request       Request
	Rounds, Spins int
	Serve         bool
}

// Play sends and receives Rounds messages. It copies each in and out, as a net.Conn must.
func (h *Host) Play(r Rally, _ *bool) error {
	message := make([]byte, r.Request.Spans[0].Len)
	q, send, done := h.qps[r.Request.Num], h.list(r.Request), make([]driver.Completion, 1)
	receive := &driver.RecvList{WRs: make([]driver.RecvWR, 1)}
	for i := range 2 * r.Rounds {
		if (i%2 == 0) == r.Serve {
			copy(h.memory, message)
			must(q.PostSend(send))
			continue
		}
		for h.next(done, r.Spins); done[0].Op != driver.DoneRecvWriteImm; {
			h.next(done, r.Spins)
		}
		must(q.PostRecv(receive))
		copy(message, h.memory[r.Request.At:])
	}
	return nil
}
