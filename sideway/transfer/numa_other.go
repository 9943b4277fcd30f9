//go:build !linux

package transfer

func numaNodeOf([]byte) int { return -1 }
