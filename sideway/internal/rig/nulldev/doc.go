// Package nulldev is a device for measuring and testing the cgo core. It is a C library
// (in lib) that stands in for libibverbs.so.1, does a provider's CPU work for each request,
// and moves no data. Its device, null0, has one RoCE port.
//
// [Load] builds it with gcc and loads it under the real library's name, so it must come
// before the first use of a device in the process. The product knows nothing of it.
//
// Only one goroutine at a time may post to the QPs of one CQ, or wait on it.
//
// The package also holds what the benchmarks compare with: the same loops in C, and a plain
// binding that makes one cgo call for each request.
package nulldev
