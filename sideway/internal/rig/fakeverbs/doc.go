// Package fakeverbs runs the branches of the cgo core that neither Soft-RoCE nor libmlx5 reaches:
// those for irdma, bnxt_re, efa and mlx4, for an old libibverbs, for each way in which a provider
// reports a failure, and for a device that is removed.
//
// It is a C library (in lib) that stands in for libibverbs.so.1, and behaves as a test tells it to.
// It completes requests and moves no data. Its device, fake0, has one RoCE port. Its behaviours
// come from reading the providers' sources, so it proves nothing about them.
//
// [Load] builds it with gcc and loads it under the real library's name, so it must come
// before the first use of a device in the process. The product knows nothing of it.
//
// Only one goroutine at a time may use the queues of one CQ.
package fakeverbs
