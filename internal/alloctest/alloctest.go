// Package alloctest checks that a data path allocates nothing.
package alloctest

import "testing"

// RequireNone runs f that many times, and fails the test if it allocates. Under -asan it skips the
// test instead, after the runs: there the compiler moves to the heap whatever becomes an unsafe.Pointer.
func RequireNone(t testing.TB, runs int, f func()) {
	t.Helper()
	allocations := testing.AllocsPerRun(runs, f)
	switch {
	case allocations == 0:
	case sanitized:
		t.Skip("allocations cannot be counted under -asan")
	default:
		t.Fatalf("each run allocates %v times, and must not allocate", allocations)
	}
}
