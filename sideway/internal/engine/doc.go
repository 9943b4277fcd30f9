// Package engine is what rsocket and endpoint share: reliable connections with one completion
// queue each, which make progress with or without callers, notice a dead peer, and end in order.
// Each device has one engine, which holds what its connections have in common.
//
// # Setting up (setup.go, listener.go, acceptor.go)
//
// [Dial], [Resolve] and [Listener.Next] give a [Conn] that knows its device. Then:
//
//	c.Open(ctx, queues)  // makes the PD, CQ and QP; now register memory and post receives
//	c.Connect(ctx, data) // or Accept; or at any time before that, Reject or Refuse
//	c.Start(handler)     // from here on the handler gets the completions
//
// [Conn.Close] must follow, whichever step fails. An [Acceptor] takes these steps for many
// requests at once.
//
// # Running (progress.go, wait.go, keepalive.go)
//
// The protocol posts its own work requests to [Conn.QP]. The engine polls the CQ, and passes the
// completions to the protocol's [Handler].
//
// A Conn is a plain mutex, which also guards the protocol's state. The Handler and every
// [Condition] run with it held, on whichever goroutine polls: a caller in [Conn.Wait] or
// [Conn.Poll], or else the connection's own goroutine. So they must not block, poll or wait. Code
// that makes a Condition true outside the Handler calls [Conn.Wake].
//
// # Ending (close.go)
//
// A failed work request, a disconnect, the keepalive, [Conn.Fail] or Close sets [Conn.Err]. The QP
// is then drained. The handler gets every completion that is left, successful ones too, and last
// of all [Handler.Ended].
package engine
