//go:build amd64 || arm64

package mlx5

import "unsafe"

// Supported reports whether the barriers exist for this processor.
const Supported = true

// writeRegister mirrors mmio_wc_start, mmio_write64_be and mmio_flush_writes. It writes the
// bytes of value as they lie in memory.
//
//go:noescape
func writeRegister(register unsafe.Pointer, value uint64)

// copyToRegister mirrors mmio_wc_start, mmio_memcpy_x64 and mmio_flush_writes. It copies at least
// one block, from an offset in a ring whose size in bytes is mask+1, and wraps around its end.
//
//go:noescape
func copyToRegister(register, ring unsafe.Pointer, offset, mask, blocks uintptr)
