package link

import "golang.org/x/sys/unix"

// yieldThread lets another thread run, if one waits for this processor.
func yieldThread() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
