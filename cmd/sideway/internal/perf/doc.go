// Package perf measures bandwidth and latency between a client and a server.
//
// Each of the two is a Side, and runs one test at a time. A control connection (control.go) keeps
// them in step, and tells each when the other has failed or died. A run goes as follows:
//
//  1. The client sends a Plan. Both sides check it, and agree on the sizes (side.go).
//  2. For each size, both sides open a fresh workload and connect it to the peer's (measure.go).
//  3. They run a short round to warm up, and then the timed round (meter.go). In a round the
//     initiator, which is the client, posts requests, and the responder answers them.
//  4. After each round, the side on which the data landed checks it (pattern.go).
//
// There are three kinds of workload: on queue pairs (verbs*.go), on a connection of package rsocket
// or endpoint (connection.go), and on package transfer (transfer.go).
package perf
