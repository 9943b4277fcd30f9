package engine

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"math/bits"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
)

const (
	// windowTime is how much of the link's time a window should cover. It is two round trips of
	// 10 µs, since one half of the window is being refilled while the other is in flight.
	windowTime = 20 * time.Microsecond
	// windowsPerLimit is how many windows must fit into the locked-memory limit.
	windowsPerLimit = 64
)

// engine is what the connections of one device have in common.
type engine struct {
	dev     *sideway.Device
	quirks  driver.Quirks
	vectors atomic.Uint32 // chooses each CQ's completion vector; it starts at random, so that processes differ
	// limitsInline is set once the device has refused a QP for its inline data.
	limitsInline atomic.Bool
	unarmed      unarmedList

	mu      sync.Mutex
	rates   map[uint8]int        // each port's speed in Mb/s, cached until the device's next event
	loggers map[*slog.Logger]int // how many connections and listeners use each logger
}

func engineOf(dev *sideway.Device) *engine {
	return bridge.Attached(dev, func() *engine {
		e := &engine{dev: dev, quirks: bridge.QuirksOf(dev), rates: map[uint8]int{}, loggers: map[*slog.Logger]int{}}
		e.vectors.Store(rand.Uint32())
		bridge.WatchEvents(dev, e.onEvent)
		countProcessors()
		return e
	})
}

func (e *engine) nextVector() int {
	return int(e.vectors.Add(1) % uint32(max(e.dev.Attributes().Limits.CompletionVectors, 1)))
}

// buildQP makes a QP with as much of the wanted inline data as the device grants. The device's
// limit cannot be queried, and finding it takes several trial QPs, so that is done only after a refusal.
func (e *engine) buildQP(b sideway.QPBuilder, wanted int) (*sideway.QP, error) {
	var refusal error
	if !e.limitsInline.Load() {
		qp, err := b.MaxInlineData(wanted).Build()
		if !errors.Is(err, syscall.EINVAL) {
			return qp, err
		}
		refusal = err
	}
	inline, err := bridge.InlineUpTo(e.dev, wanted)
	switch {
	case err != nil:
		return nil, err
	case refusal != nil && inline == wanted:
		return nil, refusal // the inline size was not the reason
	}
	e.limitsInline.Store(true)
	return b.MaxInlineData(inline).Build()
}

// rate returns a port's speed in Mb/s, or 0 if it is unknown.
func (e *engine) rate(port uint8) int {
	e.mu.Lock()
	rate, known := e.rates[port]
	e.mu.Unlock()
	if known {
		return rate
	}
	attrs, err := e.dev.QueryPort(port)
	if err != nil {
		return 0
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.rates[port] = attrs.RateMbps
	return attrs.RateMbps
}

// window returns how many bytes in flight fill a link of that rate, as a power of two. If locked
// memory is limited, the window is halved until many of them fit. It is never less than least.
func window(least, rateMbps int, lockable uint64, limited bool) int {
	size := ceilPowerOfTwo(rateMbps / 8 * int(windowTime.Microseconds()))
	for limited && uint64(size) > lockable/windowsPerLimit {
		size /= 2
	}
	return max(size, least)
}

func ceilPowerOfTwo(n int) int { return 1 << bits.Len(uint(max(n, 1)-1)) }

// logEventsTo reports the device's events to a logger until stop is called. A logger that many
// connections share gets each event once.
func (e *engine) logEventsTo(logger *slog.Logger) (stop func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.loggers[logger]++
	return sync.OnceFunc(func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.loggers[logger]--
		if e.loggers[logger] == 0 {
			delete(e.loggers, logger)
		}
	})
}

func (e *engine) onEvent(event driver.EventType, port uint8) {
	e.mu.Lock()
	clear(e.rates)
	loggers := slices.Collect(maps.Keys(e.loggers))
	e.mu.Unlock()
	level := slog.LevelInfo
	if event == driver.EventPortError || event == driver.EventDeviceFatal {
		level = slog.LevelWarn
	}
	for _, logger := range loggers {
		logger.Log(context.Background(), level, "RDMA device event",
			"event", sideway.EventType(event).String(), "device", e.dev.Name(), "port", port)
	}
}
