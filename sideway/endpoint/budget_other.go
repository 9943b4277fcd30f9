//go:build !linux

package endpoint

func mayLockAnyAmount() bool { return false }
