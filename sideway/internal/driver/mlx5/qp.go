package mlx5

import (
	"fmt"

	"github.com/rdma/rdma/qpstate"
)

// QP is the rings of a queue pair. Each is used only if its CQ is direct; libmlx5 keeps the other.
type QP struct {
	Send SendQueue
	Recv RecvQueue
	srq  *SRQ
}

// NewQP takes over the rings of a QP to which nothing has been posted. srq is its SRQ, if that is direct.
func NewQP(layout QPLayout, num qpstate.QPNum, transport qpstate.Transport, granted qpstate.Capacity, srq *SRQ) (*QP, error) {
	send, recv := layout.Send, layout.Recv
	if send.Stride != blockSize || !isPowerOfTwo(send.Entries) || granted.MaxSendWR > int(send.Entries) {
		return nil, fmt.Errorf("its send ring has an unknown layout: %d entries of %d bytes", send.Entries, send.Stride)
	}
	// A signature would take one segment of each receive.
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
