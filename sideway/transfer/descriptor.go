package transfer

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
)

// Descriptor names a region to peers, whichever NICs they reach it by. It is a small, comparable
// value. Send it in binary, or as text, which JSON uses too.
type Descriptor struct {
	agent, region id
	length        int
}

// DescriptorSize is the length of a Descriptor's binary form. The text form is that in hexadecimal.
const DescriptorSize = 24

// Len returns the size of the region in bytes.
func (d Descriptor) Len() int { return d.length }

// String returns the text form.
func (d Descriptor) String() string { return hex.EncodeToString(d.binary()) }

func (d Descriptor) binary() []byte {
	p := binary.BigEndian.AppendUint64(nil, uint64(d.agent))
	p = binary.BigEndian.AppendUint64(p, uint64(d.region))
	return binary.BigEndian.AppendUint64(p, uint64(d.length))
}

// MarshalBinary gives the binary form.
func (d Descriptor) MarshalBinary() ([]byte, error) { return d.binary(), nil }

// MarshalText gives the text form.
func (d Descriptor) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// UnmarshalBinary reads the binary form.
func (d *Descriptor) UnmarshalBinary(p []byte) error {
	if len(p) != DescriptorSize {
		return fmt.Errorf("transfer: a descriptor takes %d bytes, not %d", DescriptorSize, len(p))
	}
	length := binary.BigEndian.Uint64(p[16:])
	if length > math.MaxInt {
		return fmt.Errorf("transfer: a descriptor of %d bytes does not fit the address space", length)
	}
	*d = Descriptor{id(binary.BigEndian.Uint64(p)), id(binary.BigEndian.Uint64(p[8:])), int(length)}
	return nil
}

// UnmarshalText reads the text form, and ignores space around it.
func (d *Descriptor) UnmarshalText(text []byte) error {
	p, err := hex.AppendDecode(nil, bytes.TrimSpace(text))
	if err != nil || len(p) != DescriptorSize {
		return fmt.Errorf("transfer: %.64q is no descriptor, which has %d hexadecimal digits", text, 2*DescriptorSize)
	}
	return d.UnmarshalBinary(p)
}
