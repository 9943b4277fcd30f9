// Package endpoint carries messages of any size, and one-sided reads and writes, over an RDMA
// connection, with no queue to manage and no receive to post in progress.
//
// Start from [Dial] or [Listen], which lead to an [Endpoint]; a zero [Config] works. [Op] and
// [CompletionQueue] are for keeping many operations in flight, and most programs need no other type.
//
// # Messages
//
// [Dial] and [Listener.Accept] give a connected [Endpoint]:
//
//	ep, err := endpoint.Dial(ctx, "192.0.2.1:7471")
//	defer ep.Close()
//	err = ep.Send(ctx, request)
//	n, err := ep.Recv(ctx, reply)
//
// Messages keep their bounds and their order. One of up to Config.EagerLimit bytes is copied:
// Send returns at once, and the peer keeps it until it is received. For a larger one Send waits
// until the peer has received it. Any []byte will do, however little memory the process may lock.
// [Endpoint.SendParts] sends a header and a body as one message.
//
// # One-sided reads and writes
//
// [Endpoint.Export] opens memory to the peer, which can reach no other. Send it the region's
// Remote, and it can [Endpoint.Read] and [Endpoint.Write] there without this program's help.
// [Endpoint.Grant] does the same cheaply for a part of registered memory and a short while.
//
// # Operations
//
// An [Op] describes anything that an endpoint does, on ordinary or registered memory: [Send],
// [Recv], [Read], [Write], and for many scattered blocks [ReadBlocks] and [WriteBlocks].
// [Endpoint.Do] runs one and waits. [Endpoint.Post] starts one, which then ends exactly once, on
// a [CompletionQueue] or a [Counter]. Either way its memory is the caller's again when it has
// ended, even if it was canceled.
//
// # Step by step
//
// [Config.Resolve] and [Listener.Next] give an endpoint that is not connected yet. It can be given
// queues and counters with [Endpoint.Bind]; after [Endpoint.Enable] it takes memory and receives;
// and [Endpoint.Connect], [Endpoint.Accept] and [Endpoint.Reject] carry a few bytes for the peer.
//
// # The end
//
// After [Endpoint.Shutdown] or [Endpoint.Close] the peer receives all that was sent, and then
// io.EOF. A peer that dies gives an error that matches syscall.ECONNRESET or syscall.ETIMEDOUT,
// and never io.EOF. [Endpoint.CloseSend] gives the peer io.EOF while its answers can still come.
// Every endpoint must be closed.
//
// # Concurrency
//
// Every method of every type may be called from any goroutine, and Close beside any other.
// Receives get messages in the order in which they were begun.
package endpoint
