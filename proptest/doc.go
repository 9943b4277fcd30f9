// Package proptest holds the property tests. They use the public API only, and it has no code of its own.
//
// The tests are seeded, so a run is repeatable. To search further, raise the count and let the seed vary:
//
//	go test ./proptest -rapid.checks=100000 -rapid.seed=0
//
// A failure prints its smallest case and the seed that repeats it. The tests that use a device take
// their counts from -walks and -programs; docs/property-tests.md describes them.
package proptest
