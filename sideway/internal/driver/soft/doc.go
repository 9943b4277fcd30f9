// Package soft is an RDMA device in pure Go: soft0, and the devices that package sidewaytest
// makes. docs/soft-device.md says what it models.
//
// A QP has two halves. Its requester cuts the requests of the send queue into packets. Its
// responder executes the peer's packets, and returns a reply to each. Within a process the
// goroutine that posts runs both, and a packet points into the sender's memory, so data is copied
// once. To another process the same packets and replies travel over a link in shared memory.
//
//	A send             post.go, requester.go, responder.go, completer.go, cq.go
//	Other processes    node.go, link.go, link_polling.go, ring.go
//	A connection       cm.go, which lists the other cm_*.go
//	Kinds of device    shape.go, profile.go, iwarp.go
//	Aids for tests     faults.go, wire.go, strict.go
//
// Locks are taken in this order:
//
//  1. the lock of the connection manager's node
//  2. the inMu of a link
//  3. the lock of one send queue
//  4. the lock of one receive queue, of any QP
//  5. the lock of a window
//  6. the lock of an SRQ, a CQ, a region or the node, or the outMu of a link
//
// Work that would break this order is put in a deferredWork, and runs when the locks are released.
package soft
