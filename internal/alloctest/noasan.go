//go:build !asan

package alloctest

const sanitized = false
