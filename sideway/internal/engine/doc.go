// Package engine is what rsocket and endpoint share: reliable connections with one completion
// queue each, which make progress with or without callers, notice a dead peer, and end in order.
// Each device has one engine, which holds what its connections have in common.
//
// # Setting up
//
// [Dial], [Resolve] and [Listener.Next] give a [Conn] that knows its device. Then:
//
//	c.Open(ctx, queues)  // PD, CQ and QP; now register memory and post receives
//	c.Connect(ctx, data) // or Accept; or at any time before that, Reject or Refuse
//	c.Start(handler)     // from here on the handler gets the completions
//
// [Conn.Close] must follow, whichever step fails. An [Acceptor] takes these steps for many
// requests at once.
//
// # The lock
//
// A Conn is a plain mutex, and the lock of the protocol above it. The [Handler] and every
// [Condition] run with it held, on whichever goroutine polls: a caller in [Conn.Wait] or
// [Conn.Poll], or else the connection's own. So they must not block, poll or wait. Whoever makes a
// Condition true outside the Handler calls [Conn.Wake].
//
// # The end
//
// A failed request, a disconnect, the keepalive, [Conn.Fail] or Close sets [Conn.Err]. The QP is
// then drained, the handler gets every completion that is left, good ones too, and last of all
// [Handler.Ended].
package engine
