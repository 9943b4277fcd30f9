// Package sideway is RDMA verbs for Go: devices, memory, completion queues and queue
// pairs, with mistakes caught by the compiler or by Build rather than by the kernel.
//
// # Where to start
//
// Most programs need these types, in this order:
//
//   - [Device], from [Open], and its [PD].
//   - [MR], which is registered memory, and [Buffer], a range of it.
//   - [CQ], from [Device.CQBuilder].
//   - A queue pair, from [PD.QPBuilder]: an [RCReset] that becomes an [RCRTS], or a dynamic [QP].
//   - [RCBatch] and [RecvBatch], to post requests, and [Completion], to learn how each one ended.
//
// The other types that begin with RC, UC or UD are the same for other states and transports. What
// all handles can do is described once, at [Handle]. For messages or a net.Conn with no queues to
// manage, see packages endpoint and rsocket instead.
//
// # The model
//
// [Open] a [Device]. A [PD] groups what may be used together: memory regions ([MR]) and
// queue pairs. A queue pair takes requests in batches, and reports each one's end as a
// [Completion] on a [CQ], from which [CQ.Poll] or [CQ.Wait] takes it.
//
// A queue pair must be brought from RESET through INIT and RTR to RTS. There are three ways:
//
//   - Typed: [QPBuilder.BuildRC] gives an [RCReset], whose ToInit gives an [RCInit], and so on.
//     Each handle has only the methods that are legal in its state, and each step from package
//     qpstate compiles only with all its required attributes.
//   - Dynamic: [QPBuilder.Build] gives a [QP], whose [QP.Modify] checks the same at run time.
//   - With defaults: [QP.Prepare] gives an address to send to the peer, and [QP.Connect] takes
//     the peer's. Packages cm and connecter do the sending too.
//
// # Memory
//
// Requests name a [Buffer], which is a range of an MR, and perhaps a [RemoteBuffer]. Both
// are bounds-checked before anything is posted. From Post until its completion, a buffer is
// the device's: a context that ends does not give it back, but [QP.Drain] and [QP.Close] do.
//
// # Lifetime and concurrency
//
// A batch belongs to one goroutine at a time, and builders and handles are values. Everything
// else may be used concurrently, Close included. Closing a device or PD closes what it holds;
// a closed object answers its callers and waiters with [ErrClosed]; a second Close does nothing.
// Nothing is released by the garbage collector.
//
// Close on a nil pointer does nothing, and control calls refuse one. Accessors and the data
// path, such as [MR.Bytes] and [CQ.Poll], do not check for it.
//
// # Errors
//
// A [*RefusedError] never reached the device. A [*DriverError] did, and unwraps to its errno.
// A [*PostError] says how much of a batch was posted. A [*CompletionError] is a request that
// failed later. Each says its likely cause and remedy; %+v adds the stack of a control call.
//
// # Without hardware
//
// The device named [SoftDevice] is built in, and works on any system. Package sidewaytest
// makes more of them, in any shape and with faults on demand.
//
// # Reading the source
//
// Each of these files opens with its stages and its locking rules: send.go, recv.go and poll.go
// for the data path, qp_modify.go and connect.go for setting a QP up, and object.go for Close.
// docs/architecture.md is the map of the whole module.
package sideway
