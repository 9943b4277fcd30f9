package soft

import (
	"cmp"
	"slices"
	"sync"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
)

type attachment struct {
	qp  *qp
	lid ah.LID // 0 on RoCE
}

// registry holds the attachments of every device in the process.
type registry struct {
	mu sync.RWMutex // taken last, but for the node's members
	// Each list is replaced, never changed, so it can be used once mu is released.
	attached map[gid.GID][]attachment
	perQP    map[*qp]int
	perDev   map[*Device]int // groups
}

var groups = registry{attached: map[gid.GID][]attachment{}, perQP: map[*qp]int{}, perDev: map[*Device]int{}}

func (q *qp) AttachMulticast(group gid.GID, lid ah.LID) error {
	if err := q.dev.enter(CallAttachMulticast); err != nil {
		return err
	}
	if q.dev.limits.MaxMulticastGroups == 0 {
		return syscall.EOPNOTSUPP
	}
	q.rq.mu.Lock()
	port := cmp.Or(q.port, q.dev.ports[0])
	q.rq.mu.Unlock()
	if !port.shape.InfiniBand {
		lid = 0
	}
	if q.transport != qpstate.UD || !group.IsMulticast() || port.shape.InfiniBand && (lid < firstGroupLID || lid == 0xffff) {
		return syscall.EINVAL
	}
	a := attachment{q, lid}
	groups.mu.Lock()
	defer groups.mu.Unlock()
	list := groups.attached[group]
	if slices.Contains(list, a) {
		return nil
	}
	if !slices.ContainsFunc(list, a.sameDevice) {
		if groups.perDev[q.dev] >= q.dev.limits.MaxMulticastGroups {
			return syscall.ENOMEM
		}
		if err := q.node.join(group); err != nil {
			errno := syscall.EIO
			errors.As(err, &errno)
			return errno
		}
		groups.perDev[q.dev]++
	}
	groups.attached[group] = append(slices.Clip(list), a)
	groups.perQP[q]++
	return nil
}

func (q *qp) DetachMulticast(group gid.GID, lid ah.LID) error {
	if err := q.dev.enter(CallDetachMulticast); err != nil {
		return err
	}
	groups.mu.Lock()
	defer groups.mu.Unlock()
	list := groups.attached[group]
	// The attachment says whether the LID counts: the QP may have left the port that it was on.
	i := slices.IndexFunc(list, func(a attachment) bool { return a.qp == q && (a.lid == 0 || a.lid == lid) })
	if i < 0 {
		return syscall.EINVAL
	}
	a := list[i]
	list = slices.Concat(list[:i], list[i+1:])
	groups.attached[group] = list
	if len(list) == 0 {
		delete(groups.attached, group)
	}
	decrement(groups.perQP, q)
	if !slices.ContainsFunc(list, a.sameDevice) {
		decrement(groups.perDev, q.dev)
		q.node.leave(group)
	}
	return nil
}

func (a attachment) sameDevice(other attachment) bool { return a.qp.dev == other.qp.dev }

func decrement[K comparable](counts map[K]int, key K) {
	counts[key]--
	if counts[key] == 0 {
		delete(counts, key)
	}
}

func (r *registry) has(q *qp) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.perQP[q] > 0
}

// deliver gives a datagram to the QPs of its group. If it came from another process,
// through a node, those are only the node's.
func (r *registry) deliver(p *packet, through *node, after *aftermath) {
	r.mu.RLock()
	list := r.attached[p.route.dest]
	r.mu.RUnlock()
	for _, a := range list {
		if a.lid == p.route.destLID && (through == nil || a.qp.node == through) {
			a.qp.respond(p, after)
		}
	}
}

// multicast sends a datagram to each other process in its group, then to this one.
func (q *qp) multicast(p *packet) sendResult {
	sq := &q.sq
	for _, to := range q.node.othersIn(p.route.dest) {
		if to >= sq.fanout && q.sendTo(to, p) == sendFull {
			sq.fanout = to
			return sendFull
		}
	}
	sq.fanout = 0
	groups.deliver(p, nil, &sq.after)
	return sendQueued
}
