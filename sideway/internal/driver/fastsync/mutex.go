// Package fastsync has the lock and the release store of the data path.
//
// On amd64 every write of package sync/atomic is a locked instruction, and one of those costs
// about as much as encoding a work request. A sync.Mutex needs two for each post or poll.
// The Mutex here needs one, and StoreRelease none.
package fastsync

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Mutex is a lock for short critical sections that are seldom contended. The zero value is unlocked.
//
// Unlock is a plain release store, and so wakes nobody. Instead, goroutines that find the
// lock taken line up on an ordinary mutex, and the first of them watches for the release.
// While one does, newcomers join the line, so a busy poller cannot starve a Close.
type Mutex struct {
	held    uint32
	watched atomic.Int32
	line    sync.Mutex
}

// spinningTries is how often the first waiter looks before it starts to let other goroutines run
// between its looks. It never sleeps: under testing/synctest, a sleep does not end while another
// goroutine waits for a mutex that the sleeper holds.
const spinningTries = 64

// TryLock takes the lock if it is free and nobody waits for it. Unlike Lock it is always inlined.
func (m *Mutex) TryLock() bool {
	return m.watched.Load() == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1)
}

// Lock takes the lock.
func (m *Mutex) Lock() {
	if m.TryLock() {
		return
	}
	m.line.Lock()
	m.watched.Add(1)
	for tries := 0; !m.takeIfFree(); tries++ {
		if tries > spinningTries {
			runtime.Gosched()
		}
	}
	m.watched.Add(-1)
	m.line.Unlock()
}

func (m *Mutex) takeIfFree() bool {
	return atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1)
}

// Unlock releases the lock.
func (m *Mutex) Unlock() { StoreRelease(&m.held, 0) }
