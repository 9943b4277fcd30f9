package main

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// serve starts a server, and returns it and its address.
func serve(t testing.TB, args ...string) (*process, string) {
	bind := "127.0.0.1"
	if testbed.InfiniBand() { // no interface lists the model's IPoIB address, which is a loopback one
		bind = host(t)
	}
	server := start(t, append([]string{"sideway", "perf", "--bind", bind, "-p", "0"}, args...)...)
	address, _, _ := strings.Cut(server.await(t, "waiting for a client on "), ",")
	return server, address
}

func TestSizes(t *testing.T) {
	for text, want := range map[string][]int{
		"64K": {65536}, " 1 MiB ": {1 << 20}, "64,4kb,1M": {64, 4096, 1 << 20}, "0x1b": {27}, "1.5K": {1536}, "010": {10}, "1g": {1 << 30}, "100B": {100}, "64,512": {64, 512},
		"": nil, "-1": nil, "0": nil, "1.5": nil, "2G": nil, "4,096": nil, "65,536": nil, "64,": nil, "1e3": nil, strings.Repeat("9", 400): nil,
	} {
		var got []int
		if err := (sizes{&got}).Set(text); want == nil {
			require.Error(t, err, text)
		} else {
			require.NoError(t, err, text)
			require.Equal(t, want, got)
		}
	}
}

func TestPerftestsFlags(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	slot := must(must(sidewaytest.Open(t).QueryGIDs(1)).Select()).Index
	line := "perf ib_write_bw --loopback -F --ib-dev " + device() + " -i 1 -x " + fmt.Sprintf("%#x", slot) + " -c uc -m 512 -s 64,2K -n 10 -q 2 -t 16 -l 4 -Q 2 --inline_size 64 --tclass=104 --flow_label 0x12345 -S 1 -u 0xe --report_gbits"
	require.Regexp(t, `^write_bw on \w+, UC, MTU 512, QPs 2, depth 16, post list 4, \w+ path\n +bytes +messages +Gbit/s +Mmsg/s\n +64 +20 .*\n +2048 +20 .*\n$`,
		command(t, strings.Fields(line)...).exits(t, 0).stdout)
	run := decoded[perfReport](t, command(t, strings.Fields(line+" --json")...).exits(t, 0)).Runs[0]
	require.EqualValues(t, 104, run.TrafficClass)
	require.True(t, run.Results[0].Inline)
	require.False(t, run.Results[1].Inline)

	all := decoded[perfReport](t, command(t, "perf", "send", "lat", "--loopback", "-c", "UD", "-m", "1024", "-a", "-n", "1", "-r", "4", "-e", "--json").exits(t, 0)).Runs[0]
	require.Equal(t, []int{2, 4, 8, 16, 32, 64, 128, 256, 512, 1024}, all.Sizes)
	require.Len(t, all.Results, 10)

	for _, flag := range []string{"-x99", "-i9", "-dnope0"} {
		r := command(t, "perf", "read_lat", "--loopback", flag, "--json").exits(t, exitFailure)
		require.Equal(t, r.stderr, "sideway: "+decoded[outcome](t, r).Error+"\n")
	}
}

func TestAnAtomicByItsOpcode(t *testing.T) {
	for opcode, want := range map[string]bool{"IBV_WR_ATOMIC_CMP_AND_SWP": true, "IBV_WR_ATOMIC_FETCH_AND_ADD": false} {
		got := !want
		require.NoError(t, atomicKind{&got}.Set(opcode))
		require.Equal(t, want, got)
	}
}

func TestCommandLinesWrittenForPerftest(t *testing.T) {
	run := func(line string) *perfRun {
		t.Helper()
		return decoded[perfReport](t, command(t, strings.Fields("perf --loopback --json -s 64 -n 5 --bind "+host(t)+" "+line)...).exits(t, 0)).Runs[0]
	}
	run("ib_write_bw --report_gbit --noPeak -N --CPU-freq --perform_warm_up --use_old_post_send --force-link=Ethernet -f 1 -z")
	run("ib_read_bw --ib-d=" + device() + " --outs=2 --retry_count 7 --disable_pcie_relaxed")
	require.Equal(t, 3, run("ib_send_bw --post 3 --qp 1 --qp-t 14").PostList)
	require.Zero(t, run("ib_write_bw -D 10ms").Iterations)
	if sidewaytest.Has(t, sidewaytest.UD) {
		require.Len(t, run("ib_send_bw -c UD -m 256 -a").Sizes, 8)
	}

	both := run("ib_write_bw -b -R -T 104 -q 2")
	require.EqualValues(t, 104, both.TrafficClass)
	require.EqualValues(t, 5*2*2, both.Results[0].Messages)
}

func TestTwoProcessesSendBothWaysThroughTheConnectionManager(t *testing.T) {
	server, address := serve(t, "send_bw", "-b", "-R", "--json")
	client := command(t, "perf", "send_bw", "-b", "-R", "-m", "512", "-s", "100", "-n", "10", "-r", "16", "--json", address).exits(t, 0)
	require.JSONEq(t, client.stdout, server.wait().exits(t, 0).stdout)
	require.Contains(t, client.stderr, "--mtu has no effect")
}

func TestPerfUsesTheConnectionManagerWhereNothingElseConnects(t *testing.T) {
	r := command(t, "perf", "write_bw", "--loopback", "--bind", host(t), "-n", "5", "--json").exits(t, 0)
	require.Equal(t, !sidewaytest.Has(t, sidewaytest.ManualConnect), decoded[perfReport](t, r).Runs[0].CM)
}

func TestALinkLocalGIDCarriesAStream(t *testing.T) {
	if testbed.OnModel() {
		t.Skip("no interface of the host has the model's link-local address")
	}
	command(t, "perf", "stream_lat", "--loopback", "-x", "0", "-n", "1").exits(t, 0)
}

func TestBothSidesReportTheResult(t *testing.T) {
	server, address := serve(t, "send_lat", "--json", "-s", "100")
	client := command(t, "perf", "send_lat", address, "-s", "100", "-n", "10", "--json").exits(t, 0)
	require.JSONEq(t, client.stdout, server.wait().exits(t, 0).stdout)
	for _, field := range strings.Fields("device runs test connection results bytes messages seconds lost mib_per_sec gbit_per_sec messages_per_sec latency_us min p50 p90 p99 p99_9 max mean stddev") {
		require.Contains(t, client.stdout, `"`+field+`":`)
	}
}

func TestAMismatchFailsBothSides(t *testing.T) {
	for sides, want := range map[string]string{
		"write_bw -s 4K, read_bw -s 4K": "the server runs write_bw, but the client read_bw",
		"write_bw -s 4K, write_bw":      "--size is 4096 on the server, but 65536 on the client",
		"write_bw -a, write_bw -n 1":    "the server has -a, but the client does not",
	} {
		own, client, _ := strings.Cut(sides, ",")
		server, address := serve(t, strings.Fields(own)...)
		require.Contains(t, command(t, append(append([]string{"perf"}, strings.Fields(client)...), address)...).exits(t, exitFailure).stderr, want)
		require.Contains(t, server.wait().exits(t, exitFailure).stderr, want)
	}
}

func TestNoServerAndABusyPort(t *testing.T) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	address := listener.Addr().String()
	require.Contains(t, command(t, "perf", "server", "--bind", address).exits(t, exitFailure).stderr, "choose another port")
	require.NoError(t, listener.Close())
	require.Contains(t, command(t, "perf", "write_bw", address, "--timeout", "1").exits(t, exitFailure).stderr, "start `sideway perf server` there")
}
