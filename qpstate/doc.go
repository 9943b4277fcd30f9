// Package qpstate is the state machine of an RDMA queue pair: which transitions exist, which
// attributes each one needs, and builders that cannot get them wrong. It needs no device.
//
// # Where to start
//
// The package has five ideas. All its other types are attribute values, or steps and their markers.
//
//   - A [State] and a [Transport] describe a queue pair.
//   - A typed step, such as [RCToInit], is one transition whose attributes the compiler checks.
//   - A [QueuePairAttribute] is any transition, checked at run time. Its setters explain each attribute.
//   - A [Transition] is what either one builds, and an [Error] is why it could not.
//   - A [Mask] is a set of attributes, and a [Rule] is the masks that a transition requires and allows.
//
// # States
//
// A queue pair starts in [Reset] and is brought up through [Init] (bound to a port), [RTR] (knows its
// peer, can receive) and [RTS] (can send). It can pause in [SQD], fail into [SQE] or [Err], and start
// again from Reset. Each transition requires some attributes and allows a few more, depending on the
// [Transport]. The kernel answers any mistake with EINVAL. Here one table, which [Lookup] and [Edges]
// expose, is the source of two builders that say what the mistake is.
//
// # Typed steps
//
// Each RC, UC and UD transition has its own builder, with a setter for each attribute that it allows
// and for no other. The main path is [RCToInit], [RCToRTR] and [RCToRTS], and likewise for UC and UD;
// the rest name both states, as [RCRTSToSQD] does. Moves to Err and Reset take no attributes, and have
// no step. A step's constructor lists its setters, which are those of
// [QueuePairAttribute]. Its Build checks the values; a handle calls that for you.
//
// A step's type records each required attribute as [Set] or missing, and the queue pair handles of
// package sideway take only complete steps. So this does not compile:
//
//	qp.ToInit(qpstate.RCToInit().PKeyIndex(0).Access(0))
//	// cannot use ... RCInitStep[Set, Set, MissingPort] as RCInitStep[Set, Set, Set]
//
// # The dynamic builder
//
// [QueuePairAttribute] has every setter, for states and transports chosen at run time. Its Build
// gives a [Transition], or an [*Error] with all that is missing, surplus or out of range, and the legal
// route if there is no such edge. Typed steps are built by the same code. [Check] judges a bare [Mask].
//
// Enums, masks and timer codes have the numeric values that they have in C.
//
// # Concurrency
//
// Builders, steps and transitions are values. A setter returns a changed copy and leaves the original
// alone, so they can be kept, reused and shared between goroutines. Use the result: b = b.Port(1).
package qpstate

//go:generate go run ./internal/gen
