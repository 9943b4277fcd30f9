package endpoint

import (
	"sync"

	"github.com/rdma/rdma/sideway/internal/bridge"
)

// budget bounds the memory that all the endpoints of the process lock only for speed: grown
// buffers and temporary registrations. They get at most half of the locked-memory limit, and each
// at most half of what is left of that. So however busy some peers are, there is memory for new
// connections and for the program's own regions, and a connection that gets none is only slower.
type budget struct {
	mu    sync.Mutex
	taken int64
	// limit returns how much memory the process may lock, if there is a limit.
	limit func() (bytes uint64, limited bool)
}

var lockedMemory = budget{limit: bridge.LockedMemoryLimit}

// take reserves n bytes, and reports whether it could.
func (b *budget) take(n int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	limit, limited := b.limit()
	if limited && int64(n) > (int64(limit/2)-b.taken)/2 {
		return false
	}
	b.taken += int64(n)
	return true
}

func (b *budget) give(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.taken -= int64(n)
}
