package soft

import (
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/rdma/rdma/gid"
)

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
