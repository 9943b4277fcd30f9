package sidewaytest

import "github.com/rdma/rdma/sideway/internal/driver/soft"

// Profile names a NIC whose limits, rounding and refusals a software device takes on. They follow the source
// of its provider and kernel driver. docs/soft-device.md lists them.
type Profile string

// The profiles.
const (
	ConnectX           = Profile(soft.ConnectX)           // NVIDIA's, on RoCE
	ConnectXInfiniBand = Profile(soft.ConnectXInfiniBand) // with a limited P_Key at index 0
	E810               = Profile(soft.E810)               // Intel's, on RoCE
	Broadcom           = Profile(soft.Broadcom)
	EFA                = Profile(soft.EFA)  // Amazon's; it has only UD
	MANA               = Profile(soft.MANA) // Azure's; it has only RC
	// IWARP is the kernel's Soft-iWARP. Its queue pairs connect only through package cm.
	IWARP = Profile(soft.IWARP)
)

// ProfileEnv names the environment variable that gives a profile to soft0, and to each
// device that NewDevice makes from the zero Shape. It runs a whole suite on that profile.
const ProfileEnv = soft.ProfileVariable

// Profiles lists all profiles, for a test that runs on each.
func Profiles() []Profile {
	var all []Profile
	for _, profile := range soft.Profiles() {
		all = append(all, Profile(profile))
	}
	return all
}
