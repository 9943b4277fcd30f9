//go:build !rxe && !model && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package fakeverbs_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/ibverbs"
	"github.com/rdma/rdma/sideway/internal/rig/fakeverbs"
)

// These tests call the cgo core directly, for what no kernel of ours can show.

type event struct {
	owner string
	kind  driver.EventType
	port  uint8
}

type core struct {
	t       *testing.T
	device  driver.Device
	pd      driver.PD
	channel driver.Channel
	events  chan event
}

func own[T driver.Object](t *testing.T, object T) T {
	t.Cleanup(func() { require.NoError(t, object.Close()) })
	return object
}

func openCore(t *testing.T) *core {
	t.Cleanup(fakeverbs.Reset)
	c := &core{t: t, events: make(chan event, 64)}
	c.device = own(t, must(ibverbs.Opener(fakeverbs.Name)(func(kind driver.EventType, port uint8) {
		c.events <- event{"device", kind, port}
	})))
	c.pd, c.channel = own(t, must(c.device.AllocPD())), own(t, must(c.device.CreateChannel()))
	return c
}

func (c *core) report(owner string) func(driver.EventType) {
	return func(kind driver.EventType) { c.events <- event{owner: owner, kind: kind} }
}

func (c *core) next() event {
	c.t.Helper()
	select {
	case e := <-c.events:
		return e
	case <-time.After(30 * time.Second):
		c.t.Fatal("no event")
		return event{}
	}
}

func (c *core) cqConfig(extended bool) driver.CQConfig {
	return driver.CQConfig{Entries: 64, Channel: c.channel, Extended: extended, OnEvent: c.report("cq")}
}

func (c *core) qpConfig(cq driver.CQ, extended bool) driver.QPConfig {
	return driver.QPConfig{
		Transport: qpstate.RC, SendCQ: cq, RecvCQ: cq, Extended: extended, OnEvent: c.report("qp"),
		Capacity: qpstate.Capacity{MaxSendWR: 16, MaxRecvWR: 16, MaxSendSGE: 3, MaxRecvSGE: 1, MaxInlineData: 64},
	}
}

// looped makes a CQ, and a QP whose peer is itself.
func (c *core) looped(extended bool) (driver.QP, driver.CQ) {
	cq := own(c.t, must(c.device.CreateCQ(c.cqConfig(extended))))
	qp := own(c.t, must(c.pd.CreateQP(c.qpConfig(cq, extended))))
	require.NoError(c.t, qp.Modify(&qpstate.Attributes{State: qpstate.RTS, DestQPNum: qp.Num()}, qpstate.MaskState|qpstate.MaskDestQPNum))
	return qp, cq
}

func writes(count int) *driver.SendList {
	list := &driver.SendList{Fits: count <= 16}
	for i := range count {
		list.WRs = append(list.WRs, driver.SendWR{ID: uint64(i), Flags: driver.Signaled})
	}
	return list
}

func TestEveryWayOfFailingBecomesOneErrno(t *testing.T) {
	c := openCore(t)
	qp, _ := c.looped(false)
	for _, way := range []struct {
		returns int64
		errno   syscall.Errno
		want    syscall.Errno
	}{
		{int64(syscall.EINVAL), syscall.ENOENT, syscall.EINVAL},
		{-int64(syscall.ENOMEM), syscall.ENOENT, syscall.ENOMEM},
		{-1, syscall.ETIMEDOUT, syscall.ETIMEDOUT},
		{-1, 0, syscall.EIO},
		{int64(syscall.ENOSYS), 0, syscall.EOPNOTSUPP},
		{524, 0, syscall.EOPNOTSUPP},
	} {
		fakeverbs.Set("fail.modify_qp", way.returns)
		fakeverbs.Set("errno", int64(way.errno))
		require.Equal(t, way.want, qp.Modify(&qpstate.Attributes{}, 0), "%+v", way)
	}
	fakeverbs.Set("fail.alloc_pd", 1)
	for errno, want := range map[int64]syscall.Errno{0: syscall.EINVAL, 12: syscall.ENOMEM, -12: syscall.ENOMEM} {
		fakeverbs.Set("errno", errno)
		_, err := c.device.AllocPD()
		require.Equal(t, want, err)
	}
}

func TestDataPathFailuresBecomeErrnosWithACount(t *testing.T) {
	pose(t, "fail.data_path", 1)
	qp, cq := openCore(t).looped(false)
	done := make([]driver.Completion, 4)
	for returns, want := range map[int64]syscall.Errno{-1: syscall.ENOMEM, -12: syscall.ENOMEM, 28: syscall.ENOMEM, 22: syscall.EINVAL} {
		fakeverbs.Set("fail.data_path", returns)
		posted, polled, err := qp.PostSendAndPoll(writes(3), done)
		require.Equal(t, []any{1, 0, want}, []any{posted, polled, err})
	}
	fakeverbs.Set("fail.data_path", -2)
	polled, err := cq.Poll(done)
	require.Equal(t, []any{0, syscall.EIO}, []any{polled, err})
}

func TestFailedCloseLeavesTheObjectUsable(t *testing.T) {
	c := openCore(t)
	qp, cq := c.looped(false)
	fakeverbs.Set("fail.destroy", int64(syscall.EIO)) // though the device still answers
	require.Equal(t, syscall.EIO, qp.Close())
	require.Equal(t, syscall.EBUSY, c.channel.Close())
	fakeverbs.Set("fail.destroy", 0)
	require.Equal(t, 1, must(qp.PostSend(writes(1))))
	require.Equal(t, 1, must(cq.Poll(make([]driver.Completion, 1))))
	require.True(t, fakeverbs.Raise(c.device.Raw(), driver.EventQPFatal, uintptr(qp.Raw())))
	require.Equal(t, "qp", c.next().owner)
}

func TestRemovalIsFatalOnceAndEverythingStillCloses(t *testing.T) {
	for name, announced := range map[string]bool{"announced": true, "silent": false} {
		var c *core
		t.Run(name, func(t *testing.T) {
			c = openCore(t)
			qp, _ := c.looped(true)
			own(t, must(c.pd.CreateSRQ(driver.SRQConfig{MaxWR: 1, MaxSGE: 1})))
			own(t, must(c.pd.RegisterMR(driver.MRConfig{Len: 1})))
			if announced {
				require.True(t, fakeverbs.Raise(c.device.Raw(), driver.EventDeviceFatal, 0))
			}
			fakeverbs.Remove(c.device.Raw())
			require.Equal(t, event{"device", driver.EventDeviceFatal, 0}, c.next())
			require.NoError(t, qp.DetachMulticast(gid.GID{0xff}, 0))
			require.Never(t, func() bool { return fakeverbs.Get("async.reads") > 4 }, 50*time.Millisecond, 10*time.Millisecond, "the reader spins")
		})
		require.Empty(t, c.events)
	}
}

func TestEachEventIsAcknowledgedAndReachesItsOwner(t *testing.T) {
	c := openCore(t)
	qp, cq := c.looped(false)
	srq := own(t, must(c.pd.CreateSRQ(driver.SRQConfig{MaxWR: 1, MaxSGE: 1, OnEvent: c.report("srq")})))
	elements := map[string]uintptr{"qp": uintptr(qp.Raw()), "cq": uintptr(cq.Raw()), "srq": uintptr(srq.Raw()), "device": 1}
	owners := []string{
		"cq", "qp", "qp", "qp", "qp", "qp", "qp", "qp", "device", "device", "device", "device", "device", "device",
		"srq", "srq", "qp", "device", "device",
	}
	require.True(t, fakeverbs.Raise(c.device.Raw(), 99, 0), "a kind from the future is dropped")
	for kind, owner := range owners {
		require.True(t, fakeverbs.Raise(c.device.Raw(), driver.EventType(kind), elements[owner]))
		want := event{owner: owner, kind: driver.EventType(kind)}
		if owner == "device" {
			want.port = 1
		}
		require.Equal(t, want, c.next())
	}
	require.EqualValues(t, len(owners)+1, fakeverbs.Get("async.acks"))
}

func TestManyCQsOnOneChannelAreAllNotified(t *testing.T) {
	c := openCore(t)
	const count = 100 // more than one crossing reads
	held, notified := make(chan struct{}), make(chan int, count)
	for i := range count {
		config := c.cqConfig(false)
		config.Notify = func() { <-held; notified <- i }
		cq := own(t, must(c.device.CreateCQ(config)))
		qp := own(t, must(c.pd.CreateQP(c.qpConfig(cq, false))))
		require.NoError(t, cq.Arm(false))
		must(qp.PostSend(writes(1)))
	}
	close(held)
	for i := range count {
		require.Equal(t, i, <-notified)
	}
}

func TestExtendedQueuesCarryListsAndTakeWhatFits(t *testing.T) {
	for _, lacks := range []string{"nothing", "lacks.imm_reader"} {
		t.Run(lacks, func(t *testing.T) {
			pose(t, lacks, 1)
			qp, cq := openCore(t).looped(true)
			data := must(syscall.Mmap(-1, 0, 64, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANON))
			defer func() { require.NoError(t, syscall.Munmap(data)) }()
			addr := uint64(uintptr(unsafe.Pointer(&data[0])))
			pieces := []driver.SGE{{Addr: addr, Len: 1}, {Addr: addr, Len: 10}, {Addr: addr, Len: 30}}
			done := make([]driver.Completion, 32)
			for count, length := range []uint32{0, 1, 11, 41} {
				for _, flags := range []driver.SendFlags{0, driver.Inline} {
					must(qp.PostRecv(&driver.RecvList{WRs: []driver.RecvWR{{ID: 5}}}))
					must(qp.PostSend(&driver.SendList{Fits: true, SGEs: pieces, WRs: []driver.SendWR{{Op: driver.OpSendImm, Imm: 9, NumSGE: int32(count), Flags: flags}}}))
					require.Equal(t, 1, must(cq.Poll(done)))
					require.Equal(t, []any{uint64(5), length, uint32(9)}, []any{done[0].ID, done[0].Len, done[0].Imm})
				}
			}
			must(qp.PostSend(writes(1)))
			must(cq.Poll(done)) // which frees the places of the unsignaled ones too
			posted, err := qp.PostSend(writes(20))
			require.Equal(t, []any{16, syscall.ENOMEM}, []any{posted, err})
			require.Equal(t, 3, must(cq.Poll(done[:3])))
			require.Equal(t, 13, must(cq.Poll(done)))
			require.EqualValues(t, 15, done[12].ID)
		})
	}
}

func TestOperationThatTheExtendedCallsLackIsPostedClassically(t *testing.T) {
	pose(t, "lacks.operations", 1<<driver.OpBind)
	qp, cq := openCore(t).looped(true)
	require.EqualValues(t, 1<<driver.OpLocalInvalidate-1, fakeverbs.Get("qp.operations"))
	list := writes(3)
	list.WRs[1].Op = driver.OpLocalInvalidate
	done := make([]driver.Completion, 8)
	require.Equal(t, 3, must(qp.PostSend(list)))
	require.Equal(t, 3, must(cq.Poll(done)))
	require.Equal(t, driver.DoneLocalInvalidate, done[1].Op)
}

func TestBindThatIsNotTakenLeavesTheKey(t *testing.T) {
	c := openCore(t)
	qp, _ := c.looped(false)
	window := own(t, must(c.pd.AllocMW()))
	list := writes(17)
	for i, key := range map[int]uint32{3: 1, 15: 2, 16: 3} {
		list.WRs[i].Op, list.WRs[i].Bind = driver.OpBind, driver.Bind{MW: window.Handle(), RKey: key}
		list.WRs[i].SetBindKeys(key-1, 0)
	}
	posted, err := qp.PostSend(list)
	require.Equal(t, []any{16, syscall.ENOMEM}, []any{posted, err})
	require.EqualValues(t, 2, (*[5]uint32)(window.Raw())[4], "ibv_mw.rkey")
}

func TestTransitionsDoNotAllocate(t *testing.T) {
	qp, _ := openCore(t).looped(false)
	attrs := &qpstate.Attributes{State: qpstate.RTS}
	alloctest.RequireNone(t, 10, func() {
		must(0, qp.Modify(attrs, qpstate.MaskState))
		must(qp.QueryState())
	})
}

func TestBrokenDeviceHidesNoOther(t *testing.T) {
	pose(t, "has.broken_device", 1)
	require.Len(t, must(ibverbs.List()), 2)
	_, err := ibverbs.Opener("broken0")(nil)
	require.Equal(t, syscall.EIO, err)
	_, err = ibverbs.Opener("absent0")(nil)
	require.Equal(t, syscall.ENODEV, err)
	require.EqualValues(t, 0x0200000000000001, openCore(t).device.Info().GUID)
}

func TestLargeGIDTableIsReadWhole(t *testing.T) {
	pose(t, "has.more_gids", 199)
	table := must(openCore(t).device.QueryGIDs(1))
	require.Len(t, table, 200)
	require.Equal(t, gid.Entry{Port: 1, Index: 199, GID: gid.MustParse("127.0.2.200"), Type: gid.RoCEv2, Netdev: "lo"}, table[199])
}

func writeSysfs(t *testing.T, files map[string]string) {
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(sysfs)) })
	for name, text := range files {
		path := filepath.Join(sysfs, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o600))
	}
}

func TestInterfaceOfAnotherNamespaceIsNotMistakenForOurs(t *testing.T) {
	writeSysfs(t, map[string]string{"ports/1/gid_attrs/ndevs/0": "net1"})
	require.Empty(t, must(openCore(t).device.QueryGIDs(1))[0].Netdev)
}

func TestInterfacesOfTwoNamespacesMayShareAnIndex(t *testing.T) {
	pose(t, "has.more_gids", 1)
	device := openCore(t).device
	for _, names := range [][2]string{{"net1", "lo"}, {"lo", "net1"}} {
		writeSysfs(t, map[string]string{"ports/1/gid_attrs/ndevs/0": names[0], "ports/1/gid_attrs/ndevs/1": names[1]})
		for i, entry := range must(device.QueryGIDs(1)) {
			require.Equal(t, names[i] == "lo", entry.Netdev == "lo", "slot %d of %v", i, names)
		}
	}
}

func TestOldLibraryLosesOnlyItsNewerFeatures(t *testing.T) {
	if os.Getenv(oldLibrary) == "" { // a process loads one library
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), oldLibrary+"=1")
		output, err := child.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Contains(t, string(output), "--- PASS")
		return
	}
	writeSysfs(t, map[string]string{"ports/1/gids/3": "::ffff:7f00:0201", "ports/1/gid_attrs/types/3": "RoCE v2", "ports/1/gid_attrs/ndevs/3": "lo"})
	c := openCore(t)
	require.Equal(t, gid.Table{{Port: 1, Index: 3, GID: gid.MustParse("127.0.2.1"), Type: gid.RoCEv2, Netdev: "lo"}}, must(c.device.QueryGIDs(1)))
	require.Equal(t, 100000, must(c.device.QueryPort(1)).RateMbps)
	require.EqualValues(t, 0x8001, must(c.device.QueryPKey(1, 0)))
	qp, cq := c.looped(false)
	require.Equal(t, 2, must(qp.PostSend(writes(2))))
	own(t, must(c.pd.RegisterMR(driver.MRConfig{Len: 1, Access: qpstate.LocalWrite | qpstate.RelaxedOrdering})))
	require.EqualValues(t, qpstate.LocalWrite, fakeverbs.Get("mr.access"))

	refused := func(_ driver.Object, err error) { require.Equal(t, syscall.EOPNOTSUPP, err) }
	refused(c.device.CreateCQ(c.cqConfig(true)))
	refused(c.pd.CreateQP(c.qpConfig(cq, true)))
	refused(c.pd.AllocMW())
	refused(c.pd.RegisterMR(driver.MRConfig{Len: 1, DMABuf: &driver.DMABuf{}}))
	refused(c.pd.RegisterMR(driver.MRConfig{Len: 1, Access: qpstate.OnDemand}))
}
