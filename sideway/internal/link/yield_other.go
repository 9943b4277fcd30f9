//go:build !linux

package link

// yieldThread leaves it to the system's scheduler.
func yieldThread() {}
