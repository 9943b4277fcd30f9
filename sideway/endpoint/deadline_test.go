//go:build !rxe && !model

package endpoint_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests run on a simulated clock, so their times are exact.

const deadline = 50 * time.Millisecond

// untilDeadline runs an operation to its deadline, and returns how long that took.
func untilDeadline(t *testing.T, e *endpoint.Endpoint, op endpoint.Op) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(t.Context(), deadline)
	defer cancel()
	began := time.Now()
	_, err := e.Do(ctx, op)
	return time.Since(began), err
}

func TestDeadlineHoldsWhileThePeerIsSilent(t *testing.T) {
	endpoint.SetAnswerGrace(t, endpoint.UsualAnswerGrace)
	for _, size := range []int{eager + 1, pulled, endpoint.CopyLimit} {
		synctest.Test(t, func(t *testing.T) {
			near, _ := onDevice(t, sidewaytest.Shape{})
			far, dev := onDevice(t, sidewaytest.Shape{})
			var reads endpoint.Counter
			near.Bindings.Reads = &reads
			a, b := pairOf(t, near, far)
			target := pattern(1, size)
			remote := export(t, b, target)
			received := start(func() (err error) { _, err = b.Recv(t.Context(), target); return err })
			synctest.Wait()
			dev.SetSilent(true)

			mine := pattern(2, size)
			took, err := untilDeadline(t, a, endpoint.SendParts(mine[:5], mine[5:]))
			require.ErrorIs(t, err, endpoint.ErrUnconfirmed)
			require.NotErrorIs(t, err, context.DeadlineExceeded)
			require.Equal(t, deadline+20*time.Millisecond, took)
			clear(mine)
			took, err = untilDeadline(t, a, endpoint.Read(mine, remote))
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.Equal(t, deadline, took)

			// The peer's receive gets the message as it was sent, and the read leaves the memory alone.
			dev.SetSilent(false)
			require.NoError(t, <-received)
			requireBytes(t, pattern(2, size), target)
			await(t, a, func(s endpoint.State) bool { return s.Transmits == 0 })
			requireBytes(t, make([]byte, size), mine)
			succeeded, failed := reads.Value()
			require.Equal(t, [2]uint64{0, 1}, [2]uint64{succeeded, failed})
			requireAlive(t, a, b)
		})
	}
}

func TestWriteThatMayYetLandIsUnconfirmed(t *testing.T) {
	endpoint.SetAnswerGrace(t, endpoint.UsualAnswerGrace)
	synctest.Test(t, func(t *testing.T) {
		near, dev := onDevice(t, sidewaytest.Shape{})
		far, _ := onDevice(t, sidewaytest.Shape{})
		a, b := pairOf(t, near, far)
		mine, target := pattern(1, 1000), make([]byte, 1000)
		remote, release := export(t, b, target), dev.Hold()
		took, err := untilDeadline(t, a, endpoint.Write(mine, remote))
		require.ErrorIs(t, err, endpoint.ErrUnconfirmed)
		require.Equal(t, deadline+20*time.Millisecond, took)
		clear(mine)
		release()
		requireAlive(t, a, b)
		requireBytes(t, pattern(1, 1000), target)
	})
}

func TestContextsErrorMeansThatThePeerNeverGetsTheMessage(t *testing.T) {
	endpoint.SetAnswerGrace(t, endpoint.UsualAnswerGrace)
	synctest.Test(t, func(t *testing.T) {
		cfg, _ := onDevice(t, sidewaytest.Shape{})
		a, b := pairOf(t, cfg, cfg)
		for _, size := range []int{eager + 1, pulled, inPlace} {
			took, err := untilDeadline(t, a, endpoint.Send(pattern(1, size)))
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.Less(t, took, deadline+2*time.Millisecond)
		}
		require.NoError(t, a.Send(enginetest.Context(t), []byte("next")))
		requireMessage(t, b, []byte("next"))
	})
}

func TestCreditsComeAtOnceFromAPeerThatHasStoppedCalling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg, _ := onDevice(t, sidewaytest.Shape{})
		a, b := pairOf(t, cfg, cfg)
		for began := time.Now(); time.Since(began) < 150*time.Millisecond; time.Sleep(200 * time.Microsecond) {
			pass(t, a, b, 1, 64)
			pass(t, b, a, 1, 64)
		}
		began := time.Now()
		for i := range 24 {
			require.NoError(t, a.Send(t.Context(), pattern(i, 9<<10)))
		}
		require.Less(t, time.Since(began), 2*time.Millisecond)
	})
}
