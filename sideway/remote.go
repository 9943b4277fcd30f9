package sideway

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"math"
)

// RemoteBuffer is a range of a peer's memory: address, length and key. Its owner gets
// it from MR.Remote or MW.Remote, and sends it as JSON or in binary. A wrong range is
// refused when its batch is posted. The zero RemoteBuffer serves writes without data.
type RemoteBuffer struct {
	addr   uint64
	length int // -1 for a wrong range, so that no request fits
	key    RKey
}

// RemoteBufferSize is the length of a RemoteBuffer's binary form: address (8 bytes),
// length (8) and key (4), big-endian.
const RemoteBufferSize = 20

var errRemoteRange = errors.New("the remote range lies outside the buffer that it was cut from, or outside the address space; check its offset and length")

// NewRemoteBuffer names a peer's memory by the three numbers that the peer sent.
func NewRemoteBuffer(addr uint64, length int, key RKey) RemoteBuffer {
	if length < 0 || uint64(length) > math.MaxUint64-addr {
		length = -1
	}
	return RemoteBuffer{addr, length, key}
}

// Range returns length bytes of the buffer, from offset on.
func (r RemoteBuffer) Range(offset, length int) RemoteBuffer {
	// For a range that does not fit, the OR makes the length -1.
	return RemoteBuffer{r.addr + uint64(offset), length | outside(offset, length, r.length), r.key}
}

// Addr returns the address by which its owner's device knows the buffer.
func (r RemoteBuffer) Addr() uint64 { return r.addr }

// Len returns the buffer's size in bytes; 0 for a wrong range.
func (r RemoteBuffer) Len() int { return max(r.length, 0) }

// Key returns the remote key.
func (r RemoteBuffer) Key() RKey { return r.key }

// Err reports a wrong range.
func (r RemoteBuffer) Err() error {
	if r.length < 0 {
		return errRemoteRange
	}
	return nil
}

func (r RemoteBuffer) String() string {
	if r.length < 0 {
		return "wrong remote range"
	}
	return fmt.Sprintf("%d bytes at %#x, key %#x", r.length, r.addr, uint32(r.key))
}

type remoteJSON struct {
	Addr *uint64 `json:"addr"`
	Len  *uint64 `json:"len"`
	Key  *RKey   `json:"rkey"`
}

// MarshalJSON gives {"addr":4096,"len":64,"rkey":7}.
func (r RemoteBuffer) MarshalJSON() ([]byte, error) {
	if err := r.Err(); err != nil {
		return nil, err
	}
	return json.Marshal(remoteJSON{&r.addr, new(uint64(r.length)), &r.key})
}

// UnmarshalJSON reads the form of MarshalJSON, and needs all three fields.
func (r *RemoteBuffer) UnmarshalJSON(data []byte) error {
	var fields *remoteJSON
	err := json.Unmarshal(data, &fields)
	if err != nil || fields == nil {
		return err
	}
	if fields.Addr == nil || fields.Len == nil || fields.Key == nil {
		return errors.New("sideway: a remote buffer needs the fields addr, len and rkey")
	}
	return r.set(*fields.Addr, *fields.Len, *fields.Key)
}

// AppendBinary appends the RemoteBufferSize bytes of the binary form.
func (r RemoteBuffer) AppendBinary(p []byte) ([]byte, error) {
	if err := r.Err(); err != nil {
		return p, err
	}
	p = binary.BigEndian.AppendUint64(p, r.addr)
	p = binary.BigEndian.AppendUint64(p, uint64(r.length))
	return binary.BigEndian.AppendUint32(p, uint32(r.key)), nil
}

// MarshalBinary gives the binary form.
func (r RemoteBuffer) MarshalBinary() ([]byte, error) { return r.AppendBinary(nil) }

// UnmarshalBinary reads the binary form.
func (r *RemoteBuffer) UnmarshalBinary(p []byte) error {
	if len(p) != RemoteBufferSize {
		return fmt.Errorf("sideway: a remote buffer takes %d bytes, not %d", RemoteBufferSize, len(p))
	}
	return r.set(binary.BigEndian.Uint64(p), binary.BigEndian.Uint64(p[8:]), RKey(binary.BigEndian.Uint32(p[16:])))
}

func (r *RemoteBuffer) set(addr, length uint64, key RKey) error {
	read := NewRemoteBuffer(addr, int(length), key)
	if length > math.MaxInt || read.Err() != nil {
		return fmt.Errorf("sideway: a remote buffer of %d bytes at %#x does not fit the address space", length, addr)
	}
	*r = read
	return nil
}
