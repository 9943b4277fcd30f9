package sideway

import (
	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
)

// The defaults of ConnectOptions.
const (
	defaultReadDepth   = 16
	defaultTimeout     = qpstate.Timeout(16)   // 268 ms
	defaultRetryCount  = qpstate.RetryCount(6) // Soft-RoCE takes 7 to mean for ever
	defaultRNRRetry    = qpstate.RNRRetry(7)   // for ever
	defaultMinRNRTimer = qpstate.RNRTimer(12)  // 0.64 ms
	defaultQKey        = qpstate.QKey(0x11111111)
)

// ConnectOptions tune QP.Prepare and the Connect after it. The zero value works. Fields
// for which 0 is a real setting are pointers: write new(qpstate.RNRRetry(0)).
type ConnectOptions struct {
	// Access is what the peer may do through this QP, to memory that allows it too. By default, nothing.
	Access Access
	// Port is by default the first active one that has a GID which passes GIDFilters.
	Port uint8
	// GIDFilters narrow the choice of the source GID, as for gid.Table.Select.
	GIDFilters []gid.Filter
	// PKey chooses an InfiniBand partition by its key, with or without the membership bit.
	// By default it is the one at index 0; but where the port is only a limited member of
	// that, it is the first of which the port is a full member, if there is one.
	PKey PKey
	// PKeyIndex, unless it is 0, chooses the partition by its place in the port's table instead.
	PKeyIndex uint16
	// MTU is an upper bound: the path MTU is the smallest of both sides' bounds and their ports'
	// active MTUs. One above the port's is no error, so one setting serves every machine.
	// QPAddress.MTU tells what this side offers, and QP.Query what was agreed.
	MTU mtu.MTU
	// ReadDepth caps the reads and atomics in flight each way: by default 16, or the
	// device's limit if lower. The peers agree on the smaller.
	ReadDepth uint8
	// QKey is what senders must know to reach a UD queue pair. By default 0x11111111.
	QKey qpstate.QKey

	TrafficClass ah.TrafficClass // on RoCE v2, DSCP times 4
	FlowLabel    ah.FlowLabel
	ServiceLevel ah.ServiceLevel
	HopLimit     uint8 // by default 64

	PSN         *qpstate.PSN        // the first that we send; by default random
	Timeout     *qpstate.Timeout    // by default 16, which is 268 ms
	RetryCount  *qpstate.RetryCount // by default 6
	RNRRetry    *qpstate.RNRRetry   // by default 7, which waits for a receive for ever
	MinRNRTimer *qpstate.RNRTimer   // by default 12, which is 0.64 ms
}

func valueOr[T any](p *T, fallback T) T {
	if p == nil {
		return fallback
	}
	return *p
}

// QPAddress is what a peer must know to reach a QP. Prepare gives it; send it by any
// means, for instance as JSON.
type QPAddress struct {
	Transport qpstate.Transport `json:"transport"`
	QPNum     qpstate.QPNum     `json:"qp_num"`
	PSN       qpstate.PSN       `json:"psn"`
	QKey      qpstate.QKey      `json:"qkey"` // UD only
	LID       ah.LID            `json:"lid"`  // InfiniBand only
	GID       gid.GID           `json:"gid"`
	GIDType   gid.Type          `json:"gid_type"` // the zero value matches any
	MTU       mtu.MTU           `json:"mtu"`
	// ReadDepth is how many reads and atomics the QP can have in flight, and serve. RC only.
	ReadDepth uint8 `json:"read_depth"`
}
