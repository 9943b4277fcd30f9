// Package cm connects queue pairs by IP address and port, through the RDMA connection
// manager. It talks to any program that uses librdmacm, on InfiniBand, RoCE and iWARP, and runs on
// the software device too.
//
// An [ID] is to RDMA what a socket is to TCP. It finds the device and the path that lead to
// an address, swaps QP numbers and a few bytes of private data with the peer, takes its QP
// to RTS, and takes it to ERR when the connection ends.
//
// Start from [Dial] or [Listen], which lead to an [ID]. [Config] chooses the device, [QPConfig] the
// queue sizes and [Params] what the peer is told. [Channel] and [Event] are only for the event style.
//
// # The blocking style
//
// [Dial] gives a connected id with a QP. [Listen] gives a [Listener], whose Next gives an id
// for each request, to Accept or Reject. To post receives before the peer can send, or to
// choose private data once there is a QP, dial in two steps:
//
//	id, err := cm.Config{}.Resolve(ctx, "192.0.2.1:7471") // now id.Device() is known
//	qp, err := id.CreateQP(cm.QPConfig{})
//	// register memory, post receives
//	err = id.Connect(ctx, cm.Params{}.PrivateData(hello))
//
// A request from a listener is at the same point as a resolved id. On iWARP, always post receives
// before the peer can send: a message that finds none ends the connection.
//
// # The event style
//
// Ids made by [Channel.NewID] never block. Their Start methods begin a step, and
// [Channel.Next] tells how it ended, so one goroutine can set up thousands of connections.
// Events are plain values and need no acknowledgement.
//
// # Whose QP
//
// [ID.CreateQP] makes a QP that the id moves and closes. [ID.AttachQP] takes the caller's,
// and moves it but never closes it. With [Params.QPNum] the id touches no QP: the caller
// applies [ID.QPAttributes] for each state. Connect and Accept make a QP if there is none.
//
// # Which device
//
// [Config.Device] ties ids to one open device. Without it, $SIDEWAY_DEVICE=soft0 selects the
// software device; in every other case the address picks a real one, which is opened once,
// shared among ids and closed with the last of them. There is no fallback from one to the other.
//
// # The end of a connection
//
// When either side disconnects, closes or dies, the QP goes to ERR, the peer is answered,
// and then [ID.Done] is closed, all without a call from the program. Completions that came
// before are still in the CQ, so poll it before concluding that there is no more data. A
// host that vanishes tells nobody: only a send that fails, or a keepalive, shows that.
//
// # Concurrency
//
// Every method may be called from any goroutine, and Close beside any other. An id takes one
// of ResolveAddr, ResolveRoute, Connect, Accept and Join at a time. Waiting holds no thread,
// and an id has no goroutine or descriptor of its own. Every id must be closed, even one that
// has failed or ended.
//
// # Reading the source
//
// dial.go has the steps of the side that dials, and listen.go and accept.go those of the side
// that accepts. Each step ends with an event, which event.go handles, and close.go ends the id.
// id.go has the states and the locking rules, qp.go the QP's attributes, and iwarp.go what differs
// on iWARP.
package cm
