package engine_test

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/internal/engine"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// roundTrip needs a server that echoes.
func (c *counter) roundTrip(t *testing.T, cancel <-chan struct{}) {
	c.Lock()
	defer c.Unlock()
	c.send()
	c.goal++
	require.True(t, c.Wait(c, cancel))
	require.NoError(t, c.end)
}

// Each echo is the only completion to come, so a lost wake-up on either side stops the test.
func TestPeerMakesProgressWithNoCaller(t *testing.T) {
	for _, polling := range []engine.Polling{engine.PollBriefly, engine.PollNever, engine.PollAlways} {
		client, server := pair(t, engine.Config{Polling: polling}, engine.Config{})
		server.locked(func() { server.echo = true })
		cancel := enginetest.Context(t).Done()
		for round := range 300 {
			if round%50 == 0 { // a caller comes and goes, and leaves the CQ unarmed
				server.locked(func() { server.Poll() })
			}
			client.roundTrip(t, cancel)
		}
	}
}

func TestCancelEndsAWait(t *testing.T) {
	for _, polling := range []engine.Polling{engine.PollBriefly, engine.PollNever, engine.PollAlways} {
		client, _ := pair(t, engine.Config{Polling: polling}, engine.Config{})
		cancel := make(chan struct{})
		time.AfterFunc(time.Millisecond, func() { close(cancel) })
		client.locked(func() {
			client.goal = 1
			require.False(t, client.Wait(client, cancel))
		})
	}
}

// leaveUnarmed makes the client a caller that has polled all along, and has just gone.
func (p ownPair) leaveUnarmed() {
	p.client.locked(func() { p.client.Poll() })
	p.server.locked(p.server.send) // which uses up the notification
	synctest.Wait()
}

func TestCQIsArmedSoonAfterABusySpellOfAnyLength(t *testing.T) {
	for _, spell := range []time.Duration{0, 150 * time.Millisecond} {
		synctest.Test(t, func(t *testing.T) {
			p := newOwnPair(t, engine.Config{})
			for start := time.Now(); time.Since(start) < spell; time.Sleep(engine.ArmDelay / 3) {
				p.leaveUnarmed()
			}
			time.Sleep(engine.ArmDelay)
			synctest.Wait()
			p.leaveUnarmed()
			before := p.client.count()
			p.server.locked(p.server.send)
			synctest.Wait()
			require.Equal(t, before, p.client.count(), "the CQ is left to the caller at first")
			time.Sleep(engine.ArmDelay)
			synctest.Wait()
			require.Equal(t, before+1, p.client.count())

			p.server.locked(p.server.send)
			synctest.Wait()
			require.Equal(t, before+2, p.client.count(), "and stays armed")
		})
	}
}

func TestArmPromptlyTakesCompletionsAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		p.leaveUnarmed()
		p.client.locked(func() { p.client.ArmPromptly(true) })
		for want := 2; want < 5; want++ {
			p.server.locked(p.server.send)
			synctest.Wait()
			require.Equal(t, want, p.client.count())
		}
	})
}

func TestIdleConnectionRunsNoTimerButItsKeepAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{KeepAlive: engine.KeepAlive{Idle: time.Hour}})
		p.leaveUnarmed()
		time.Sleep(2 * engine.ArmDelay)
		polls := p.near.Calls(sidewaytest.Poll)
		time.Sleep(time.Minute)
		require.Equal(t, polls, p.near.Calls(sidewaytest.Poll))
		require.False(t, p.client.SweepIsDue())
	})
}

func TestPollingGoesOnWhileCompletionsCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{})
		p.client.locked(func() {
			p.client.goal = 3
			require.True(t, p.client.Spin(&trickle{pair: p}))
		})
	})
}

// A count that drifted would make every poller of the process yield always, or never.
func TestClosedConnectionsLeaveNobodyCountedAsWoken(t *testing.T) {
	needsConfirmation(t)
	before := engine.Woken()
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{Polling: engine.PollNever})
		p.server.locked(func() { p.server.echo = true })
		p.client.roundTrip(t, nil)
		require.NoError(t, p.client.Close())
		p.client.Kick()
	})
	synctest.Test(t, func(t *testing.T) {
		r := newAcceptorRig(t, 0)
		go r.dialSilently()
		request := must(openCounter(t.Context(), must(r.listener.Next(t.Context()))))
		go request.Accept(t.Context(), nil) //nolint:errcheck // Close makes it fail
		synctest.Wait()
		require.NoError(t, request.Close())
	})
	require.Equal(t, before, engine.Woken())
}

// trickle is a condition that takes three messages, each of which comes only after most of a spin.
type trickle struct {
	pair  ownPair
	looks int
}

func (c *trickle) Ready() bool {
	c.looks++
	if c.looks%(engine.MaxPolls*3/4) == 0 {
		c.pair.server.locked(c.pair.server.send)
	}
	return c.pair.client.Ready()
}

// pollsPerWait counts the polls of waits that nothing ends but their cancel.
func pollsPerWait(t *testing.T, polling engine.Polling, waits int) (polls int) {
	synctest.Test(t, func(t *testing.T) {
		p := newOwnPair(t, engine.Config{Polling: polling})
		before := p.near.Calls(sidewaytest.Poll)
		canceled := make(chan struct{})
		close(canceled)
		p.client.locked(func() {
			p.client.goal = 1
			for range waits {
				require.False(t, p.client.Wait(p.client, canceled))
			}
		})
		polls = (p.near.Calls(sidewaytest.Poll) - before) / waits
	})
	return polls
}

func TestPollingIsBoundedAndRareWhereItFindsNothing(t *testing.T) {
	require.InDelta(t, engine.MaxPolls, pollsPerWait(t, engine.PollBriefly, 1), 10)
	require.Less(t, pollsPerWait(t, engine.PollBriefly, 1000), engine.MaxPolls/50)
	require.Less(t, pollsPerWait(t, engine.PollNever, 1), 10)
}

func TestPollAlwaysNeverParks(t *testing.T) {
	p := newOwnPair(t, engine.Config{Polling: engine.PollAlways})
	go func() {
		for p.near.Calls(sidewaytest.Poll) < 10*engine.MaxPolls {
			time.Sleep(time.Millisecond)
		}
		p.server.locked(p.server.send)
	}()
	p.client.locked(func() {
		p.client.goal = 1
		require.True(t, p.client.Wait(p.client, enginetest.Context(t).Done()))
		require.False(t, p.client.HasParked())
	})
}

// With one processor and a clock that stands still, only the count of waiters can make them take turns.
func TestWaitersTakeTurnsWhenTheyOutnumberTheProcessors(t *testing.T) {
	defer engine.CountProcessors()
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	for _, polling := range []engine.Polling{engine.PollBriefly, engine.PollNever} {
		synctest.Test(t, func(t *testing.T) {
			const connections, rounds = 8, 200
			dev := newDevice(t, sidewaytest.Shape{})
			cfg := engine.Config{Device: dev.Device, Polling: polling}
			var clients []*counter
			start, finished := make(chan struct{}), make(chan int, connections)
			for range connections {
				client, server := pair(t, cfg, cfg)
				clients = append(clients, client)
				go server.locked(func() {
					for server.goal = 1; server.Wait(server, nil) && server.end == nil; server.goal++ {
						server.send()
					}
				})
				go func() {
					<-start
					for range rounds {
						client.roundTrip(t, nil)
					}
					least := rounds
					for _, other := range clients {
						least = min(least, other.count())
					}
					finished <- least
				}()
			}
			synctest.Wait()
			close(start)
			require.Greater(t, <-finished, rounds/2, "how far the slowest had come when the first was done")
			for range connections - 1 {
				<-finished
			}
		})
	}
}

// lateMessage is a condition that a message turns round. That message comes just after the first look.
type lateMessage struct {
	ownPair
	readyBefore bool
	looked      bool
}

func (m *lateMessage) Ready() bool {
	ready := m.readyBefore == (m.client.received == 0)
	if !m.looked {
		m.looked = true
		m.server.locked(m.server.send)
		m.client.PoseAsPromptAndUnarmed()
	}
	return ready
}

func TestWaitTellsHowItsLastPollHasLeftTheCondition(t *testing.T) {
	canceled := make(chan struct{})
	close(canceled)
	park := func(m *lateMessage) bool { return m.client.Park(m, canceled) }
	spin := func(m *lateMessage) bool { return m.client.Spin(m) }
	for name, row := range map[string]struct {
		wait        func(*lateMessage) bool
		readyBefore bool
	}{
		"Park, and it comes true": {park, false},
		"Park, and it is undone":  {park, true},
		"Spin, and it is undone":  {spin, true},
	} {
		t.Run(name, func(t *testing.T) {
			m := &lateMessage{ownPair: newOwnPair(t, engine.Config{}), readyBefore: row.readyBefore}
			m.client.locked(func() {
				ready := row.wait(m)
				require.Equal(t, 1, m.client.received)
				require.Equal(t, !row.readyBefore, ready)
			})
		})
	}
}
