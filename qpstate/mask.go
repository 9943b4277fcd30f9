package qpstate

import (
	"iter"

	"github.com/rdma/rdma/internal/spell"
)

// Mask is a set of attributes, with the values of enum ibv_qp_attr_mask.
type Mask uint32

// One bit for each setter of [QueuePairAttribute], under its name.
const (
	MaskState              Mask = 1 << 0
	MaskCurrentState       Mask = 1 << 1
	MaskSQDAsyncNotify     Mask = 1 << 2
	MaskAccess             Mask = 1 << 3
	MaskPKeyIndex          Mask = 1 << 4
	MaskPort               Mask = 1 << 5
	MaskQKey               Mask = 1 << 6
	MaskAddressVector      Mask = 1 << 7
	MaskPathMTU            Mask = 1 << 8
	MaskTimeout            Mask = 1 << 9
	MaskRetryCount         Mask = 1 << 10
	MaskRNRRetry           Mask = 1 << 11
	MaskRQPSN              Mask = 1 << 12
	MaskMaxReadAtomic      Mask = 1 << 13
	MaskAltPath            Mask = 1 << 14
	MaskMinRNRTimer        Mask = 1 << 15
	MaskSQPSN              Mask = 1 << 16
	MaskMaxDestReadAtomic  Mask = 1 << 17
	MaskPathMigrationState Mask = 1 << 18
	MaskCapacity           Mask = 1 << 19
	MaskDestQPNum          Mask = 1 << 20
	MaskRateLimit          Mask = 1 << 25

	// MaskAll has every attribute.
	MaskAll = MaskDestQPNum<<1 - 1 | MaskRateLimit
)

var maskNames = spell.Names[Mask]{
	Package: "qpstate", Type: "Mask", Prefixes: []string{"IBV_QP_", "IB_QP_", "Mask"},
	Values: []spell.Name[Mask]{
		{Value: MaskState, Text: "State", C: "STATE"},
		{Value: MaskCurrentState, Text: "CurrentState", C: "CUR_STATE"},
		{Value: MaskSQDAsyncNotify, Text: "SQDAsyncNotify", C: "EN_SQD_ASYNC_NOTIFY"},
		{Value: MaskAccess, Text: "Access", C: "ACCESS_FLAGS"},
		{Value: MaskPKeyIndex, Text: "PKeyIndex", C: "PKEY_INDEX"},
		{Value: MaskPort, Text: "Port", C: "PORT"},
		{Value: MaskQKey, Text: "QKey", C: "QKEY"},
		{Value: MaskAddressVector, Text: "AddressVector", C: "AV"},
		{Value: MaskPathMTU, Text: "PathMTU", C: "PATH_MTU"},
		{Value: MaskTimeout, Text: "Timeout", C: "TIMEOUT"},
		{Value: MaskRetryCount, Text: "RetryCount", C: "RETRY_CNT"},
		{Value: MaskRNRRetry, Text: "RNRRetry", C: "RNR_RETRY"},
		{Value: MaskRQPSN, Text: "RQPSN", C: "RQ_PSN"},
		{Value: MaskMaxReadAtomic, Text: "MaxReadAtomic", C: "MAX_QP_RD_ATOMIC"},
		{Value: MaskAltPath, Text: "AltPath", C: "ALT_PATH"},
		{Value: MaskMinRNRTimer, Text: "MinRNRTimer", C: "MIN_RNR_TIMER"},
		{Value: MaskSQPSN, Text: "SQPSN", C: "SQ_PSN"},
		{Value: MaskMaxDestReadAtomic, Text: "MaxDestReadAtomic", C: "MAX_DEST_RD_ATOMIC"},
		{Value: MaskPathMigrationState, Text: "PathMigrationState", C: "PATH_MIG_STATE"},
		{Value: MaskCapacity, Text: "Capacity", C: "CAP"},
		{Value: MaskDestQPNum, Text: "DestQPNum", C: "DEST_QPN"},
		{Value: MaskRateLimit, Text: "RateLimit", C: "RATE_LIMIT"},
	},
}

// ParseMask reads setter names, C names and numbers, in any letter case, joined by "|", "," or spaces:
// "State|Port", "IBV_QP_STATE | IBV_QP_PORT", "0x21" or "33". A number may hold bits that name no
// attribute; [Check] reports those.
func ParseMask(text string) (Mask, error) { return maskNames.ParseBits(text) }

// Has reports whether m holds every attribute in attrs.
func (m Mask) Has(attrs Mask) bool { return m&attrs == attrs }

// Bits yields each bit of m on its own, lowest first.
func (m Mask) Bits() iter.Seq[Mask] {
	return func(yield func(Mask) bool) {
		for rest := m; rest != 0; rest &= rest - 1 {
			if !yield(rest & -rest) {
				return
			}
		}
	}
}

// String returns the names of the setters, such as "State|Port", or "0".
func (m Mask) String() string { return maskNames.Bits(m) }

// CString returns m as C source, such as "IBV_QP_STATE|IBV_QP_PORT".
func (m Mask) CString() string { return maskNames.CBits(m) }

// MarshalText gives the form of [Mask.String].
func (m Mask) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText accepts what [ParseMask] does.
func (m *Mask) UnmarshalText(text []byte) error { return spell.Store(m, ParseMask, text) }

// UnmarshalJSON accepts names or a number.
func (m *Mask) UnmarshalJSON(data []byte) error { return spell.FromJSON(m, data) }
