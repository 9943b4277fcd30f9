package perf

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func iwarpDevice(t *testing.T) *sidewaytest.Device {
	return sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP})
}

// On iWARP, a send that finds no receive would end the connection.
func TestASenderNeverOutrunsTheReceives(t *testing.T) {
	for name, change := range map[string]func(*Plan){
		"one receive":           func(p *Plan) { p.RxDepth = 1 },
		"a list over the depth": func(p *Plan) { p.RxDepth, p.PostList = 9, 16 },
		"both ways":             func(p *Plan) { p.RxDepth, p.Bidirectional, p.QPs = 3, true, 2 },
		"for a time":            func(p *Plan) { p.RxDepth, p.SignalEvery, p.Iterations, p.Duration = 2, 1, 0, 20*time.Millisecond },
	} {
		plan := planOf("send_bw", func(p *Plan) {
			p.Sizes, p.Iterations = []int{8}, 50
			change(p)
		})
		for device, sideOf := range map[string]func(*testing.T) Side{
			"the iWARP profile":     func(t *testing.T) Side { return Side{Device: iwarpDevice(t).Device} },
			"the device under test": side,
		} {
			t.Run(fmt.Sprint(name, " on ", device), func(t *testing.T) {
				s := sideOf(t)
				s.Events = true
				r := loopback(t, s, plan)[0]
				require.Positive(t, r.Messages)
				require.Zero(t, r.Lost)
			})
		}
	}
}

func TestWhatIWARPLacksIsRefusedByName(t *testing.T) {
	s := Side{Device: iwarpDevice(t).Device}
	for want, plan := range map[string]Plan{
		"no atomics, which atomic_lat needs": planOf("atomic_lat", nil),
		"no UD queue pairs":                  planOf("send_bw", func(p *Plan) { p.Transport = qpstate.UD }),
		"no UC queue pairs":                  planOf("write_bw", func(p *Plan) { p.Transport = qpstate.UC }),
	} {
		err := s.Loopback(bounded(t), plan)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		require.ErrorContains(t, err, want)
	}
}

func TestReadsOnIWARPAreTimedWithoutARegistrationEach(t *testing.T) {
	registrations := func(reads int64) int {
		dev := iwarpDevice(t)
		loopback(t, Side{Device: dev.Device}, planOf("read_bw", func(p *Plan) { p.Sizes, p.Iterations = []int{8}, reads }))
		return dev.Calls(sidewaytest.RegisterMR)
	}
	require.Equal(t, registrations(1), registrations(100))
}
