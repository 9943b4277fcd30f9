package soft

import (
	"cmp"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"os"
	"path/filepath"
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
	if groups.attached[group] = list; len(list) == 0 {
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
	if counts[key]--; counts[key] == 0 {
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

// members is which processes are in which groups. Each leaves a file for each of its
// groups in the private folder, and then changes the stamp that all of them share. So a
// datagram reaches every QP whose attach has returned, at the cost of reading the stamp.
type members struct {
	dir  string
	home block // where this process takes multicasts

	mu     sync.Mutex
	stamps *os.File
	stamp  [8]byte // as last read
	known  [8]byte // as it was when others was filled
	others map[gid.GID][]block
}

// maxKnownGroups bounds what a sender remembers.
const maxKnownGroups = 4096

func groupSuffix(group gid.GID) string { return hex.EncodeToString(group[:]) }

func (m *members) open() (err error) {
	if m.stamps == nil {
		m.stamps, err = os.OpenFile(filepath.Join(m.dir, "groups"), os.O_RDWR|os.O_CREATE, 0o600)
	}
	return err
}

func (m *members) close() {
	if m.stamps != nil {
		_ = m.stamps.Close() // its writes have been read by now, or never will be
	}
}

func (m *members) restamp() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.open(); err != nil {
		return err
	}
	_, err := m.stamps.WriteAt(binary.NativeEndian.AppendUint64(nil, rand.Uint64()), 0)
	return err
}

func (n *node) join(group gid.GID) error {
	if n == nil {
		return nil
	}
	err := os.WriteFile(n.members.home.file(n.dir, groupSuffix(group)), nil, 0o600)
	if err == nil {
		err = n.members.restamp()
	}
	if err != nil {
		n.leave(group)
	}
	return err
}

// leave cannot fail: a file that stays only brings datagrams that are dropped.
func (n *node) leave(group gid.GID) {
	if n != nil && os.Remove(n.members.home.file(n.dir, groupSuffix(group))) == nil {
		_ = n.members.restamp()
	}
}

// othersIn returns in order the home blocks of the other processes in a group.
func (n *node) othersIn(group gid.GID) []block {
	if n == nil {
		return nil
	}
	m := &n.members
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open() != nil {
		return nil
	}
	_, _ = m.stamps.ReadAt(m.stamp[:], 0) // empty until the first join
	if m.others == nil || m.stamp != m.known || len(m.others) > maxKnownGroups {
		m.others, m.known = map[gid.GID][]block{}, m.stamp
	}
	others, ok := m.others[group]
	if !ok {
		others = slices.DeleteFunc(blocksWith(m.dir, groupSuffix(group)), func(b block) bool { return b == m.home })
		m.others[group] = others
	}
	return others
}
