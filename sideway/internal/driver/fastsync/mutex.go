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
// lock taken queue on an ordinary mutex, and the first of them spins until the lock is free.
// While one spins, newcomers join the queue, so a busy poller cannot starve a Close.
type Mutex struct {
	held     uint32
	spinning atomic.Int32 // 1 while a waiter spins
	waiters  sync.Mutex   // held by the waiter that spins
}

// spinningTries is how often the first waiter tries the lock before it starts to yield
// between its tries. It never sleeps: under testing/synctest, a sleep does not end while another
// goroutine waits for a mutex that the sleeper holds.
const spinningTries = 64

// TryLock takes the lock if it is free and nobody waits for it. Unlike Lock it is always inlined.
func (m *Mutex) TryLock() bool {
	return m.spinning.Load() == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1)
}

// Lock takes the lock.
func (m *Mutex) Lock() {
	if m.TryLock() {
		return
	}
	m.waiters.Lock()
	m.spinning.Add(1)
	for tries := 0; !m.takeIfFree(); tries++ {
		if tries > spinningTries {
			runtime.Gosched()
		}
	}
	m.spinning.Add(-1)
	m.waiters.Unlock()
}

func (m *Mutex) takeIfFree() bool {
	return atomic.LoadUint32(&m.held) == 0 && atomic.CompareAndSwapUint32(&m.held, 0, 1)
}

// Unlock releases the lock.
func (m *Mutex) Unlock() { StoreRelease(&m.held, 0) }
