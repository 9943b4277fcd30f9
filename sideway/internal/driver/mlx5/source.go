package mlx5

import "unsafe"

// On mlx5, the objects of the cgo core implement the interfaces in this file, which say where their rings are.

// Device is a device that may have the direct path.
type Device interface {
	// CheckDirect says why the device's queues cannot have the direct path, or returns nil.
	CheckDirect() error
}

// CQSource is a CQ whose ring can be taken over.
type CQSource interface {
	// TakeRing makes the ring ours for good: libmlx5 can then neither poll, arm, clean nor resize the CQ.
	TakeRing() (CQLayout, error)
	// SwitchRing tells the NIC to go on in a new ring of so many entries, which InitRing has
	// prepared. It then calls move with that ring, while the former one is still there.
	SwitchRing(entries uint32, move func(ring unsafe.Pointer)) error
}

// QPSource is a QP whose rings can be taken over.
type QPSource interface {
	Rings() (QPLayout, error)
}

// SRQSource is an SRQ whose ring can be taken over, before anything is posted to it.
type SRQSource interface {
	Ring() (SRQLayout, error)
}

// AHSource is an address handle.
type AHSource interface {
	// AddressVector returns the address of its mlx5_wqe_av, or 0 on another device.
	AddressVector() uintptr
}

// CQLayout mirrors struct mlx5dv_cq.
type CQLayout struct {
	Ring      unsafe.Pointer
	Entries   uint32 // a power of two
	EntrySize uint32
	Record    *[2]uint32 // the doorbell record: the consumer index, and the arming request
	UAR       unsafe.Pointer
	Num       uint32
}

// Ring is a work queue's entries.
type Ring struct {
	Start   unsafe.Pointer
	Entries uint32 // a power of two
	Stride  uint32
}

// QPLayout mirrors struct mlx5dv_qp.
type QPLayout struct {
	Send, Recv Ring
	Record     *[2]uint32 // the doorbell record: the ends of the receive ring and of the send ring
	Register   unsafe.Pointer
	// RegisterSize is the size of each of the register's two halves, which are used in turn.
	RegisterSize uint32
	BlueFlame    BlueFlame
}

// BlueFlame says which lone requests are copied whole to the register.
type BlueFlame uint8

// The uses of BlueFlame.
const (
	// BlueFlameNever is for a register that other QPs share, under a lock inside libmlx5.
	BlueFlameNever BlueFlame = iota
	// BlueFlameInline is for requests with inline data only.
	BlueFlameInline
	// BlueFlameAlways is for every request that fits the register.
	BlueFlameAlways
)

// SRQLayout mirrors struct mlx5dv_srq.
type SRQLayout struct {
	Start      unsafe.Pointer
	Stride     uint32
	Head, Tail uint32
	Record     *uint32
}
