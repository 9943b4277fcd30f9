// Package sidewaytest helps to test code that uses RDMA, on a machine that has none.
//
// [Pair] gives two connected queue pairs, and [Open] a device. Both use the software
// device unless $SIDEWAY_DEVICE names another, so the same tests run on Soft-RoCE with
// `go test -exec rxevm`, and on a NIC.
//
// [NewDevice] makes a software device of any [Shape], on which a test can cause what
// is hard to cause on a real one: a call that fails, a link that goes down, a host
// that dies, a device that is slow. [CheckLeaks] finds objects that were never closed.
//
// Functions that take a testing.TB fail the test when they cannot do their job, so call
// them from the test's own goroutine. What they make is closed when the test ends. The
// other methods of a [Device] may be called concurrently.
package sidewaytest
