//go:build race

package mlx5

import "sync/atomic"

var raceClock atomic.Uint32

// raceOrder tells the race detector that a poll comes after the posts before it. The detector
// cannot see that the NIC orders them. On the provider's path it assumes the same of every call into C.
func raceOrder() { raceClock.Add(1) }
