package rsocket

import "github.com/rdma/rdma/sideway/internal/engine"

// Stats describe a connection at one moment: its Device, Port, GID and MTU, and its Counters.
// Keeping them costs the data path a few additions.
type Stats = engine.Stats

// Counters say what a connection has done so far: BytesSent, BytesReceived, MessagesSent,
// MessagesReceived, the time that it has Stalled for room at the peer, its Registrations of
// memory, and the LockedBytes that it holds now.
type Counters = engine.Counters

// ListenerStats describe a listener at one moment: its Device, the connections that it has Accepted
// and that are still Open, the dialers that it has turned away (RefusedBacklog, RefusedResources,
// Rejected), its FailedHandshakes, and the sums of all its connections' Counters.
type ListenerStats = engine.ListenerStats
