//go:build asan

package alloctest

const sanitized = true
