//go:build (rxe || model) && cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestDeviceIsDescribedAsByTheCTool(t *testing.T) {
	r := newRig(t, testbed.Device, false)
	info := r.device.Info()
	listed, err := List()
	require.NoError(t, err)
	want := driver.DeviceInfo{Name: testbed.Device, GUID: info.GUID, NUMANode: -1} // Soft-RoCE is on no bus
	if testbed.OnModel() {
		want.NUMANode, want.PCIAddress = 0, "0000:08:00.0"
	}
	require.Contains(t, listed, want)
	attrs, err := r.device.Query()
	require.NoError(t, err)
	port, err := r.device.QueryPort(1)
	require.NoError(t, err)

	tool := strings.Join(strings.Fields(testbed.Run(t, "ibv_devinfo", "-v", "-d", testbed.Device)), " ")
	limits := attrs.Limits
	for name, value := range map[string]any{
		"node_guid": fmt.Sprintf("%04x:%04x:%04x:%04x", info.GUID>>48, uint16(info.GUID>>32), uint16(info.GUID>>16), uint16(info.GUID)),
		"fw_ver":    attrs.Firmware, "vendor_id": fmt.Sprintf("0x%04x", attrs.VendorID), "phys_port_cnt": attrs.Ports,
		"max_mr_size": fmt.Sprintf("%#x", limits.MaxMRSize), "max_qp": limits.MaxQP, "max_qp_wr": limits.MaxWR,
		"max_sge": limits.MaxSGE, "max_sge_rd": limits.MaxReadSGE, "max_cq": limits.MaxCQ, "max_cqe": limits.MaxCQEntries,
		"max_mr": limits.MaxMR, "max_pd": limits.MaxPD, "max_mw": limits.MaxMW, "max_ah": limits.MaxAH,
		"max_srq": limits.MaxSRQ, "max_srq_wr": limits.MaxSRQWR, "max_srq_sge": limits.MaxSRQSGE,
		"max_qp_init_rd_atom": limits.MaxReadAtomic, "max_qp_rd_atom": limits.MaxDestReadAtomic,
		"max_mcast_grp": limits.MaxMulticastGroups, "num_comp_vectors": limits.CompletionVectors,
		"max_msg_sz": fmt.Sprintf("%#x", port.MaxMessageSize), "gid_tbl_len": port.GIDTableLen, "pkey_tbl_len": port.PKeyTableLen,
	} {
		require.Contains(t, tool, fmt.Sprintf(" %s: %v ", name, value))
	}
	require.Equal(t, strings.Contains(tool, " transport: iWARP "), attrs.IWARP)
	require.Equal(t, !strings.Contains(tool, " ATOMIC_NONE "), attrs.Features.Atomics)
	require.Equal(t, strings.Contains(tool, " MEM_WINDOW_TYPE_2"), attrs.Features.MemoryWindows)
	require.Equal(t, strings.Contains(tool, " SRQ_RESIZE "), attrs.Features.SRQResize)
	require.Equal(t, strings.Contains(tool, " ODP_SUPPORT "), attrs.Features.OnDemandPaging)
	require.Equal(t, strings.Contains(tool, " timestamp_mask: 0x"), attrs.Features.Timestamps)
	require.Equal(t, driver.PortActive, port.State)
	require.Equal(t, !testbed.InfiniBand(), port.Ethernet)
	require.Contains(t, tool, fmt.Sprintf(" active_mtu: %d ", port.ActiveMTU.Bytes()))
	require.Contains(t, tool, fmt.Sprintf(" port_lid: %d ", port.LID))
	rate := readAttribute(cmp.Or(os.Getenv("SYSFS_PATH"), "/sys") + "/class/infiniband/" + testbed.Device + "/ports/1/rate")
	require.True(t, strings.HasPrefix(rate, fmt.Sprint(float64(port.RateMbps)/1000, " Gb/sec")))

	if port.PKeyTableLen > 0 { // iWARP has no partitions
		pkey, err := r.device.QueryPKey(1, 0)
		require.NoError(t, err)
		require.EqualValues(t, 0xffff, pkey)
	}
	_, err = r.device.QueryPKey(1, 999)
	require.Equal(t, syscall.EINVAL, err)
	_, err = r.device.QueryPort(9)
	require.Equal(t, syscall.EINVAL, err)
}

func TestGIDTableIsTheSameFromLibraryAndSysfs(t *testing.T) {
	r := newRig(t, testbed.Device, false)
	table, err := r.device.QueryGIDs(1)
	require.NoError(t, err)
	want := gid.Entry{Port: 1, Index: testbed.GIDIndex, GID: gid.FromAddr(testbed.Addr), Type: gid.RoCEv2, Netdev: testbed.Interface}
	if testbed.InfiniBand() {
		want = gid.Entry{Port: 1, GID: gid.MustParse("fe80::"), Type: gid.IB}
		binary.BigEndian.PutUint64(want.GID[8:], r.device.Info().GUID)
	}
	if testbed.IWARP() { // the GID is the MAC address, and names no interface
		iface, err := net.InterfaceByName(testbed.Interface)
		require.NoError(t, err)
		want = gid.Entry{Port: 1, Type: gid.IB}
		copy(want.GID[:], iface.HardwareAddr)
	}
	require.Contains(t, table, want)
	_, fromLibrary := r.device.(*device).gidEntries()
	require.True(t, fromLibrary)
	slow, err := r.device.(*device).sysfs().gids(1, !testbed.InfiniBand() && !testbed.IWARP())
	require.NoError(t, err)
	require.Equal(t, table, slow)
}

func TestCountersRiseWithTraffic(t *testing.T) {
	r := newRig(t, testbed.Device, false)
	before, err := r.device.Counters(1)
	require.NoError(t, err)
	r.post(r.looped(r.qpConfig(qpstate.RC)), nil, r.request(1, driver.OpWrite, 0))
	r.succeeded(1)
	after, err := r.device.Counters(1)
	require.NoError(t, err)
	sent := "sent_pkts"
	if testbed.OnModel() {
		sent = "port_xmit_packets"
	}
	require.Contains(t, before, sent)
	// The kernel serves an old value for a few milliseconds.
	for deadline := time.Now().Add(patience); after[sent] == before[sent] && time.Now().Before(deadline); {
		after, _ = r.device.Counters(1)
	}
	require.Greater(t, after[sent], before[sent])
}

func TestQueryGivesBackWhatModifySet(t *testing.T) {
	r := newRig(t, testbed.Device, false)
	r.address.TrafficClass, r.address.FlowLabel = 96, 0x12345
	qp := r.looped(r.qpConfig(qpstate.RC))
	got, err := qp.Query()
	require.NoError(t, err)
	want := r.attributes(qp)
	want.State, want.Capacity, want.QKey = qpstate.RTS, qp.Capacity(), 0
	if testbed.OnModel() {
		// mlx5 keeps only the remote rights.
		want.Access &^= qpstate.LocalWrite
	}
	// rxe reports neither of these.
	want.CurrentState, want.AddressVector.Port = got.CurrentState, got.AddressVector.Port
	got.AltPath = qpstate.AltPath{}
	require.Equal(t, want, got)

	require.Equal(t, syscall.EINVAL, qp.Modify(&qpstate.Attributes{State: qpstate.Init}, qpstate.MaskState))
	state, err := qp.QueryState()
	require.NoError(t, err)
	require.Equal(t, qpstate.RTS, state)
}

func TestWhatTheKernelsSoftwareDevicesLackIsUnsupported(t *testing.T) {
	testbed.RequireVM(t)
	r := newRig(t, testbed.Device, false)
	config := r.cqConfig(8)
	config.Extended = true
	config.Timestamps = true
	_, err := r.device.CreateCQ(config)
	require.Equal(t, syscall.EOPNOTSUPP, err)
	region := driver.MRConfig{Addr: unsafe.Pointer(&r.memory[0]), Len: 4096, Access: qpstate.OnDemand}
	_, err = r.pd.RegisterMR(region)
	require.Equal(t, syscall.EOPNOTSUPP, err)
	_, err = r.pd.RegisterMR(driver.MRConfig{Len: 4096, DMABuf: &driver.DMABuf{}})
	require.Equal(t, syscall.EOPNOTSUPP, err)

	region.Access = qpstate.RelaxedOrdering // only a hint
	own(t, func() (driver.MR, error) { return r.pd.RegisterMR(region) })
}

func TestArmedCQNotifiesWithoutAllocating(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		qp := r.looped(r.qpConfig(qpstate.RC))
		list := &driver.SendList{WRs: []driver.SendWR{r.request(1, driver.OpWrite, 0)}}
		done, completed := make([]driver.Completion, 1), 0
		alloctest.RequireNone(t, 50, func() {
			_ = r.cq.Arm(false)
			_, _ = qp.PostSend(list)
			<-r.notified
			n, _ := r.cq.Poll(done)
			completed += n
		})
		require.Equal(t, 51, completed)
	})
}

func TestCQClosesWithANotificationUnderWay(t *testing.T) {
	testbed.RequireRoCEOrInfiniBand(t)
	r := newRig(t, testbed.Device, false)
	for range 50 {
		cq, err := r.device.CreateCQ(r.cqConfig(8))
		require.NoError(t, err)
		config := r.qpConfig(qpstate.RC)
		config.SendCQ = cq
		qp, err := r.pd.CreateQP(config)
		require.NoError(t, err)
		r.bringUp(qp, qpstate.RC)
		require.NoError(t, cq.Arm(false))
		r.post(qp, nil, r.request(1, driver.OpWrite, 0))
		require.NoError(t, qp.Close())
		require.NoError(t, cq.Close())
	}
}

func TestEventsReachTheirObjects(t *testing.T) {
	eachInterface(t, func(t *testing.T, r *rig) {
		srq := own(t, func() (driver.SRQ, error) {
			return r.pd.CreateSRQ(driver.SRQConfig{MaxWR: 7, MaxSGE: 1, OnEvent: r.onEvent})
		})
		r.cq = r.newCQ(3)
		config := r.qpConfig(qpstate.RC)
		config.SRQ = srq
		qp := r.looped(config)
		r.receive(srq, 1, r.sge(secondHalf, 8))
		r.receive(srq, 2, r.sge(secondHalf, 8))
		require.NoError(t, srq.SetLimit(2))
		attrs, err := srq.Query()
		require.NoError(t, err)
		require.Equal(t, driver.SRQAttributes{MaxWR: 7, MaxSGE: 1, Limit: 2}, attrs)
		r.post(qp, []driver.SGE{r.sge(0, 8)}, r.request(3, driver.OpSend, 1))
		r.awaitEvent(driver.EventSRQLimitReached)
		r.succeeded(2)
		require.Equal(t, r.memory[:8], r.memory[secondHalf:][:8])

		require.NoError(t, r.cq.Resize(7))
		require.Equal(t, 7, r.cq.Entries())
		for range 9 {
			r.post(qp, nil, r.request(4, driver.OpWrite, 0))
		}
		r.awaitEvent(driver.EventCQError)
	})
}

func TestPausedQPAnnouncesThatItHasDrained(t *testing.T) {
	r := newRig(t, testbed.Device, false)
	pause := qpstate.Attributes{State: qpstate.SQD, SQDAsyncNotify: true}
	err := r.looped(r.qpConfig(qpstate.RC)).Modify(&pause, qpstate.MaskState|qpstate.MaskSQDAsyncNotify)
	if testbed.OnModel() {
		require.Error(t, err, "the mlx5 kernel driver has no way into SQD")
		return
	}
	require.NoError(t, err)
	r.awaitEvent(driver.EventSQDrained)
}

func TestClosingLeavesNoDescriptorOrKernelObject(t *testing.T) {
	use := func(t *testing.T) {
		if testbed.IWARP() { // it has no extended queues, and no QP can be its own peer
			r := newRig(t, testbed.Device, false)
			own(t, func() (driver.QP, error) { return r.pd.CreateQP(r.qpConfig(qpstate.RC)) })
			return
		}
		r := newRig(t, testbed.Device, true)
		r.looped(r.qpConfig(qpstate.RC))
	}
	descriptors := func() int {
		open, err := os.ReadDir("/proc/self/fd")
		require.NoError(t, err)
		return len(open)
	}
	t.Run("first", use)
	objects, open := testbed.Resources(t, testbed.Device), descriptors()
	t.Run("second", use)
	testbed.AwaitResources(t, testbed.Device, objects)
	require.Equal(t, open, descriptors())
}

// Soft-RoCE cannot be removed while it is open.
func TestPortThatGoesDownIsReportedAndADeletedDeviceIsUnknown(t *testing.T) {
	testbed.RequireVM(t)
	testbed.Run(t, "ip", "link", "add", "doomed", "up", "type", "dummy")
	defer testbed.Run(t, "ip", "link", "del", "doomed")
	testbed.Run(t, "rdma", "link", "add", "doomed0", "type", strings.TrimSuffix(testbed.Device, "0"), "netdev", "doomed")
	t.Run("open", func(t *testing.T) {
		r := newRig(t, "doomed0", false)
		own(t, func() (driver.QP, error) { return r.pd.CreateQP(r.qpConfig(qpstate.RC)) })
		testbed.Run(t, "ip", "link", "set", "doomed", "down")
		r.awaitEvent(driver.EventPortError)
	})
	testbed.Run(t, "rdma", "link", "delete", "doomed0")
	_, err := Opener("doomed0")(nil)
	require.Equal(t, syscall.ENODEV, err)
}

func TestMissingNodeIsNamedAndHidesNoOtherDevice(t *testing.T) {
	testbed.RequireVM(t)
	link := testbed.NewLink(t)
	hide := func(name string) {
		node := "/dev/infiniband/" + thisHost().nodeName(name)
		require.NoError(t, os.Rename(node, node+".hidden"))
		t.Cleanup(func() { require.NoError(t, os.Rename(node+".hidden", node)) })
	}
	hide(testbed.Device)
	listed, err := List()
	require.NoError(t, err)
	require.Len(t, listed, 2)
	_, err = Opener(testbed.Device)(nil)
	require.ErrorIs(t, err, syscall.ENODEV)
	require.ErrorContains(t, err, testbed.Device+" has no device node /dev/infiniband/uverbs0")

	hide(link.A.Device)
	hide(link.B.Device)
	_, err = List()
	require.ErrorContains(t, err, "has no device node")
}

func TestUserWithoutPermissionIsToldSo(t *testing.T) {
	testbed.RequireVM(t)
	if os.Geteuid() != 0 { // the child
		_, err := Opener(testbed.Device)(nil)
		require.ErrorIs(t, err, os.ErrPermission)
		require.ErrorContains(t, err, "user 65534 has no permission for /dev/infiniband/uverbs0")
		return
	}
	const node = "/dev/infiniband/uverbs0"
	info, err := os.Stat(node)
	require.NoError(t, err)
	require.NoError(t, os.Chmod(node, 0o600))
	defer func() { require.NoError(t, os.Chmod(node, info.Mode())) }()
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.run=^"+t.Name()+"$")
	child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS")
}
