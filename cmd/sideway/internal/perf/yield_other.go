//go:build !linux

package perf

import "runtime"

// yieldProcessor lets another goroutine run; the system's scheduler sees to other processes.
func yieldProcessor() { runtime.Gosched() }
