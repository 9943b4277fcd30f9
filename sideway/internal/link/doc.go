// Package link is what rsocket and endpoint share: a reliable connection with one completion
// queue, which makes progress with or without callers, notices a dead peer, and ends in order.
//
// # Setting up
//
// [Dial], [Resolve] and [Listener.Next] give a [Conn] that knows its device. Then:
//
//	c.Open(queues)       // PD, CQ and QP; now register memory and post receives
//	c.Connect(ctx, data) // or Accept, or at any time before that Reject
//	c.Start(handler)     // from here on the handler gets the completions
//
// [Conn.Close] must follow, whichever step fails.
//
// # The lock
//
// A Conn is the lock of the protocol above it. The [Handler] and every [Condition] run with it
// held, on whichever goroutine polls: a caller in [Conn.Wait], [Conn.Poll] or [Conn.Unlock], or
// else the connection's own. So they must not block, poll or wait.
//
// # Who polls
//
// A caller that waits polls for itself: it spins for a moment, then arms the CQ and parks. While
// callers keep coming the CQ stays unarmed, which spares each message an interrupt and a
// hand-off, and the connection's goroutine only looks in now and then, to take over once they
// have gone. Its naps grow from 1 to 64 ms while they last. Work that cannot wait so long, and
// for which nobody is in Wait, is announced with [Conn.Attend].
//
// # The end
//
// A failed request, a disconnect, the keepalive, [Conn.Fail] or Close sets [Conn.Err]. The QP is
// then drained, the handler gets every completion that is left, good ones too, and last of all
// [Handler.Ended].
package link
