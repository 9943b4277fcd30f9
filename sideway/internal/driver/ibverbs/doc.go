// Package ibverbs is the cgo core. It implements package driver on libibverbs and librdmacm.
//
// It needs no RDMA headers or libraries to build. It declares the part of the ABI that
// it uses (abi.h), and opens the libraries by name on first use. The core exists on 64-bit
// little-endian Linux with cgo; elsewhere [List] and [Opener] say why there is no device.
//
//   - A control call is a Go method in the file of its object, such as qp.go. It calls a wrapper in
//     verbs.c, which calls the library through a table that library.go has filled.
//   - A post or a poll crosses into C once, from datapath.go to datapath.c. The descriptors that Go
//     wrote are linked in place, and the provider writes into the caller's completions.
//   - Nothing waits in C. A goroutine for each event descriptor parks in Go's poller (watch.go),
//     and passes the events to their objects' callbacks (events.go).
//   - providers.go lists the devices, and diagnose.go explains why one is missing.
//   - cm_channel.go and cm_id.go are the connection manager, and cm_sort.c corrects a fault of librdmacm.
//
// A new verb needs its declaration in abi.h, its symbol in library.go, and a wrapper in verbs.c.
// A new QP attribute needs a line in each of the two conversions of attributes.go.
package ibverbs
