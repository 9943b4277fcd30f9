//go:build !race

package soft

// copyToTarget is copy, into memory that a peer's write names.
func copyToTarget(target, src []byte) { copy(target, src) }

// copyFromTarget is copy, out of memory that a peer's read names.
func copyFromTarget(dst, target []byte) { copy(dst, target) }
