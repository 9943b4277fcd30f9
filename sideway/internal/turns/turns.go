// Package turns keeps a burst of connections from becoming a burst of threads. A goroutine that
// makes, moves or frees a device's objects holds a thread while it is in the kernel, where it
// mostly waits for the locks of the others.
package turns

import (
	"sync"
	"sync/atomic"
	"time"
)

const (
	atOnce = 2
	// longest is when the turns are over though their calls are not, as one that waits for ARP or
	// registers gigabytes must not hold up the rest.
	longest = 100 * time.Millisecond
)

// round holds the turns that are taken. One whose calls all last too long is left to them.
type round chan struct{}

var (
	current atomic.Pointer[round]
	// queue leaves the timing to the first in line. A timer for each call would wake a thread.
	queue sync.Mutex
)

func init() { beginRound() }

func beginRound() { current.Store(new(make(round, atOnce))) }

// Do runs f when it is its turn. It should not be called from f.
func Do(f func() error) error {
	turns := take()
	defer func() { <-turns }()
	return f()
}

func take() round {
	turns := *current.Load()
	select {
	case turns <- struct{}{}:
		return turns
	default:
	}
	queue.Lock()
	defer queue.Unlock()
	for {
		turns := *current.Load()
		select {
		case turns <- struct{}{}:
			return turns
		case <-time.After(longest):
			beginRound()
		}
	}
}
