package soft

// This file attaches QPs to multicast groups, and delivers datagrams to them.
//
// One table lists the attached QPs of this process. To tell other processes of a group, a node
// leaves a file for it in the private folder, and then changes a version number in a file that all
// nodes share. A sender reads that number for each datagram, and lists the folder again if it has
// changed. So a datagram reaches every QP whose attach has returned.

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

// multicastGroups holds the attachments of every device in the process.
type multicastGroups struct {
	mu sync.RWMutex // only the lock of a node's membership is taken under it
	// Each list is replaced, never changed, so it can be used once mu is released.
	attached map[gid.GID][]attachment
	perQP    map[*qp]int
	perDev   map[*Device]int // how many groups each device is in
}

var groups = multicastGroups{attached: map[gid.GID][]attachment{}, perQP: map[*qp]int{}, perDev: map[*Device]int{}}

func (q *qp) AttachMulticast(group gid.GID, lid ah.LID) error {
	if err := q.dev.beginCall(CallAttachMulticast); err != nil {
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
	if err := q.dev.beginCall(CallDetachMulticast); err != nil {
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

func (r *multicastGroups) has(q *qp) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.perQP[q] > 0
}

// deliver gives a datagram to the QPs of its group. If it came from another process through a node, only that
// node's QPs get it.
func (r *multicastGroups) deliver(p *packet, through *node, deferred *deferredWork) {
	r.mu.RLock()
	list := r.attached[p.route.dest]
	r.mu.RUnlock()
	for _, a := range list {
		if a.lid == p.route.destLID && (through == nil || a.qp.node == through) {
			a.qp.respond(p, deferred)
		}
	}
}

// multicast sends a datagram to each other process in its group, then to this one.
func (q *qp) multicast(p *packet) sendResult {
	sq := &q.sq
	for _, to := range q.node.othersIn(p.route.dest) {
		if to >= sq.nextMulticastBlock && q.sendTo(to, p) == sendFull {
			sq.nextMulticastBlock = to
			return sendFull
		}
	}
	sq.nextMulticastBlock = 0
	groups.deliver(p, nil, &sq.deferred)
	return sendQueued
}

// membership is what a node knows of the groups of other processes.
type membership struct {
	dir  string
	home block // the block at whose socket this process receives multicasts

	mu            sync.Mutex
	versionFile   *os.File
	version       [8]byte // as last read
	cachedVersion [8]byte // as it was when others was filled
	others        map[gid.GID][]block
}

// maxKnownGroups bounds what a sender remembers.
const maxKnownGroups = 4096

func groupSuffix(group gid.GID) string { return hex.EncodeToString(group[:]) }

func (m *membership) open() (err error) {
	if m.versionFile == nil {
		m.versionFile, err = os.OpenFile(filepath.Join(m.dir, "groups"), os.O_RDWR|os.O_CREATE, 0o600)
	}
	return err
}

func (m *membership) close() {
	if m.versionFile != nil {
		_ = m.versionFile.Close() // nothing is buffered, so nothing can be lost
	}
}

func (m *membership) changeVersion() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.open(); err != nil {
		return err
	}
	_, err := m.versionFile.WriteAt(binary.NativeEndian.AppendUint64(nil, rand.Uint64()), 0)
	return err
}

func (n *node) join(group gid.GID) error {
	if n == nil {
		return nil
	}
	err := os.WriteFile(n.membership.home.file(n.dir, groupSuffix(group)), nil, 0o600)
	if err == nil {
		err = n.membership.changeVersion()
	}
	if err != nil {
		n.leave(group)
	}
	return err
}

// leave cannot fail. A file that stays behind only brings datagrams that are dropped.
func (n *node) leave(group gid.GID) {
	if n != nil && os.Remove(n.membership.home.file(n.dir, groupSuffix(group))) == nil {
		_ = n.membership.changeVersion()
	}
}

// othersIn returns in order the home blocks of the other processes in a group.
func (n *node) othersIn(group gid.GID) []block {
	if n == nil {
		return nil
	}
	m := &n.membership
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.open() != nil {
		return nil
	}
	_, _ = m.versionFile.ReadAt(m.version[:], 0) // empty until the first join
	if m.others == nil || m.version != m.cachedVersion || len(m.others) > maxKnownGroups {
		m.others = map[gid.GID][]block{}
		m.cachedVersion = m.version
	}
	others, ok := m.others[group]
	if !ok {
		others = slices.DeleteFunc(blocksWith(m.dir, groupSuffix(group)), func(b block) bool { return b == m.home })
		m.others[group] = others
	}
	return others
}
