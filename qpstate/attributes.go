package qpstate

import (
	"fmt"
	"reflect"
	"strings"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
)

// Attributes holds a queue pair's attributes, as sent in a transition or returned by a query: struct
// ibv_qp_attr. Each field is explained at the [QueuePairAttribute] setter of the same name.
type Attributes struct {
	State              State          `json:"state"`
	CurrentState       State          `json:"current_state,omitzero"`
	SQDAsyncNotify     bool           `json:"sqd_async_notify,omitzero"`
	Access             Access         `json:"access,omitzero"`
	PKeyIndex          uint16         `json:"pkey_index,omitzero"`
	Port               uint8          `json:"port,omitzero"`
	QKey               QKey           `json:"qkey,omitzero"`
	AddressVector      ah.Address     `json:"address_vector,omitzero"`
	PathMTU            mtu.MTU        `json:"path_mtu,omitzero"`
	Timeout            Timeout        `json:"timeout,omitzero"`
	RetryCount         RetryCount     `json:"retry_count,omitzero"`
	RNRRetry           RNRRetry       `json:"rnr_retry,omitzero"`
	RQPSN              PSN            `json:"rq_psn,omitzero"`
	MaxReadAtomic      uint8          `json:"max_read_atomic,omitzero"`
	AltPath            AltPath        `json:"alt_path,omitzero"`
	MinRNRTimer        RNRTimer       `json:"min_rnr_timer,omitzero"`
	SQPSN              PSN            `json:"sq_psn,omitzero"`
	MaxDestReadAtomic  uint8          `json:"max_dest_read_atomic,omitzero"`
	PathMigrationState MigrationState `json:"path_migration_state,omitzero"`
	Capacity           Capacity       `json:"capacity,omitzero"`
	DestQPNum          QPNum          `json:"dest_qp_num,omitzero"`
	RateLimit          uint32         `json:"rate_limit,omitzero"`

	// Draining is set by a query in SQD while started sends are still finishing. It is never sent.
	Draining bool `json:"draining,omitzero"`
}

// Merge returns a with the attributes in mask taken from from.
func (a Attributes) Merge(from Attributes, mask Mask) Attributes {
	copyIfSet(mask&MaskState, &a.State, from.State)
	copyIfSet(mask&MaskCurrentState, &a.CurrentState, from.CurrentState)
	copyIfSet(mask&MaskSQDAsyncNotify, &a.SQDAsyncNotify, from.SQDAsyncNotify)
	copyIfSet(mask&MaskAccess, &a.Access, from.Access)
	copyIfSet(mask&MaskPKeyIndex, &a.PKeyIndex, from.PKeyIndex)
	copyIfSet(mask&MaskPort, &a.Port, from.Port)
	copyIfSet(mask&MaskQKey, &a.QKey, from.QKey)
	copyIfSet(mask&MaskAddressVector, &a.AddressVector, from.AddressVector)
	copyIfSet(mask&MaskPathMTU, &a.PathMTU, from.PathMTU)
	copyIfSet(mask&MaskTimeout, &a.Timeout, from.Timeout)
	copyIfSet(mask&MaskRetryCount, &a.RetryCount, from.RetryCount)
	copyIfSet(mask&MaskRNRRetry, &a.RNRRetry, from.RNRRetry)
	copyIfSet(mask&MaskRQPSN, &a.RQPSN, from.RQPSN)
	copyIfSet(mask&MaskMaxReadAtomic, &a.MaxReadAtomic, from.MaxReadAtomic)
	copyIfSet(mask&MaskAltPath, &a.AltPath, from.AltPath)
	copyIfSet(mask&MaskMinRNRTimer, &a.MinRNRTimer, from.MinRNRTimer)
	copyIfSet(mask&MaskSQPSN, &a.SQPSN, from.SQPSN)
	copyIfSet(mask&MaskMaxDestReadAtomic, &a.MaxDestReadAtomic, from.MaxDestReadAtomic)
	copyIfSet(mask&MaskPathMigrationState, &a.PathMigrationState, from.PathMigrationState)
	copyIfSet(mask&MaskCapacity, &a.Capacity, from.Capacity)
	copyIfSet(mask&MaskDestQPNum, &a.DestQPNum, from.DestQPNum)
	copyIfSet(mask&MaskRateLimit, &a.RateLimit, from.RateLimit)
	return a
}

func copyIfSet[T any](bit Mask, dst *T, value T) {
	if bit != 0 {
		*dst = value
	}
}

// Describe lists the attributes in mask with their values, such as "PKeyIndex=0, Port=1, QKey=0x7".
func (a Attributes) Describe(mask Mask) string {
	var parts []string
	fields := reflect.ValueOf(a)
	for bit := range (mask & MaskAll).Bits() {
		field := fields.FieldByName(bit.String()) // each field has the name of its mask bit
		format := "%v=%v"
		if field.Kind() == reflect.Struct {
			format = "%v={%v}"
		}
		parts = append(parts, fmt.Sprintf(format, bit, field.Interface()))
	}
	return strings.Join(parts, ", ")
}

// AltPath is the path that a connection migrates to when its first path fails.
type AltPath struct {
	Address   ah.Address `json:"address"`
	PKeyIndex uint16     `json:"pkey_index"`
	Port      uint8      `json:"port"`
	Timeout   Timeout    `json:"timeout"`
}

// String lists the fields of p.
func (p AltPath) String() string {
	return fmt.Sprintf("{%v} on port %d, P_Key index %d, timeout %v", p.Address, p.Port, p.PKeyIndex, p.Timeout)
}

// Capacity holds the sizes of a queue pair: struct ibv_qp_cap.
type Capacity struct {
	MaxSendWR     int `json:"max_send_wr"`     // work requests in the send queue
	MaxRecvWR     int `json:"max_recv_wr"`     // work requests in the receive queue
	MaxSendSGE    int `json:"max_send_sge"`    // buffers in one send
	MaxRecvSGE    int `json:"max_recv_sge"`    // buffers in one receive
	MaxInlineData int `json:"max_inline_data"` // bytes in one inline send
}

// String lists the sizes in c.
func (c Capacity) String() string {
	return fmt.Sprintf("%d sends of %d SGEs, %d receives of %d SGEs, %d bytes inline",
		c.MaxSendWR, c.MaxSendSGE, c.MaxRecvWR, c.MaxRecvSGE, c.MaxInlineData)
}
