package link

import (
	"runtime/metrics"
	"sync"
	"sync/atomic"
)

// scheduler is what spinners know of the process's other goroutines.
type scheduler struct {
	spinning atomic.Int32
	limit    atomic.Int32 // of spinning, as of the last look
	crowded  atomic.Bool
	// gap is after how many polls a connection asks contended again. That takes as long as
	// several, so each look in a row that finds processors to spare puts the next off further.
	gap atomic.Int32

	mu      sync.Mutex
	samples [2]metrics.Sample
}

var processors = scheduler{samples: [...]metrics.Sample{
	{Name: "/sched/goroutines/runnable:goroutines"},
	{Name: "/sched/gomaxprocs:threads"},
}}

// take admits a spinner. One processor is left to Go's poller, if there are two.
func (s *scheduler) take() bool {
	if s.spinning.Add(1) > max(s.limit.Load(), 1) {
		s.spinning.Add(-1)
		return false
	}
	return true
}

// contended reports whether a goroutine is waiting for a processor. Yielding without asking
// would wake an idle thread each time, only to take a core from the peer.
func (s *scheduler) contended() bool {
	if s.mu.TryLock() {
		metrics.Read(s.samples[:])
		s.note(s.samples[0].Value.Uint64() > 0, int32(s.samples[1].Value.Uint64()))
		s.mu.Unlock()
	}
	return s.crowded.Load()
}

func (s *scheduler) note(crowded bool, maxProcs int32) {
	s.crowded.Store(crowded)
	s.limit.Store(maxProcs - 1)
	if crowded || maxProcs == 1 {
		s.gap.Store(0)
	} else {
		s.gap.Store(min(2*s.gap.Load()+lookPolls, spinPolls))
	}
}
