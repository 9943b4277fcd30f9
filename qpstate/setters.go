package qpstate

import (
	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
)

// The generator reads this file. It copies each setter, with its comment, to the typed steps and to
// docs/state-machine.md, so the file holds nothing else.

// State sets the state to move to. Unset, the queue pair stays where it is.
func (b QueuePairAttribute) State(state State) QueuePairAttribute {
	b.attr.State = state
	b.mask |= MaskState
	return b
}

// CurrentState tells the driver which state to assume. It must be the state that the transition
// starts from. Few devices need it.
func (b QueuePairAttribute) CurrentState(state State) QueuePairAttribute {
	b.attr.CurrentState = state
	b.mask |= MaskCurrentState
	return b
}

// SQDAsyncNotify asks for an asynchronous event once the send queue has drained.
func (b QueuePairAttribute) SQDAsyncNotify(notify bool) QueuePairAttribute {
	b.attr.SQDAsyncNotify = notify
	b.mask |= MaskSQDAsyncNotify
	return b
}

// Access sets what the peer may do through this queue pair. Sends need no right, so 0 will do for them.
func (b QueuePairAttribute) Access(rights Access) QueuePairAttribute {
	b.attr.Access = rights
	b.mask |= MaskAccess
	return b
}

// PKeyIndex selects the partition from the port's P_Key table. Slot 0 is usually the default partition.
func (b QueuePairAttribute) PKeyIndex(index uint16) QueuePairAttribute {
	b.attr.PKeyIndex = index
	b.mask |= MaskPKeyIndex
	return b
}

// Port sets the local port. Ports are numbered from 1.
func (b QueuePairAttribute) Port(port uint8) QueuePairAttribute {
	b.attr.Port = port
	b.mask |= MaskPort
	return b
}

// QKey sets the key that a datagram must carry to be received.
func (b QueuePairAttribute) QKey(key QKey) QueuePairAttribute {
	b.attr.QKey = key
	b.mask |= MaskQKey
	return b
}

// AddressVector sets the peer's address and the path to it.
func (b QueuePairAttribute) AddressVector(address ah.Address) QueuePairAttribute {
	b.attr.AddressVector = address
	b.mask |= MaskAddressVector
	return b
}

// PathMTU sets the largest payload of a packet. Both ends must use the same, within both ports' active MTU.
func (b QueuePairAttribute) PathMTU(size mtu.MTU) QueuePairAttribute {
	b.attr.PathMTU = size
	b.mask |= MaskPathMTU
	return b
}

// Timeout sets how long to wait for an acknowledgement before sending again. 14 is 67 ms; 0 waits for ever.
func (b QueuePairAttribute) Timeout(code Timeout) QueuePairAttribute {
	b.attr.Timeout = code
	b.mask |= MaskTimeout
	return b
}

// RetryCount sets how often to send again after a timeout, from 0 to 7.
func (b QueuePairAttribute) RetryCount(count RetryCount) QueuePairAttribute {
	b.attr.RetryCount = count
	b.mask |= MaskRetryCount
	return b
}

// RNRRetry sets how often to send again when the peer has no receive posted, from 0 to 7; 7 is for ever.
func (b QueuePairAttribute) RNRRetry(count RNRRetry) QueuePairAttribute {
	b.attr.RNRRetry = count
	b.mask |= MaskRNRRetry
	return b
}

// RQPSN sets the first packet sequence number to expect: the peer's SQPSN.
func (b QueuePairAttribute) RQPSN(psn PSN) QueuePairAttribute {
	b.attr.RQPSN = psn
	b.mask |= MaskRQPSN
	return b
}

// MaxReadAtomic sets how many reads and atomics this end may have in flight: at most the peer's
// MaxDestReadAtomic.
func (b QueuePairAttribute) MaxReadAtomic(depth uint8) QueuePairAttribute {
	b.attr.MaxReadAtomic = depth
	b.mask |= MaskMaxReadAtomic
	return b
}

// AltPath sets the path to migrate to when the first fails. RoCE has none.
func (b QueuePairAttribute) AltPath(path AltPath) QueuePairAttribute {
	b.attr.AltPath = path
	b.mask |= MaskAltPath
	return b
}

// MinRNRTimer sets how long the peer waits to send again when no receive is posted here. 12 is 0.64 ms;
// 0 is the longest, 655 ms.
func (b QueuePairAttribute) MinRNRTimer(code RNRTimer) QueuePairAttribute {
	b.attr.MinRNRTimer = code
	b.mask |= MaskMinRNRTimer
	return b
}

// SQPSN sets the first packet sequence number to send: the peer's RQPSN.
func (b QueuePairAttribute) SQPSN(psn PSN) QueuePairAttribute {
	b.attr.SQPSN = psn
	b.mask |= MaskSQPSN
	return b
}

// MaxDestReadAtomic sets how many of the peer's reads and atomics this end serves at once.
func (b QueuePairAttribute) MaxDestReadAtomic(depth uint8) QueuePairAttribute {
	b.attr.MaxDestReadAtomic = depth
	b.mask |= MaskMaxDestReadAtomic
	return b
}

// PathMigrationState arms the alternate path, or moves to it.
func (b QueuePairAttribute) PathMigrationState(state MigrationState) QueuePairAttribute {
	b.attr.PathMigrationState = state
	b.mask |= MaskPathMigrationState
	return b
}

// Capacity sets new queue sizes. Linux allows this in no transition, so Build reports it as surplus;
// set the sizes when you create the queue pair.
func (b QueuePairAttribute) Capacity(sizes Capacity) QueuePairAttribute {
	b.attr.Capacity = sizes
	b.mask |= MaskCapacity
	return b
}

// DestQPNum sets the number of the peer's queue pair.
func (b QueuePairAttribute) DestQPNum(num QPNum) QueuePairAttribute {
	b.attr.DestQPNum = num
	b.mask |= MaskDestQPNum
	return b
}

// RateLimit paces a raw packet queue pair, in kilobits per second; 0 is no limit.
func (b QueuePairAttribute) RateLimit(kbps uint32) QueuePairAttribute {
	b.attr.RateLimit = kbps
	b.mask |= MaskRateLimit
	return b
}
