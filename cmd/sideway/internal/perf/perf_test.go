package perf

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestEveryTestMovesVerifiedData(t *testing.T) {
	for _, test := range Tests() {
		t.Run(test.String(), func(t *testing.T) {
			plan := planOf(test.String(), func(p *Plan) {
				if p.Iterations = 5; test.Operation != Atomic {
					p.Sizes = []int{1, 4097, 20000}
				}
			})
			needs(t, plan)
			results := loopback(t, side(t), plan)
			require.Len(t, results, len(plan.Sizes))
			for i, r := range results {
				require.Equal(t, plan.Sizes[i], r.Size)
				require.EqualValues(t, 5, r.Messages)
				require.InEpsilon(t, 5*float64(r.Size)/r.Seconds/(1<<20), r.MiBPerSec, 1e-9)
				require.InEpsilon(t, r.MiBPerSec*(1<<20)*8/1e9, r.GbitPerSec, 1e-9)
				require.Equal(t, test.Latency, r.Latency != nil)
				if test.Latency {
					trips := map[bool]float64{true: 1, false: 2}[test.isReadOrAtomic()]
					require.InEpsilon(t, r.Seconds*1e6/5/trips, r.Latency.Mean, 1e-6)
					require.Equal(t, test.Verbs() && !test.isReadOrAtomic() && r.Size == 1, r.Inline)
				}
			}
		})
	}
}

func TestUnreliableTransports(t *testing.T) {
	for _, c := range []struct {
		test      string
		transport qpstate.Transport
	}{{"send_bw", qpstate.UD}, {"send_lat", qpstate.UD}, {"send_bw", qpstate.UC}, {"write_bw", qpstate.UC}, {"write_lat", qpstate.UC}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			plan := planOf(c.test, func(p *Plan) { p.Transport, p.Sizes = c.transport, []int{1000} })
			needs(t, plan)
			r := loopback(t, side(t), plan)[0]
			require.EqualValues(t, 20, r.Messages)
			require.Zero(t, r.Lost)
		})
	}
}

// Some of these would fill the send queue with unsignaled requests, if taken literally.
func TestAnyDepthListAndSignalingFinishes(t *testing.T) {
	for _, c := range [][4]int{{1, 1, 0, 1}, {4, 3, 4, 1}, {8, 8, 100, 2}, {7, 2, 5, 3}, {16, 5, 1, 1}} {
		for _, test := range []string{"send_bw", "atomic_bw"} {
			t.Run(fmt.Sprint(test, c), func(t *testing.T) {
				plan := planOf(test, func(p *Plan) {
					p.TxDepth, p.PostList, p.SignalEvery, p.QPs = c[0], c[1], c[2], c[3]
					p.Sizes, p.Iterations, p.CompareSwap = []int{8}, 71, true
				})
				needs(t, plan)
				require.EqualValues(t, 71*c[3], loopback(t, side(t), plan)[0].Messages)
			})
		}
	}
	for _, test := range []string{"send_lat", "write_lat", "read_lat"} {
		loopback(t, side(t), planOf(test, func(p *Plan) { p.TxDepth, p.RxDepth = 1, 1 }))
	}
}

func TestDurationEndsARound(t *testing.T) {
	for _, test := range []string{"write_bw", "send_bw", "send_lat", "stream_bw"} {
		plan := planOf(test, func(p *Plan) {
			p.Iterations, p.Duration, p.Sizes = 0, 20*time.Millisecond, []int{64}
			if p.Test.Verbs() && !p.Test.Latency {
				p.QPs = 2
			}
		})
		r := loopback(t, side(t), plan)[0]
		require.GreaterOrEqual(t, r.Seconds, 0.02, test)
		require.Positive(t, r.Messages, test)
	}
}

func TestEventsAndOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	s := side(t)
	loopback(t, s, planOf("write_lat", nil))
	loopback(t, s, planOf("send_lat", nil))
	s.Events = true
	loopback(t, s, planOf("send_lat", nil))
	loopback(t, s, planOf("send_bw", func(p *Plan) { p.Sizes = []int{64} }))
	require.ErrorContains(t, s.Loopback(bounded(t), planOf("write_lat", nil)), "drop -e")
}

func TestSizesMustFitThePorts(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	s := side(t)
	s.Options.MTU = mtu.MTU512
	plan := planOf("send_bw", func(p *Plan) { p.Transport, p.Sizes = qpstate.UD, []int{512, 513} })
	require.ErrorContains(t, s.Loopback(bounded(t), plan), "at most 512 bytes, not 513")
	s.Trim = true
	results := loopback(t, s, plan)
	require.Len(t, results, 1)
	require.Equal(t, 512, results[0].MTU)
}

func TestInlineIsTriedByDefaultAndRequiredWhenAsked(t *testing.T) {
	s := Side{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{MaxInlineData: 32}).Device}
	results := loopback(t, s, planOf("send_lat", func(p *Plan) { p.Sizes = []int{32, 64} }))
	require.True(t, results[0].Inline)
	require.False(t, results[1].Inline)
	require.ErrorContains(t, s.Loopback(bounded(t), planOf("send_lat", func(p *Plan) { p.Sizes, p.Inline = []int{64}, 64 })), "nline")
}

// If every fifth of the warm-up's 16 answers were signaled, its last would not be. The device
// fails the test if the buffer is filled for the next round before that answer has completed.
func TestAnAnswersBufferIsNotFilledAgainBeforeItCompletes(t *testing.T) {
	for _, test := range []string{"send_lat", "write_lat"} {
		s := Side{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device}
		require.Len(t, loopback(t, s, planOf(test, func(p *Plan) { p.Sizes, p.SignalEvery = []int{1024}, 5 })), 1)
	}
}

func TestAPostListIsOneCall(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect) // cm posts requests of its own on iWARP
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	loopback(t, Side{Device: dev.Device}, planOf("write_bw", func(p *Plan) { p.Sizes, p.Iterations, p.PostList = []int{64}, 1600, 16 }))
	require.Equal(t, 1+100, dev.Calls(sidewaytest.PostSend), "the warm-up, and the round")
}

// The software device carries a request out as it is posted, so one goroutine can play both sides.
func TestLoopsDoNotAllocate(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	const count = 40
	s, ctx := Side{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device}, bounded(t)
	for _, test := range slices.DeleteFunc(Tests(), func(test Test) bool { return !test.Verbs() }) {
		near, far := net.Pipe()
		var ends [2]*verbsTest
		var joining errgroup.Group
		for i, r := range []*session{s.session(near, true), s.session(far, false)} {
			r.plan, r.port = planOf(test.String(), nil), must(r.choosePort())
			ends[i] = &verbsTest{session: r, size: 8}
			joining.Go(func() error { return r.setUp(ctx, ends[i]) })
		}
		require.NoError(t, joining.Wait())
		client, server, m := ends[0], ends[1], ends[0].newMeter(8, count, 0)
		awaitPeer := func() error {
			if test.isReadOrAtomic() {
				return client.awaitPeer(ctx)
			}
			return cmp.Or(server.awaitPeer(ctx), server.postOne(), client.awaitPeer(ctx))
		}
		alloctest.RequireNone(t, 20, func() {
			if test.Latency {
				m.elapsed = 0
				must(m.timeExchanges(func(bool) error { return client.postOne() }, awaitPeer))
				return
			}
			client.qps[0].posted, client.qps[0].completed = 0, 0
			if must(client.sendAll(ctx, m)); test.Operation == Send {
				server.received = 0
				must(0, server.receiveUpTo(ctx, count))
			}
		})
	}
}

func TestLostDatagramsAreCounted(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	client, server := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
	// One list of 16 meets 4 receives.
	plan := planOf("send_bw", func(p *Plan) { p.Transport, p.RxDepth, p.PostList, p.Iterations = qpstate.UD, 4, 16, 16 })
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var r Result
	clientErr, serverErr := pair(t, Side{Device: client.Device, Finished: func(got Result) { r = got }}, Side{Device: server.Device}, plan)
	require.NoError(t, clientErr)
	require.NoError(t, serverErr)
	require.Positive(t, r.Lost)
	require.InEpsilon(t, float64(16-r.Lost)/r.Seconds, r.MessageRate, 1e-9)
}

func TestOnlyTheNeededRightIsGranted(t *testing.T) {
	for test, want := range map[string][2]sideway.Access{
		"send_bw": {0, 0}, "write_bw": {0, sideway.RemoteWrite}, "write_lat": {sideway.RemoteWrite, sideway.RemoteWrite},
		"read_lat": {0, sideway.RemoteRead}, "atomic_bw": {0, sideway.RemoteAtomic},
	} {
		for i, client := range []bool{true, false} {
			v := verbsTest{session: &session{plan: planOf(test, nil), client: client}}
			v.op = v.plan.Test.Operation
			require.Equal(t, want[i], v.remoteAccess(), test)
		}
	}
}

func TestAnAddressOffTheRDMANetworkYieldsToThePorts(t *testing.T) {
	server := Side{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device, Address: netip.MustParseAddr("198.51.100.9")}
	conn, _ := net.Pipe()
	s := server.session(conn, false)
	s.port = must(s.choosePort())
	require.Equal(t, must(cm.PortAddr(s.Device, 1)), must(s.localAddr(netip.Addr{})))
}

func TestTheServersZoneGivesWayToTheClients(t *testing.T) {
	gids := gid.Table{{GID: gid.MustParse("10.9.0.1"), Type: gid.RoCEv2, Netdev: "near0"}, {Index: 1, GID: gid.MustParse("fe80::1"), Type: gid.RoCEv2, Netdev: "near0"}}
	conn, _ := net.Pipe()
	s := Side{Device: sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{GIDs: gids}}}).Device}.session(conn, true)
	s.port = must(s.choosePort())
	source, server, err := s.dialAddrs("[fe80::2%far7]:9")
	require.NoError(t, err)
	require.Equal(t, "fe80::1%near0 [fe80::2%near0]:9", source+" "+server)
}

func TestBothWaysAndThroughTheConnectionManager(t *testing.T) {
	for _, c := range []struct {
		test      string
		transport qpstate.Transport
	}{
		{"send_bw", qpstate.RC}, {"write_bw", qpstate.RC}, {"read_bw", qpstate.RC}, {"atomic_bw", qpstate.RC},
		{"send_bw", qpstate.UD}, {"send_lat", qpstate.UD}, {"write_lat", qpstate.RC}, {"read_lat", qpstate.RC},
	} {
		for _, byCM := range []bool{false, true} {
			t.Run(fmt.Sprint(c, byCM), func(t *testing.T) {
				plan := planOf(c.test, func(p *Plan) { p.Transport, p.CM, p.Sizes = c.transport, byCM, []int{8} })
				plan.Iterations, plan.RxDepth = 5, 32
				needs(t, plan)
				want := plan.Iterations
				if !plan.Test.Latency {
					plan.Bidirectional, plan.QPs = true, 2
					want *= 4
				}
				s := side(t)
				s.Events = c.test != "write_lat"
				r := loopback(t, s, plan)[0]
				require.Equal(t, want, r.Messages)
				require.Zero(t, r.Lost)
				require.Positive(t, r.MTU)
			})
		}
	}
}

func TestBothWaysReceivesAreReplacedWhileSending(t *testing.T) {
	plan := planOf("send_bw", func(p *Plan) { p.Bidirectional, p.Sizes, p.RxDepth, p.Iterations = true, []int{8}, 16, 100 })
	require.EqualValues(t, 200, loopback(t, side(t), plan)[0].Messages)
}

func TestBothWaysTheRatesAreAdded(t *testing.T) {
	client := roundCounts{Messages: 100, Elapsed: time.Second, Lost: 20}
	server := roundCounts{Messages: 100, Elapsed: 2 * time.Second, Lost: 10}
	r := (&meter{size: 1 << 20}).result(Test{Operation: Send}, client, server)
	require.Equal(t, Result{Size: 1 << 20, Messages: 200, Seconds: 2, Lost: 30, MessageRate: 90 + 40, MiBPerSec: 130, GbitPerSec: r.GbitPerSec}, *r)
}
