// Package transfer moves blocks of registered memory between two hosts over all their NICs at once,
// as a KV cache or a checkpoint needs. It goes on when a path fails, and takes it back when it recovers.
//
// Each process has an [Agent]. The side that owns the memory listens, registers it, and sends the
// region's [Descriptor] to its peers by any means:
//
//	agent, err := transfer.NewAgent(transfer.Config{})
//	err = agent.Listen(7471)
//	cache, err := agent.Register(memory, sideway.RemoteWrite)
//	publish(cache.Descriptor())
//
// The other side opens it by one of its addresses, and then reads or writes lists of blocks:
//
//	peer, err := agent.Open(ctx, "192.0.2.1:7471")
//	err = peer.Write(ctx, []transfer.Block{{Local: region, Remote: descriptor, Len: 1 << 30}})
//
// # Who can reach the memory
//
// An agent has one protection domain for each NIC, and that is the unit of trust. Every agent that
// has opened it, or that it has opened, can reach all its regions with the remote rights that they
// were registered with, and no other memory. A descriptor is a name, not a secret. Peers that must
// not reach each other's memory need an agent each.
//
// # Concurrency
//
// Every method may be called from any goroutine. Transfers that run at the same time take turns,
// and have no order among them.
package transfer
