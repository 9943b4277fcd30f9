package mlx5

import (
	"fmt"

	"github.com/rdma/rdma/qpstate"
)

// QP holds the two rings of a queue pair. A ring is used only if its CQ is on the direct path.
// Otherwise libmlx5 goes on posting to it.
type QP struct {
	Send SendQueue
	Recv RecvQueue
	srq  *SRQ
}

// NewQP takes over the rings of a QP to which nothing has been posted. srq is its SRQ, if that is direct.
func NewQP(layout QPLayout, num qpstate.QPNum, transport qpstate.Transport, granted qpstate.Capacity, srq *SRQ) (*QP, error) {
	send := layout.Send
	recv := layout.Recv
	if send.Stride != blockSize || !isPowerOfTwo(send.Entries) || granted.MaxSendWR > int(send.Entries) {
		return nil, fmt.Errorf("its send ring has an unknown layout: %d entries of %d bytes", send.Entries, send.Stride)
	}
	// With signatures turned on, each receive would have one more segment.
	if recv.Entries > 0 && (!isPowerOfTwo(recv.Entries) || int(recv.Stride) != granted.MaxRecvSGE*segmentSize) {
		return nil, fmt.Errorf("its receive ring has an unknown layout: %d entries of %d bytes", recv.Entries, recv.Stride)
	}
	qp := &QP{srq: srq}
	qp.Send.init(&layout, uint32(num), transport, granted.MaxSendWR)
	qp.Recv.init(&layout)
	return qp, nil
}

func isPowerOfTwo(n uint32) bool { return n != 0 && n&(n-1) == 0 }

// Reset empties the rings after a move to RESET, once the QP's CQs have been purged.
func (qp *QP) Reset() {
	qp.Send.reset()
	qp.Recv.reset()
}
