//go:build rxe

package cm_test

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/cm"
)

// Both sides do what cmtime does: a server in another process, 100 ids at once taken through each
// step together, and for each a QP with room for one request each way. All share a PD and two CQs:
// cmtime reuses the attributes into which its first rdma_create_qp wrote them.
const (
	benchEnv         = "CM_TEST_BENCH"
	benchConnections = 100
	cmtimePort       = 7480
)

var (
	setUpSteps  = []string{"create id", "resolve addr", "resolve route", "create qp", "connect"}
	closeSteps  = []string{"disconnect", "destroy"}
	benchParams = cm.Params{}.ResponderResources(1).InitiatorDepth(1)
)

func init() { roles[benchEnv] = serveLikeCmtime }

// stepTimes is how long each of cmtime's steps took, for all connections.
type stepTimes map[string]time.Duration

// BenchmarkConnectionSetUp reports as ns/op the set-up of one connection, from making its id to
// Established, and as close-ns/op its end. One iteration is 100 connections.
func BenchmarkConnectionSetUp(b *testing.B) {
	measure := func(b *testing.B, round func(stepTimes)) {
		times := stepTimes{}
		for b.Loop() {
			round(times)
		}
		for unit, steps := range map[string][]string{"ns/op": setUpSteps, "close-ns/op": closeSteps} {
			var sum time.Duration
			for _, step := range steps {
				require.Contains(b, times, step)
				sum += times[step]
			}
			b.ReportMetric(float64(sum)/float64(b.N*benchConnections), unit)
		}
		b.Log(times)
	}
	b.Run("impl=ours", func(b *testing.B) {
		server := startChild(b, benchEnv, at(0)).addr
		keep(cm.Config{}.NewID())(b) // cmtime too has loaded the library and made its channel before it starts the clock
		measure(b, func(times stepTimes) { connectLikeCmtime(b, server, times) })
	})
	b.Run("impl=cmtime", func(b *testing.B) {
		port := strconv.Itoa(cmtimePort)
		testbed.Start(b, "cmtime", "-b", host.String(), "-p", port).AwaitCM(cmtimePort)
		row := regexp.MustCompile(`(?m)^([a-z ]+?) *: *([0-9.]+)`) // the step, and its total in ms
		measure(b, func(times stepTimes) {
			out := testbed.Run(b, "cmtime", "-s", host.String(), "-p", port, "-c", strconv.Itoa(benchConnections))
			require.NotRegexp(b, "error|fail", out)
			for _, match := range row.FindAllStringSubmatch(out, -1) {
				times[match[1]] += must(time.ParseDuration(match[2] + "ms"))
			}
		})
	})
}

// sharedQPConfig leaves its CQs to close with the default device.
func sharedQPConfig(owner *cm.ID) cm.QPConfig {
	cqs := owner.Device().CQBuilder().Entries(4 * benchConnections)
	return cm.QPConfig{PD: must(owner.PD()), SendCQ: must(cqs.Build()), RecvCQ: must(cqs.Build()), MaxSendWR: 1, MaxRecvWR: 1}
}

func connectLikeCmtime(b *testing.B, server netip.AddrPort, times stepTimes) {
	ctx, ch := patient(b), cm.NewChannel()
	ids := make([]*cm.ID, benchConnections)
	step := func(name string, start func(i int) error, ends ...cm.EventType) {
		began := time.Now()
		for i := range ids {
			check(start(i))
		}
		for _, want := range ends {
			for got := 0; got < len(ids); {
				if event := must(ch.Next(ctx)); event.Type == want {
					got++
				} else if event.Type != cm.TimewaitExit {
					b.Fatal(event.Type, event.Err)
				}
			}
		}
		times[name] += time.Since(began)
	}
	step("create id", func(i int) (err error) { ids[i], err = ch.NewID(cm.Config{}); return err })
	step("resolve addr", func(i int) error { return ids[i].StartResolveAddr(netip.AddrPort{}, server) }, cm.AddrResolved)
	step("resolve route", func(i int) error { return ids[i].StartResolveRoute() }, cm.RouteResolved)
	owner := ids[len(ids)-1] // of the PD, and so the last to close
	qp := sync.OnceValue(func() cm.QPConfig { return sharedQPConfig(owner) })
	step("create qp", func(i int) error {
		_, err := ids[i].CreateQP(qp())
		return err
	})
	step("connect", func(i int) error { return ids[i].StartConnect(benchParams) }, cm.Established)
	step("disconnect", func(i int) error { return ids[i].Disconnect() }, cm.Disconnected)
	step("destroy", func(i int) error { return ids[i].Close() })
}

func serveLikeCmtime(ctx context.Context, address string) {
	ch := cm.NewChannel()
	defer ch.Close()
	listener := must(ch.NewID(cm.Config{}))
	check(listener.Bind(netip.MustParseAddrPort(address)))
	check(listener.Listen(0))
	qp := sharedQPConfig(listener)
	fmt.Println(listener.LocalAddr())
	for {
		event, err := ch.Next(ctx)
		switch {
		case err != nil:
			return
		case event.Type == cm.ConnectRequest:
			must(event.ID.CreateQP(qp))
			check(event.ID.StartAccept(benchParams))
		case event.Err != nil:
			check(event.ID.Close())
		}
	}
}
