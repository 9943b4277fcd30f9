//go:build !amd64 && !arm64

package mlx5

import "unsafe"

// Supported reports whether the barriers exist for this processor.
const Supported = false

const unsupported = "mlx5: the direct path was chosen on a processor that it does not support"

func toDeviceBarrier()                                    { panic(unsupported) }
func fromDeviceBarrier()                                  { panic(unsupported) }
func writeRegister(unsafe.Pointer, uint64)                { panic(unsupported) }
func copyToRegister(_, _ unsafe.Pointer, _, _, _ uintptr) { panic(unsupported) }
