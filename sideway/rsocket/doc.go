// Package rsocket is a net.Conn and a net.Listener over RDMA. It speaks the stream protocol of
// librdmacm's rsockets, so its peers may be C programs, and it runs on the software device too.
//
// [Listen] and [Dial] stand in for those of package net, and [DialContext] fits http.Transport.
// Addresses are "host:port", or "RDMA@host:port". [ListenAuto] and [DialAuto] take RDMA for that
// prefix and TCP without it, so that a configuration file can choose. [ListenDual] serves both on
// one port, and a [DualDialer] falls back from one to the other. The address picks the
// device, unless $SIDEWAY_DEVICE is soft0 or [Config.Device] is set.
//
// # How it works
//
// Each end has a receive buffer that its peer writes into directly, and offers it half by half as
// the reader frees it. Write takes only bytes for which the peer has room, so a slow reader slows
// the writer, and what Write has taken is on its way whatever the reader does. Small writes go out
// at once on an idle connection, and are merged while earlier ones are in flight.
//
// A call that must wait polls until nothing has come for 100 µs, and then parks; see
// [Config.Polling]. An idle connection holds no thread.
// [Conn.Stats], [Listener.Stats] and [Config.Logger] show what goes on.
//
// # The end of a connection
//
// Read returns io.EOF only after the peer's Close or CloseWrite, and after all that it wrote. If
// the peer dies or the link fails, Read gives what has arrived and then an error that matches
// syscall.ECONNRESET, ETIMEDOUT or ENETDOWN. Close waits until what was written has reached the
// peer, and says if it has not. Every connection must be closed, even one that has failed.
//
// # Concurrency
//
// Every method may be called from any goroutine. One read and one write proceed at a time, so the
// bytes of two calls of Write never mix. Close and deadlines end calls that are waiting.
package rsocket
