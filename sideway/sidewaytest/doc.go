// Package sidewaytest helps to test code that uses RDMA, on a machine that has none.
//
// [Pair] gives two connected queue pairs, and [IDPair], [StreamPair] and [EndpointPair] do
// the same for the layers above. They use the device of [Open]: the software device, unless
// $SIDEWAY_DEVICE names another. So the same tests run on Soft-RoCE and on a NIC.
//
// The software devices of this package are as strict as the specification allows:
//
//   - A buffer that is changed between its post and the poll of its completion fails the
//     test, which says where it was posted.
//   - What a receive, read or atomic brings looks wrong until its completion is polled.
//   - A request takes a slot of its queue until its completion, or a later one, is polled.
//   - Closing or resetting a queue pair drops the completions that were not polled.
//
// [NewDevice] makes a software device of any [Shape], or with the [Profile] of a NIC. On it
// a test can cause what is hard to cause on a real one: a call that fails, a link that goes
// down, a host that dies, loss, delay, a slow port. [CheckLeaks] finds objects that were
// never closed.
//
// Functions that take a testing.TB fail the test when they cannot do their job, so call
// them from the test's own goroutine. What they make is closed when the test ends. The
// other methods of a [Device] may be called concurrently.
package sidewaytest
