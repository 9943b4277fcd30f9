package sideway_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func hasDirectPath(dev *sideway.Device) bool { return bridge.QuirksOf(dev).HasMLX5DV }

func openDirect(t *testing.T) *sideway.Device {
	dev := sidewaytest.Open(t)
	if !hasDirectPath(dev) {
		requireWords(t, errOf(dev.CQBuilder().Direct(true).Build()), "only mlx5 devices")
		t.Skip("the device has no direct path")
	}
	return dev
}

func TestDirectPathIsChosenByBuilderAndEnvironment(t *testing.T) {
	dev := sidewaytest.Open(t)
	pd := must(dev.AllocPD())
	usual := sideway.ProviderPath
	if dev.Name() == sideway.SoftDevice {
		usual = sideway.SoftwarePath
	}
	best := usual
	if hasDirectPath(dev) {
		best = sideway.DirectPath
	}
	for value, want := range map[string]sideway.DataPath{"": usual, "0": usual, "1": best, " TRUE ": best} {
		t.Setenv(sideway.DirectEnv, value)
		cq := must(dev.CQBuilder().Build())
		require.Equal(t, want, cq.DataPath(), "%q", value)
		require.Equal(t, want, must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).Build()).DataPath())
		require.Equal(t, want, must(pd.SRQBuilder().Build()).DataPath())
		require.Equal(t, usual, must(dev.CQBuilder().Direct(false).Build()).DataPath())

		cq, err := dev.CQBuilder().Direct(true).Build()
		if hasDirectPath(dev) {
			require.Equal(t, sideway.DirectPath, cq.DataPath())
		} else {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			requireRefused(t, err, dev.Name(), "only mlx5 devices")
		}
	}
	t.Setenv(sideway.DirectEnv, "fast")
	requireRefused(t, errOf(dev.CQBuilder().Build()), `$SIDEWAY_DIRECT is "fast"`, "1 or 0")
}

func TestUnknownLayoutMeansTheProvidersPath(t *testing.T) {
	dev := openDirect(t)
	t.Setenv(sideway.DirectEnv, "1")
	for name, value := range map[string]string{"MLX5_CQE_SIZE": "128", "MLX5_QP_SIGNATURE": "1", "MLX5_SRQ_SIGNATURE": "1"} {
		t.Run(name, func(t *testing.T) {
			pd, earlier := must(dev.AllocPD()), must(dev.CQBuilder().Build())
			t.Setenv(name, value)
			require.Equal(t, sideway.ProviderPath, must(dev.CQBuilder().Build()).DataPath())
			requireRefused(t, errOf(dev.CQBuilder().Direct(true).Build()), name, "unset it")
			if name == "MLX5_QP_SIGNATURE" {
				require.Error(t, errOf(pd.QPBuilder().SendCQ(earlier).RecvCQ(earlier).Build()))
			}
		})
	}
}

func TestEachQueueOfAQPFollowsItsOwnCQ(t *testing.T) {
	s := setup{dev: openDirect(t)}
	for _, sendsDirect := range []bool{false, true} {
		mixed := s
		mixed.qp = func(b sideway.QPBuilder) sideway.QPBuilder {
			return b.SendCQ(must(s.dev.CQBuilder().Direct(sendsDirect).Build())).RecvCQ(must(s.dev.CQBuilder().Direct(!sendsDirect).Build()))
		}
		a, b := mixed.pair(t)
		for _, e := range []*side{a, b} {
			e.sendCQ, e.recvCQ = e.qp.SendCQ(), e.qp.RecvCQ()
		}
		for range 2 {
			exchange(t, a, b)
			exchange(t, b, a)
			a.recv(0, a.mr.All())
			require.NoError(t, a.qp.Drain(patient(t)))
			requireFlushed(t, pollAll(t, a.recvCQ), 1)
			reconnect(t, a, b)
		}
	}
}

func TestSRQAndItsCQNeedTheSamePath(t *testing.T) {
	dev := openDirect(t)
	pd := must(dev.AllocPD())
	for _, direct := range []bool{false, true} {
		cq, srq := must(dev.CQBuilder().Direct(direct).Build()), must(pd.SRQBuilder().Direct(!direct).Build())
		requireRefused(t, errOf(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).SRQ(srq).Build()), "the same Direct")
	}
}

// The first QPs of a device get a register each, and the later ones share libmlx5's.
func TestManyDirectQPsAllRingTheirDoorbells(t *testing.T) {
	dev := openDirect(t)
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Entries(1000).Direct(true).Build())
	for id := range uint64(80) {
		qp := must(shallow(pd.QPBuilder()).SendCQ(cq).RecvCQ(cq).Build())
		require.NoError(t, sideway.ConnectPair(qp, qp, sideway.ConnectOptions{Access: sideway.RemoteWrite}))
		batch := qp.Batch()
		batch.Write(id, sideway.Buffer{}, sideway.RemoteBuffer{})
		require.NoError(t, batch.Post())
		c := sidewaytest.Next(t, cq)
		require.NoError(t, c.Err())
		require.Equal(t, id, c.ID)
	}
}

func TestQPThatLeavesASharedCQTakesNothingOfItsNeighbours(t *testing.T) {
	ends := map[string]func(*sideway.QP) error{
		"Close": (*sideway.QP).Close,
		"RESET": func(qp *sideway.QP) error { return qp.Modify(to(qpstate.Reset)) },
	}
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			if name == "RESET" {
				sidewaytest.Needs(t, sidewaytest.QPReuse)
			}
			s := &setup{}
			client, pool := s.reset(t), s.reset(t)
			srq := must(pool.pd.SRQBuilder().MaxWR(7).Build())
			builder := pool.pd.QPBuilder().SendCQ(pool.sendCQ).RecvCQ(pool.recvCQ).MaxSendWR(1).SRQ(srq)
			stays, recvs := must(builder.Build()), srq.RecvBatch()
			sidewaytest.Connect(t, client.qp, stays, sideway.ConnectOptions{})
			for range 4 { // together they use more receives than the SRQ holds
				other, goes := s.reset(t), must(builder.Build())
				sidewaytest.Connect(t, other.qp, goes, sideway.ConnectOptions{})
				for id := range uint64(6) {
					recvs.Recv(id, pool.mr.Range(8*int(id), 8))
					require.NoError(t, recvs.Post())
					sender := []*side{client, other}[id%2]
					sender.mustPost(func(s *sideway.Batch) { s.Send(id, sideway.Buffer{}) })
					sender.sent(id, sideway.OpSend)
					sender.awaitArrival()
				}
				require.NoError(t, end(goes))
				for _, id := range []uint64{0, 2, 4} {
					c := sidewaytest.Next(t, pool.recvCQ)
					for c.QPNum() == goes.Num() {
						require.False(t, testbed.ConnectX(), "mlx5 drops these")
						c = sidewaytest.Next(t, pool.recvCQ)
					}
					require.NoError(t, c.Err())
					require.Equal(t, id, c.ID)
				}
				pollAll(t, pool.recvCQ)
			}
		})
	}
}
