// Package ibverbs is the cgo core: package driver's contract on libibverbs and librdmacm.
//
// It needs no RDMA headers or libraries to build. It declares the part of the ABI that
// it uses (abi.h), and opens the libraries by name on first use. The core exists on 64-bit
// little-endian Linux with cgo; elsewhere [List] and [Opener] say why there is no device.
//
// Nothing waits in C: a goroutine for each event descriptor parks in Go's poller. A post
// or a poll crosses into C once, where the descriptors that Go wrote are linked in place
// and the provider writes into the caller's completions.
package ibverbs
