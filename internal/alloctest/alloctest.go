// Package alloctest checks that a data path allocates nothing.
package alloctest

import "testing"

// RequireNone runs f that many times, and fails the test if it allocates. Under -asan it skips the
// test instead, after the runs: there the compiler moves to the heap whatever becomes an unsafe.Pointer.
func RequireNone(t testing.TB, runs int, f func()) {
	t.Helper()
	RequireZero(t, testing.AllocsPerRun(runs, f))
}

// RequireZero is RequireNone for a test that counts the allocations of a run itself.
func RequireZero(t testing.TB, allocations float64) {
	t.Helper()
	switch {
	case allocations == 0:
	case sanitized:
		t.Skip("allocations cannot be counted under -asan")
	default:
		t.Fatalf("each run allocates %v times, and must not allocate", allocations)
	}
}
