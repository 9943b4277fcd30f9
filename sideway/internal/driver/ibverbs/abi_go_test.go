//go:build abi

package ibverbs

import (
	"encoding/binary"
	"reflect"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

func TestABIOfGoConstantsIsThatOfTheRealHeaders(t *testing.T) {
	var c claims
	for name, value := range goConstants {
		c.add("%s == %d", name, value)
	}
	for name, value := range newerGoConstants {
		if headersHave(t, name) {
			c.add("%s == %d", name, value)
		} else {
			t.Logf("these headers have no %s", name)
		}
	}
	for op, name := range []string{
		"RDMA_WRITE", "RDMA_WRITE_WITH_IMM", "SEND", "SEND_WITH_IMM", "RDMA_READ",
		"ATOMIC_CMP_AND_SWP", "ATOMIC_FETCH_AND_ADD", "LOCAL_INV", "BIND_MW", "SEND_WITH_INV",
	} {
		c.add("IBV_WR_%[1]s == %[2]d && IBV_QP_EX_WITH_%[1]s == 1 << %[2]d", name, op) // posting relies on it
	}
	c.verify(t)
}

// addLayout claims that the exported fields of a Go struct lie where the named C fields do.
// It uses up names in the order of the fields, and returns the rest.
func (c *claims) addLayout(t *testing.T, goType reflect.Type, base uintptr, cType string, names []string) []string {
	t.Helper()
	for f := range goType.Fields() {
		switch {
		case !f.IsExported():
		case f.Type.Kind() == reflect.Struct:
			names = c.addLayout(t, f.Type, base+f.Offset, cType, names)
		default:
			require.NotEmpty(t, names, "no C name for %v.%s", goType, f.Name)
			c.addField(cType, names[0], base+f.Offset, f.Type.Size())
			names = names[1:]
		}
	}
	return names
}

func (c *claims) addField(cType, name string, offset, size uintptr) {
	c.add("offsetof(%[1]s, %[2]s) == %[3]d && sizeof(FIELD(%[1]s, %[2]s)) == %[4]d", cType, name, offset, size)
}

func TestABIOfGoDescriptorsIsThatOfTheRealHeaders(t *testing.T) {
	var c claims
	layout := func(goType reflect.Type, cType string, names ...string) {
		c.add("sizeof(%s) == %d && _Alignof(%[1]s) == %[3]d", cType, goType.Size(), goType.Align())
		require.Empty(t, c.addLayout(t, goType, 0, cType, names))
	}
	layout(reflect.TypeFor[driver.SGE](), "struct ibv_sge", "addr", "length", "lkey")
	layout(reflect.TypeFor[driver.RecvWR](), "struct ibv_recv_wr", "wr_id", "num_sge")
	layout(reflect.TypeFor[driver.SendWR](), "struct ibv_send_wr", "wr_id", "num_sge", "opcode", "send_flags", "imm_data",
		"bind_mw.mw", "bind_mw.rkey", "bind_mw.bind_info.mr", "bind_mw.bind_info.addr", "bind_mw.bind_info.length",
		"bind_mw.bind_info.mw_access_flags")
	layout(reflect.TypeFor[driver.Completion](), "struct ibv_wc", "wr_id", "status", "opcode", "vendor_err", "byte_len",
		"imm_data", "qp_num", "src_qp", "wc_flags", "pkey_index", "slid", "sl", "dlid_path_bits")

	// The union is written through methods: see where each argument, 1 and up, lands.
	union := func(set func(*driver.SendWR), names ...string) {
		var wr driver.SendWR
		set(&wr)
		raw := unsafe.Slice((*byte)(unsafe.Pointer(&wr)), unsafe.Sizeof(wr))
		found := 0
		for offset := 0; offset < len(raw); offset += 4 {
			if argument := binary.LittleEndian.Uint32(raw[offset:]); argument != 0 {
				c.add("offsetof(struct ibv_send_wr, wr.%s) == %d", names[argument-1], offset)
				found++
			}
		}
		require.Len(t, names, found)
	}
	union(func(w *driver.SendWR) { w.SetRemote(1, 2) }, "rdma.remote_addr", "rdma.rkey")
	union(func(w *driver.SendWR) { w.SetAtomic(1, 2, 3, 4) }, "atomic.remote_addr", "atomic.rkey", "atomic.compare_add", "atomic.swap")
	union(func(w *driver.SendWR) { w.SetDestination(1, 2, 3) }, "ud.ah", "ud.remote_qpn", "ud.remote_qkey")
	c.verify(t)
}

var newerGoConstants = map[string]uint64{
	"IBV_ACCESS_FLUSH_GLOBAL":     uint64(qpstate.FlushGlobal),
	"IBV_ACCESS_FLUSH_PERSISTENT": uint64(qpstate.FlushPersistent),
	"IBV_WR_FLUSH":                uint64(driver.OpFlush),
	"IBV_WC_FLUSH":                uint64(driver.DoneFlush),
	"IBV_FLUSH_GLOBAL":            uint64(driver.FlushToGlobal),
	"IBV_FLUSH_PERSISTENT":        uint64(driver.FlushToPersistent),
	"IBV_FLUSH_MR":                uint64(driver.FlushWholeRegion >> 8),
	"IBV_RATE_800_GBPS":           uint64(ah.Rate800Gbps),
	"IBV_RATE_1200_GBPS":          uint64(ah.Rate1200Gbps),
}

var goConstants = map[string]uint64{
	"IBV_WR_RDMA_WRITE":           uint64(driver.OpWrite),
	"IBV_WR_RDMA_WRITE_WITH_IMM":  uint64(driver.OpWriteImm),
	"IBV_WR_SEND":                 uint64(driver.OpSend),
	"IBV_WR_SEND_WITH_IMM":        uint64(driver.OpSendImm),
	"IBV_WR_RDMA_READ":            uint64(driver.OpRead),
	"IBV_WR_ATOMIC_CMP_AND_SWP":   uint64(driver.OpCompareSwap),
	"IBV_WR_ATOMIC_FETCH_AND_ADD": uint64(driver.OpFetchAdd),
	"IBV_WR_LOCAL_INV":            uint64(driver.OpLocalInvalidate),
	"IBV_WR_BIND_MW":              uint64(driver.OpBind),
	"IBV_WR_SEND_WITH_INV":        uint64(driver.OpSendInvalidate),
	"IBV_WR_ATOMIC_WRITE":         uint64(driver.OpAtomicWrite),

	"IBV_SEND_FENCE":     uint64(driver.Fence),
	"IBV_SEND_SIGNALED":  uint64(driver.Signaled),
	"IBV_SEND_SOLICITED": uint64(driver.Solicited),
	"IBV_SEND_INLINE":    uint64(driver.Inline),

	"IBV_WC_SUCCESS":            uint64(driver.Success),
	"IBV_WC_LOC_LEN_ERR":        uint64(driver.LocalLengthError),
	"IBV_WC_LOC_QP_OP_ERR":      uint64(driver.LocalQPOperationError),
	"IBV_WC_LOC_EEC_OP_ERR":     uint64(driver.LocalEECOperationError),
	"IBV_WC_LOC_PROT_ERR":       uint64(driver.LocalProtectionError),
	"IBV_WC_WR_FLUSH_ERR":       uint64(driver.Flushed),
	"IBV_WC_MW_BIND_ERR":        uint64(driver.WindowBindError),
	"IBV_WC_BAD_RESP_ERR":       uint64(driver.BadResponse),
	"IBV_WC_LOC_ACCESS_ERR":     uint64(driver.LocalAccessError),
	"IBV_WC_REM_INV_REQ_ERR":    uint64(driver.RemoteInvalidRequest),
	"IBV_WC_REM_ACCESS_ERR":     uint64(driver.RemoteAccessError),
	"IBV_WC_REM_OP_ERR":         uint64(driver.RemoteOperationError),
	"IBV_WC_RETRY_EXC_ERR":      uint64(driver.RetryExceeded),
	"IBV_WC_RNR_RETRY_EXC_ERR":  uint64(driver.RNRRetryExceeded),
	"IBV_WC_LOC_RDD_VIOL_ERR":   uint64(driver.LocalRDDViolation),
	"IBV_WC_REM_INV_RD_REQ_ERR": uint64(driver.RemoteInvalidRDRequest),
	"IBV_WC_REM_ABORT_ERR":      uint64(driver.RemoteAborted),
	"IBV_WC_INV_EECN_ERR":       uint64(driver.InvalidEECNumber),
	"IBV_WC_INV_EEC_STATE_ERR":  uint64(driver.InvalidEECState),
	"IBV_WC_FATAL_ERR":          uint64(driver.FatalError),
	"IBV_WC_RESP_TIMEOUT_ERR":   uint64(driver.ResponseTimeout),
	"IBV_WC_GENERAL_ERR":        uint64(driver.GeneralError),

	"IBV_WC_SEND":               uint64(driver.DoneSend),
	"IBV_WC_RDMA_WRITE":         uint64(driver.DoneWrite),
	"IBV_WC_RDMA_READ":          uint64(driver.DoneRead),
	"IBV_WC_COMP_SWAP":          uint64(driver.DoneCompareSwap),
	"IBV_WC_FETCH_ADD":          uint64(driver.DoneFetchAdd),
	"IBV_WC_BIND_MW":            uint64(driver.DoneBind),
	"IBV_WC_LOCAL_INV":          uint64(driver.DoneLocalInvalidate),
	"IBV_WC_ATOMIC_WRITE":       uint64(driver.DoneAtomicWrite),
	"IBV_WC_RECV":               uint64(driver.DoneRecv),
	"IBV_WC_RECV_RDMA_WITH_IMM": uint64(driver.DoneRecvWriteImm),
	"IBV_WC_GRH":                uint64(driver.HasGRH),
	"IBV_WC_WITH_IMM":           uint64(driver.HasImm),
	"IBV_WC_WITH_INV":           uint64(driver.HasInvalidated),

	"IBV_PORT_DOWN":         uint64(driver.PortDown),
	"IBV_PORT_INIT":         uint64(driver.PortInit),
	"IBV_PORT_ARMED":        uint64(driver.PortArmed),
	"IBV_PORT_ACTIVE":       uint64(driver.PortActive),
	"IBV_PORT_ACTIVE_DEFER": uint64(driver.PortActiveDefer),

	"IBV_EVENT_CQ_ERR":              uint64(driver.EventCQError),
	"IBV_EVENT_QP_FATAL":            uint64(driver.EventQPFatal),
	"IBV_EVENT_QP_REQ_ERR":          uint64(driver.EventQPRequestError),
	"IBV_EVENT_QP_ACCESS_ERR":       uint64(driver.EventQPAccessError),
	"IBV_EVENT_COMM_EST":            uint64(driver.EventCommEstablished),
	"IBV_EVENT_SQ_DRAINED":          uint64(driver.EventSQDrained),
	"IBV_EVENT_PATH_MIG":            uint64(driver.EventPathMigrated),
	"IBV_EVENT_PATH_MIG_ERR":        uint64(driver.EventPathMigrationError),
	"IBV_EVENT_DEVICE_FATAL":        uint64(driver.EventDeviceFatal),
	"IBV_EVENT_PORT_ACTIVE":         uint64(driver.EventPortActive),
	"IBV_EVENT_PORT_ERR":            uint64(driver.EventPortError),
	"IBV_EVENT_LID_CHANGE":          uint64(driver.EventLIDChange),
	"IBV_EVENT_PKEY_CHANGE":         uint64(driver.EventPKeyChange),
	"IBV_EVENT_SM_CHANGE":           uint64(driver.EventSMChange),
	"IBV_EVENT_SRQ_ERR":             uint64(driver.EventSRQError),
	"IBV_EVENT_SRQ_LIMIT_REACHED":   uint64(driver.EventSRQLimitReached),
	"IBV_EVENT_QP_LAST_WQE_REACHED": uint64(driver.EventQPLastWQEReached),
	"IBV_EVENT_CLIENT_REREGISTER":   uint64(driver.EventClientReregister),
	"IBV_EVENT_GID_CHANGE":          uint64(driver.EventGIDChange),

	"IBV_QPT_RC":         uint64(qpstate.RC),
	"IBV_QPT_UC":         uint64(qpstate.UC),
	"IBV_QPT_UD":         uint64(qpstate.UD),
	"IBV_QPT_RAW_PACKET": uint64(qpstate.RawPacket),
	"IBV_QPT_XRC_SEND":   uint64(qpstate.XRCSend),
	"IBV_QPT_XRC_RECV":   uint64(qpstate.XRCRecv),

	"IBV_QPS_RESET": uint64(qpstate.Reset),
	"IBV_QPS_INIT":  uint64(qpstate.Init),
	"IBV_QPS_RTR":   uint64(qpstate.RTR),
	"IBV_QPS_RTS":   uint64(qpstate.RTS),
	"IBV_QPS_SQD":   uint64(qpstate.SQD),
	"IBV_QPS_SQE":   uint64(qpstate.SQE),
	"IBV_QPS_ERR":   uint64(qpstate.Err),

	"IBV_MIG_MIGRATED": uint64(qpstate.Migrated),
	"IBV_MIG_REARM":    uint64(qpstate.Rearm),
	"IBV_MIG_ARMED":    uint64(qpstate.Armed),

	"IBV_ACCESS_LOCAL_WRITE":      uint64(qpstate.LocalWrite),
	"IBV_ACCESS_REMOTE_WRITE":     uint64(qpstate.RemoteWrite),
	"IBV_ACCESS_REMOTE_READ":      uint64(qpstate.RemoteRead),
	"IBV_ACCESS_REMOTE_ATOMIC":    uint64(qpstate.RemoteAtomic),
	"IBV_ACCESS_MW_BIND":          uint64(qpstate.WindowBind),
	"IBV_ACCESS_ZERO_BASED":       uint64(qpstate.ZeroBased),
	"IBV_ACCESS_ON_DEMAND":        uint64(qpstate.OnDemand),
	"IBV_ACCESS_HUGETLB":          uint64(qpstate.HugeTLB),
	"IBV_ACCESS_RELAXED_ORDERING": uint64(qpstate.RelaxedOrdering),

	"IBV_QP_STATE":               uint64(qpstate.MaskState),
	"IBV_QP_CUR_STATE":           uint64(qpstate.MaskCurrentState),
	"IBV_QP_EN_SQD_ASYNC_NOTIFY": uint64(qpstate.MaskSQDAsyncNotify),
	"IBV_QP_ACCESS_FLAGS":        uint64(qpstate.MaskAccess),
	"IBV_QP_PKEY_INDEX":          uint64(qpstate.MaskPKeyIndex),
	"IBV_QP_PORT":                uint64(qpstate.MaskPort),
	"IBV_QP_QKEY":                uint64(qpstate.MaskQKey),
	"IBV_QP_AV":                  uint64(qpstate.MaskAddressVector),
	"IBV_QP_PATH_MTU":            uint64(qpstate.MaskPathMTU),
	"IBV_QP_TIMEOUT":             uint64(qpstate.MaskTimeout),
	"IBV_QP_RETRY_CNT":           uint64(qpstate.MaskRetryCount),
	"IBV_QP_RNR_RETRY":           uint64(qpstate.MaskRNRRetry),
	"IBV_QP_RQ_PSN":              uint64(qpstate.MaskRQPSN),
	"IBV_QP_MAX_QP_RD_ATOMIC":    uint64(qpstate.MaskMaxReadAtomic),
	"IBV_QP_ALT_PATH":            uint64(qpstate.MaskAltPath),
	"IBV_QP_MIN_RNR_TIMER":       uint64(qpstate.MaskMinRNRTimer),
	"IBV_QP_SQ_PSN":              uint64(qpstate.MaskSQPSN),
	"IBV_QP_MAX_DEST_RD_ATOMIC":  uint64(qpstate.MaskMaxDestReadAtomic),
	"IBV_QP_PATH_MIG_STATE":      uint64(qpstate.MaskPathMigrationState),
	"IBV_QP_CAP":                 uint64(qpstate.MaskCapacity),
	"IBV_QP_DEST_QPN":            uint64(qpstate.MaskDestQPNum),
	"IBV_QP_RATE_LIMIT":          uint64(qpstate.MaskRateLimit),

	"IBV_MTU_256":  uint64(mtu.MTU256),
	"IBV_MTU_512":  uint64(mtu.MTU512),
	"IBV_MTU_1024": uint64(mtu.MTU1024),
	"IBV_MTU_2048": uint64(mtu.MTU2048),
	"IBV_MTU_4096": uint64(mtu.MTU4096),

	"IBV_GID_TYPE_IB":      uint64(gid.IB),
	"IBV_GID_TYPE_ROCE_V1": uint64(gid.RoCEv1),
	"IBV_GID_TYPE_ROCE_V2": uint64(gid.RoCEv2),

	"IBV_RATE_MAX":      uint64(ah.RateMax),
	"IBV_RATE_2_5_GBPS": uint64(ah.Rate2500Mbps),
	"IBV_RATE_5_GBPS":   uint64(ah.Rate5Gbps),
	"IBV_RATE_10_GBPS":  uint64(ah.Rate10Gbps),
	"IBV_RATE_14_GBPS":  uint64(ah.Rate14Gbps),
	"IBV_RATE_20_GBPS":  uint64(ah.Rate20Gbps),
	"IBV_RATE_25_GBPS":  uint64(ah.Rate25Gbps),
	"IBV_RATE_28_GBPS":  uint64(ah.Rate28Gbps),
	"IBV_RATE_30_GBPS":  uint64(ah.Rate30Gbps),
	"IBV_RATE_40_GBPS":  uint64(ah.Rate40Gbps),
	"IBV_RATE_50_GBPS":  uint64(ah.Rate50Gbps),
	"IBV_RATE_56_GBPS":  uint64(ah.Rate56Gbps),
	"IBV_RATE_60_GBPS":  uint64(ah.Rate60Gbps),
	"IBV_RATE_80_GBPS":  uint64(ah.Rate80Gbps),
	"IBV_RATE_100_GBPS": uint64(ah.Rate100Gbps),
	"IBV_RATE_112_GBPS": uint64(ah.Rate112Gbps),
	"IBV_RATE_120_GBPS": uint64(ah.Rate120Gbps),
	"IBV_RATE_168_GBPS": uint64(ah.Rate168Gbps),
	"IBV_RATE_200_GBPS": uint64(ah.Rate200Gbps),
	"IBV_RATE_300_GBPS": uint64(ah.Rate300Gbps),
	"IBV_RATE_400_GBPS": uint64(ah.Rate400Gbps),
	"IBV_RATE_600_GBPS": uint64(ah.Rate600Gbps),
}
