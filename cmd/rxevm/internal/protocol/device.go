package protocol

import "strings"

// Device is the guest's one RDMA device, by its name there.
type Device string

// The devices that a guest can have.
const (
	SoftRoCE  Device = "rxe0"
	SoftIWARP Device = "siw0"
)

// Driver returns the name that the device's driver has in rdma(8) and in rdma-core.
func (d Device) Driver() string { return strings.TrimSuffix(string(d), "0") }
