// Package soft is an RDMA device in pure Go: soft0, and the devices that package
// sidewaytest shapes. docs/soft-device.md says what it models.
//
// A QP is a requester, which cuts the requests on its send queue into packets, and a
// responder, which executes a packet and returns a reply. Within a process the goroutine
// that posts runs both, and a packet points into the sender's memory, so data is copied
// once. To another process the same packets and replies travel over a link. A packet that
// is dropped is always reported to its requester, so timers run only while something is wrong.
//
// Locks are taken in this order: a link's inMu; one send queue; one receive queue, of
// any QP; a window; then an SRQ, a CQ, a region, the node or a link's outMu. What would
// break the order waits in an aftermath.
package soft
