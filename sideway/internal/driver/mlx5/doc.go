// Package mlx5 is the direct data path: it writes the work queues of a ConnectX NIC and reads
// its completion queues from Go, with no call into C. libmlx5 still makes, changes and destroys
// the queues, and tells where their rings are.
//
// A post has three steps, as in libmlx5:
//
//  1. It writes a work queue entry (WQE) into the ring for each request.
//  2. It writes the new end of the ring into the doorbell record, which is in host memory.
//  3. For sends, it writes to a register of the NIC: the first 8 bytes of the last WQE or, for
//     a lone small request, the whole WQE. The latter is called BlueFlame, and saves the NIC a fetch.
//
// A poll reads completion queue entries (CQEs) while their owner bit says that they are new,
// and then writes the CQ's own doorbell record. barrier.go explains the memory barriers
// between these steps.
//
// The files are:
//
//   - source.go: what the cgo core tells us about libmlx5's objects.
//   - format.go and segment.go: the layouts of WQEs and CQEs.
//   - send.go, window.go and recv.go: posting.
//   - poll.go: polling. cq.go: arming, purging and resizing a CQ.
//
// The rules of package driver hold: every request has been checked, posts to one queue come
// one at a time, and so do all calls on one CQ. A post may run beside a poll.
package mlx5
