package soft

import (
	"math/bits"

	"github.com/rdma/rdma/qpstate"
)

// powerOfTwo returns the least power of two that is at least n, or 0 for 0.
func powerOfTwo(n int) int {
	if n <= 0 {
		return 0
	}
	return 1 << bits.Len(uint(n-1))
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// An mlx5 send queue is a ring of blocks, and a request is made of segments.
const (
	mlx5Block      = 64
	mlx5MaxBlocks  = 1 << 15
	mlx5Segment    = 16
	mlx5MaxRequest = 1024
)

// mlx5GrantQP sizes the ring for the largest request that the QP can take, and grants all
// that then fits.
func mlx5GrantQP(transport qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const inlineHeader = 4
	header := 192 // of a bind
	if transport == qpstate.UD {
		header = 64
	}
	payload := size.MaxSendSGE * mlx5Segment
	if size.MaxInlineData > 0 {
		payload = max(payload, inlineHeader+size.MaxInlineData)
	}
	request := roundUp(header+payload, mlx5Block)
	ring := powerOfTwo(size.MaxSendWR * request)
	size.MaxSendWR = ring / request
	size.MaxInlineData = max(0, request-header-inlineHeader)
	if size.MaxRecvWR > 0 {
		size.MaxRecvSGE = powerOfTwo(max(1, size.MaxRecvSGE))
		size.MaxRecvWR = max(powerOfTwo(size.MaxRecvWR), mlx5Block/(size.MaxRecvSGE*mlx5Segment))
	}
	return size, request <= mlx5MaxRequest && ring <= mlx5MaxBlocks*mlx5Block
}

// irdmaGrantQP gives each request 1 to 8 quanta of a ring, of which some are reserved.
func irdmaGrantQP(_ qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const reservedForSends, reservedForReceives, leastRequests = 258, 1, 8
	depth := func(requests, quanta, reserved int) int {
		ring := max(powerOfTwo(requests*quanta+reserved), leastRequests*quanta)
		return (ring - reserved) / quanta
	}
	size.MaxSendWR = depth(size.MaxSendWR, irdmaQuanta(size.MaxSendSGE+1, size.MaxInlineData), reservedForSends)
	size.MaxRecvWR = depth(size.MaxRecvWR, irdmaQuanta(size.MaxRecvSGE, 0), reservedForReceives)
	return size, true
}

func irdmaQuanta(buffers, inline int) int {
	switch {
	case buffers <= 1 && inline <= 8:
		return 1
	case buffers < 4 && inline <= 39:
		return 2
	case buffers < 8:
		return 4
	}
	return 8
}

// efaGrantQP rounds the send queue up in requests, and the receive queue in buffers.
func efaGrantQP(_ qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const leastSends = 32
	size.MaxSendWR = powerOfTwo(max(size.MaxSendWR, leastSends))
	if size.MaxRecvSGE > 0 {
		size.MaxRecvWR = powerOfTwo(size.MaxRecvWR*size.MaxRecvSGE) / size.MaxRecvSGE
	}
	return size, true
}
