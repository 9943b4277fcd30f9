package endpoint

import "golang.org/x/sys/unix"

// mayLockAnyAmount reports whether the process has the capability that lifts the locked-memory limit.
func mayLockAnyAmount() bool {
	var capabilities [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0])
	return err == nil && capabilities[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0
}
