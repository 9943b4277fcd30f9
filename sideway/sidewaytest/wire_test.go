package sidewaytest_test

import (
	"math"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These tests run on synctest's clock, which moves only while every goroutine is blocked. So
// they are exact, and they would never end if a device waited by spinning.

const megabyte = 1_000_000

type hosts struct {
	near, far *sidewaytest.Device
	a, b      *sidewaytest.End
}

func newHosts(t *testing.T) (h hosts) {
	h.near, h.far = sidewaytest.NewDevice(t, sidewaytest.Shape{Name: "near"}), sidewaytest.NewDevice(t, sidewaytest.Shape{Name: "far"})
	h.a, h.b = sidewaytest.PairOn(t, h.near.Device, h.far.Device, sideway.ConnectOptions{})
	return h
}

func writeMegabytes(t *testing.T, from, to *sidewaytest.End, count int) {
	post(t, from, func(batch *sideway.RCBatch) {
		for range count {
			batch.Write(1, from.MR.Range(0, megabyte), to.MR.Remote())
		}
	})
}

func requireTook(t *testing.T, start time.Time, want time.Duration) {
	t.Helper()
	require.InEpsilon(t, want, time.Since(start), 0.02, "it took %v", time.Since(start))
}

func TestAPortHasItsSpeed(t *testing.T) {
	const mbps, perMegabyte = 800, 10 * time.Millisecond
	for name, traffic := range map[string]func(*testing.T, hosts) time.Duration{
		"out": func(t *testing.T, h hosts) time.Duration {
			writeMegabytes(t, h.a, h.b, 5)
			succeed(t, h.a, 5)
			return 5 * perMegabyte
		},
		"in": func(t *testing.T, h hosts) time.Duration {
			writeMegabytes(t, h.b, h.a, 5)
			succeed(t, h.b, 5)
			return 5 * perMegabyte
		},
		"shared by two QPs": func(t *testing.T, h hosts) time.Duration {
			c, d := sidewaytest.PairOn(t, h.near.Device, h.far.Device, sideway.ConnectOptions{})
			writeMegabytes(t, h.a, h.b, 2)
			writeMegabytes(t, c, d, 2)
			succeed(t, h.a, 2)                      // the first to post gets only its share
			return 4*perMegabyte - time.Millisecond // the other has one slice to go
		},
		"a read goes the other way": func(t *testing.T, h hosts) time.Duration {
			c, d := sidewaytest.PairOn(t, h.near.Device, h.far.Device, sideway.ConnectOptions{})
			writeMegabytes(t, h.a, h.b, 1)
			post(t, c, func(batch *sideway.RCBatch) { batch.Read(1, c.MR.Range(0, megabyte), d.MR.Remote()) })
			succeed(t, h.a, 1)
			succeed(t, c, 1)
			return perMegabyte
		},
		"the slower end decides": func(t *testing.T, h hosts) time.Duration {
			require.NoError(t, h.far.SetSpeed(1, mbps/2))
			writeMegabytes(t, h.a, h.b, 1)
			succeed(t, h.a, 1)
			return 2 * perMegabyte
		},
		"delay takes no bandwidth": func(t *testing.T, h hosts) time.Duration {
			require.NoError(t, h.far.SetDelay(1, 30*time.Millisecond))
			writeMegabytes(t, h.a, h.b, 5)
			succeed(t, h.a, 5)
			return 5*perMegabyte + 60*time.Millisecond
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				h := newHosts(t)
				require.NoError(t, h.near.SetSpeed(1, mbps))
				requireTook(t, time.Now(), traffic(t, h))
			})
		})
	}
}

func TestAPortReportsItsSpeed(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{SpeedMbps: 2500}}})
	port, err := dev.QueryPort(1)
	require.NoError(t, err)
	require.Equal(t, 2500, port.RateMbps)
}

func TestRequestsShareADelay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const delay = 5 * time.Millisecond
		h := newHosts(t)
		require.NoError(t, h.far.SetDelay(1, delay))
		start := time.Now()
		for range 10 {
			postRecv(t, h.b, h.b.MR.Range(0, 8))
			send(t, h.a, "late")
		}
		succeed(t, h.b, 10)
		requireTook(t, start, delay)
		requireNothingToPoll(t, h.a)
		succeed(t, h.a, 10)
		requireTook(t, start, 2*delay)
	})
}

func discards(t *testing.T, dev *sidewaytest.Device) uint64 {
	counters, err := dev.QueryCounters(1)
	require.NoError(t, err)
	return counters["port_xmit_discards"]
}

// lossyRun moves data in every way that RC has, and returns how many packets were lost.
func lossyRun(t *testing.T, seed uint64) (lost uint64) {
	synctest.Test(t, func(t *testing.T) {
		const size, adds = 300_000, 100
		h := newHosts(t)
		require.NoError(t, h.far.SetLoss(1, 0.05, seed))
		require.NoError(t, h.near.SetDelay(1, time.Duration(seed%2)*time.Millisecond))
		here, there := h.a.MR, h.b.MR
		sent := here.Range(0, size)
		_, _ = rand.NewChaCha8([32]byte{}).Read(sent.Bytes())

		postRecv(t, h.b, there.Range(size, size))
		post(t, h.a, func(batch *sideway.RCBatch) {
			batch.Write(1, here.Range(0, 1500), there.Remote()).Add(here.Range(1500, size-1500))
			batch.Send(2, sent)
			batch.Read(3, here.Range(size, size), there.Remote())
		})
		succeed(t, h.a, 3)
		succeed(t, h.b, 1)
		for _, got := range []sideway.Buffer{there.Range(0, size), there.Range(size, size), here.Range(size, size)} {
			require.Equal(t, sent.Bytes(), got.Bytes())
		}

		for range adds {
			post(t, h.a, func(batch *sideway.RCBatch) {
				batch.FetchAdd(4, here.Range(2*size, 8), there.Remote().Range(2*size, 8), 1)
			})
			succeed(t, h.a, 1)
		}
		require.EqualValues(t, adds, there.Bytes()[2*size], "each is executed once")
		lost = discards(t, h.near)
	})
	return lost
}

func TestRCMakesUpForSeededLoss(t *testing.T) {
	const expected = 0.05 * (3*300_000/1024 + 2*100)
	counts := map[uint64]bool{}
	for seed := range uint64(6) {
		lost := lossyRun(t, seed)
		require.InDelta(t, expected, lost, expected/2)
		require.Equal(t, lost, lossyRun(t, seed))
		counts[lost] = true
	}
	require.Greater(t, len(counts), 1)
}

func TestTotalLossExhaustsTheRetries(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHosts(t)
		require.NoError(t, h.near.SetLoss(1, 1, 0))
		writeMegabytes(t, h.a, h.b, 1)
		require.Equal(t, sideway.StatusRetryExceeded, h.a.Next(t).Status())
	})
}

func TestUCLosesWholeMessages(t *testing.T) {
	const count, size = 100, 3000
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Name: "lossy"})
	require.NoError(t, dev.SetLoss(1, 0.1, 1))
	a, b := sidewaytest.PairOn(t, dev.Device, dev.Device, sideway.ConnectOptions{})
	var qps [2]*sideway.QP
	for i, end := range []*sidewaytest.End{a, b} {
		cq, err := dev.CQBuilder().Entries(2 * count).Build()
		require.NoError(t, err)
		end.CQ = cq
		qps[i], err = end.PD.QPBuilder().Transport(qpstate.UC).SendCQ(cq).RecvCQ(cq).MaxSendWR(count).MaxRecvWR(count).Build()
		require.NoError(t, err)
	}
	require.NoError(t, sideway.ConnectPair(qps[0], qps[1], sideway.ConnectOptions{}))
	_, _ = rand.NewChaCha8([32]byte{}).Read(a.MR.Bytes())
	recvs, sends := qps[1].RecvBatch(), qps[0].Batch()
	for i := range count {
		recvs.Recv(uint64(i), b.MR.Range(i*size, size))
		sends.Send(0, a.MR.Range(i*size, size)).Imm(uint32(i))
	}
	require.NoError(t, recvs.Post())
	require.NoError(t, sends.Post())
	succeed(t, a, count)

	done := make([]sideway.Completion, count)
	arrived, err := b.CQ.Poll(done)
	require.NoError(t, err)
	require.InDelta(t, count*math.Pow(0.9, 3), arrived, 15)
	for _, c := range done[:arrived] {
		require.NoError(t, c.Err())
		number, _ := c.Imm()
		require.Equal(t, a.MR.Range(int(number)*size, size).Bytes(), b.MR.Range(int(c.ID)*size, c.Len()).Bytes())
	}
}

func TestBadRatesAreRefused(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	require.ErrorContains(t, dev.SetLoss(1, 2, 0), "such as 0.02 for 2%")
	require.ErrorContains(t, dev.SetLoss(1, math.NaN(), 0), "use 0 to 1")
	require.ErrorContains(t, dev.SetDelay(1, -time.Second), "0 for none")
	require.ErrorContains(t, dev.SetSpeed(1, -1), "0 for no limit")
	require.ErrorContains(t, dev.SetSpeed(2, 1), "has no port 2")
}
