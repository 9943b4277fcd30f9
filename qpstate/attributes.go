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
	take(mask&MaskState, &a.State, from.State)
	take(mask&MaskCurrentState, &a.CurrentState, from.CurrentState)
	take(mask&MaskSQDAsyncNotify, &a.SQDAsyncNotify, from.SQDAsyncNotify)
	take(mask&MaskAccess, &a.Access, from.Access)
	take(mask&MaskPKeyIndex, &a.PKeyIndex, from.PKeyIndex)
	take(mask&MaskPort, &a.Port, from.Port)
	take(mask&MaskQKey, &a.QKey, from.QKey)
	take(mask&MaskAddressVector, &a.AddressVector, from.AddressVector)
	take(mask&MaskPathMTU, &a.PathMTU, from.PathMTU)
	take(mask&MaskTimeout, &a.Timeout, from.Timeout)
	take(mask&MaskRetryCount, &a.RetryCount, from.RetryCount)
	take(mask&MaskRNRRetry, &a.RNRRetry, from.RNRRetry)
	take(mask&MaskRQPSN, &a.RQPSN, from.RQPSN)
	take(mask&MaskMaxReadAtomic, &a.MaxReadAtomic, from.MaxReadAtomic)
	take(mask&MaskAltPath, &a.AltPath, from.AltPath)
	take(mask&MaskMinRNRTimer, &a.MinRNRTimer, from.MinRNRTimer)
	take(mask&MaskSQPSN, &a.SQPSN, from.SQPSN)
	take(mask&MaskMaxDestReadAtomic, &a.MaxDestReadAtomic, from.MaxDestReadAtomic)
	take(mask&MaskPathMigrationState, &a.PathMigrationState, from.PathMigrationState)
	take(mask&MaskCapacity, &a.Capacity, from.Capacity)
	take(mask&MaskDestQPNum, &a.DestQPNum, from.DestQPNum)
	take(mask&MaskRateLimit, &a.RateLimit, from.RateLimit)
	return a
}

func take[T any](bit Mask, dst *T, value T) {
	if bit != 0 {
		*dst = value
	}
}

// Describe lists the attributes in mask with their values, such as "PKeyIndex=0, Port=1, QKey=0x7".
func (a Attributes) Describe(mask Mask) string {
	var parts []string
	fields := reflect.ValueOf(a)
	for bit := range (mask & MaskAll).Bits() {
		field, format := fields.FieldByName(bit.String()), "%v=%v"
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
