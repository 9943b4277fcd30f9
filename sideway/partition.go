package sideway

import (
	"fmt"
	"slices"
)

// PKey is a partition key. Its top bit marks full membership. Two limited members of a
// partition cannot reach each other.
type PKey uint16

const fullMember PKey = 0x8000

// partition returns the key without its membership bit. That is 0 for an empty slot.
func (k PKey) partition() PKey { return k &^ fullMember }

func (k PKey) isFull() bool { return k&fullMember != 0 && k.partition() != 0 }

// QueryPKeys returns a port's partition keys. A QP's PKeyIndex is an index into them.
func (d *Device) QueryPKeys(port uint8) ([]PKey, error) {
	const op = "query P_Keys"
	if err := d.enterPort(op, port); err != nil {
		return nil, err
	}
	defer d.obj.leave()
	attrs, err := d.QueryPort(port)
	if err != nil {
		return nil, err
	}
	keys := make([]PKey, attrs.PKeyTableLen)
	for i := range keys {
		key, err := d.drv.QueryPKey(port, i)
		if err != nil {
			return nil, d.failed(op, err, fmt.Sprintf("port %d, index %d", port, i), nil)
		}
		keys[i] = PKey(key)
	}
	return keys, nil
}

// defaultPKeyIndex returns 0, unless the port is only a limited member of the partition in that slot. It
// then prefers a slot with full membership of the same partition, and else of any. The caller has entered
// the device.
func (d *Device) defaultPKeyIndex(port *PortAttributes) uint16 {
	if port.LinkLayer != InfiniBand {
		return 0
	}
	first, err := d.drv.QueryPKey(port.Num, 0)
	if err != nil || PKey(first).isFull() {
		return 0
	}
	keys, _ := d.QueryPKeys(port.Num) // a table that cannot be read leaves index 0
	index := slices.Index(keys, PKey(first)|fullMember)
	if index < 0 || !keys[index].isFull() {
		index = slices.IndexFunc(keys, PKey.isFull)
	}
	return uint16(max(index, 0))
}

// choosePKeyIndex returns the index that the options ask for.
func (d *Device) choosePKeyIndex(port *portFacts, opts *ConnectOptions) (uint16, error) {
	switch {
	case opts.PKey != 0 && opts.PKeyIndex != 0:
		return 0, fmt.Errorf("both PKey (%#04x) and PKeyIndex (%d) are set; set only one", uint16(opts.PKey), opts.PKeyIndex)
	case opts.PKeyIndex != 0:
		return opts.PKeyIndex, nil
	case opts.PKey == 0:
		return port.defaultPKeyIndex, nil
	}
	keys, err := d.QueryPKeys(port.Num)
	if err != nil {
		return 0, err
	}
	for _, key := range []PKey{opts.PKey | fullMember, opts.PKey.partition()} {
		index := slices.Index(keys, key)
		if index >= 0 && key.partition() != 0 {
			return uint16(index), nil
		}
	}
	keys = slices.DeleteFunc(keys, func(k PKey) bool { return k.partition() == 0 })
	return 0, fmt.Errorf("port %d is not in partition %#04x; use one of %#04x, or have the subnet manager add it", port.Num, uint16(opts.PKey), keys)
}
