// Package connecter sets up queue pairs over TCP, TLS or any other net.Conn.
//
// # The model
//
// One side calls [Listen] and the other [Dial]; [Server] and [Client] take a connection
// that you have already. Both sides of a [Conn] then make matching calls in the same order:
//
//   - [Conn.ConnectRC], [Conn.ConnectUC] and [Conn.ConnectUD] bring a queue pair up, as
//     [Conn.Connect] does for a dynamic one. The sides agree on RoCE version, IP family,
//     MTU and read depth, and the call returns when the peer is ready too.
//   - [Conn.Introduce] makes a UD queue pair that is already up known to one more peer.
//   - [Conn.SendBuffer], [Conn.RecvBuffer] and [Conn.SwapBuffers] pass the keys to memory.
//
// A Conn serves any number of queue pairs, and they outlive it. Whoever connects gets the
// keys that you send, so set [Config.TLS] on a network that you do not trust.
//
// The frames are those of the Rust library rrddmma, with more fields, so either side may
// be a program that uses it.
//
// iWARP devices cannot be connected this way. Use package cm for them.
//
// # Errors
//
// A call that fails tells the peer why, and closes the Conn. The peer's call returns a
// [*PeerError]. A peer that stays silent fails the call after [Config.Timeout].
//
// # Concurrency
//
// A Conn takes one call at a time, but Close may come from any goroutine. A [Listener]
// may be used concurrently. Give each client a goroutine, as [Listener.Serve] does, and
// none can delay another.
package connecter
