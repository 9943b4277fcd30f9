package perf

import "golang.org/x/sys/unix"

// yieldProcessor lets another thread run, if one waits for this processor.
func yieldProcessor() { unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
