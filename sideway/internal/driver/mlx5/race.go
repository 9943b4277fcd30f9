//go:build race

package mlx5

import "sync/atomic"

var raceClock atomic.Uint32

// raceOrder tells the race detector that a poll comes after the posts before it. The detector
// cannot see the NIC, and takes each call into C for such a point too.
func raceOrder() { raceClock.Add(1) }
