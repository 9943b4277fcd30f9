package main

import (
	"fmt"
	"slices"
)

var (
	verbsOnModel   = suite{"sideway/internal/rig/mlx5bench", model}
	compareOnModel = suite{"sideway/internal/rig/compare", model}
	compareOnSoft  = suite{"sideway/internal/rig/compare", soft}
	transferOnSoft = suite{"sideway/transfer", soft}
	streamOnRXE    = suite{"sideway/rsocket", rxe}
	endpointOnRXE  = suite{"sideway/endpoint", rxe}
	cmOnRXE        = suite{"sideway/cm", rxe}
	commandOnRXE   = suite{"cmd/sideway", rxe}
)

// allRows returns the project's benchmarks and targets.
func allRows() []row {
	return slices.Concat(directRows(), providerRows(), setUpRows(), rowsAgainstTCP(), transferRows(), softRoCERows())
}

func directRows() []row {
	const impl = "direct"
	level := rateAtLeast(1)
	return []row{
		verbs("direct: write, batch 1", level, write(impl, 1)),
		verbs("direct: write, batch 1, `PostAndPoll`", rateAtLeast(1.4), write(impl+"-fused", 1)),
		verbs("direct: write, batch 16", rateAtLeast(2), write(impl, 16)),
		verbs("direct: write, batch 64", rateAtLeast(2), write(impl, 64)),
		verbs("direct: write, other batches", level, batches("Write/queue=classic", impl, 3, 100)),
		verbs("direct: empty poll", level, []pair{versus("c", "EmptyPoll/queue=classic", impl, modelWindows)}),
		verbs("direct: send and receive", level, batches("SendReceive/queue=classic", impl, 1, 16)),
		verbs("direct: send and SRQ receive", level, batches("SRQ/queue=classic", impl, 1, 16)),
		verbs("direct: inline write", level, batches("Inline/queue=classic", impl, 1, 16)),
		verbs("direct: write of 3 buffers", level, batches("Scatter/queue=classic", impl, 1, 16)),
		verbs("direct: read", level, batches("Read/queue=classic", impl, 1, 16)),
		verbs("direct: UD send", level, batches("Datagram/queue=classic", impl, 1, 16)),
		verbs("direct: write, 10,000 QPs in turn", level, []pair{versus("c", "ManyQPs/batch=1", impl, "20x")}),
	}
}

func providerRows() []row {
	const impl = "provider"
	perf := func(postList int, g target) row {
		path := fmt.Sprintf("`sideway perf write_bw`, post list %d", postList)
		return row{path, "`ib_write_bw`", g, verbsOnModel, []pair{versus("perftest", fmt.Sprint("Perf/list=", postList), impl, "1x")}}
	}
	return []row{
		verbs("libmlx5: write, batch 1", timeAtMost(2.9), write(impl, 1)),
		verbs("libmlx5: write, batch 16", timeAtMost(1.45), write(impl, 16)),
		verbs("libmlx5: write, batch 64", timeAtMost(1.3), write(impl, 64)),
		verbs("libmlx5: write, batch 16, extended queues", showTime, batches("Write/queue=extended", impl, 16)),
		perf(1, showTime),
		perf(16, timeAtMost(1.3)),
	}
}

func setUpRows() []row {
	setUp := pair{
		ours:     benchmark{"ConnectAndClose/connections=100/processes=2/impl=rsocket", "300x"},
		baseline: benchmark{"Cmtime", "3x"},
	}
	return []row{
		{"rsocket: connect and close", "`cmtime`", timeAtMost(1.5), compareOnModel, []pair{setUp}},
	}
}

func rowsAgainstTCP() []row {
	tcp := func(impl, text, name string, g target) row {
		return row{impl + ": " + text, "loopback TCP", g, compareOnSoft, []pair{versus("tcp", name+"/processes=2", impl, "150ms")}}
	}
	return []row{
		tcp("rsocket", "round trip, 64 B", "RoundTrip/size=64", rateAtLeast(5)),
		tcp("rsocket", "round trips on 64 connections", "ManyConnections/connections=64", rateAtLeast(4)),
		tcp("rsocket", "streaming, 64 KiB", "Streaming/size=65536", rateAtLeast(1)),
		tcp("endpoint", "round trip, 64 B", "RoundTrip/size=64", rateAtLeast(1)),
		tcp("endpoint", "round trip, 64 KiB", "RoundTrip/size=65536", rateAtLeast(2)),
		tcp("endpoint", "round trip, 1 MiB", "RoundTrip/size=1048576", rateAtLeast(1)),
	}
}

// transferRows compares transfers over several ports with one. The ports' speeds are capped, and the targets
// are 90% of their sum: 3.6 for four, and 3.15 for three and a half.
func transferRows() []row {
	ports := func(text, name string, g target) row {
		p := pair{ours: benchmark{"Paths/" + name, "4x"}, baseline: benchmark{"Paths/one", "1x"}}
		return row{"transfer: " + text, "one port", g, transferOnSoft, []pair{p}}
	}
	return []row{
		ports("four ports", "four", rateAtLeast(3.6)),
		ports("four ports, one half as fast", "uneven", rateAtLeast(3.15)),
	}
}

// softRoCERows have no targets, since they mostly measure the emulator. Each runs a fixed count, because
// finding one by trial takes too long there.
func softRoCERows() []row {
	tool := func(s suite, path, tool, name, count string) row {
		return row{path, "`" + tool + "`", showTime, s, []pair{versus(tool, name, "ours", count)}}
	}
	return []row{
		{"`sideway perf write_bw`, 4 KiB", "`perftest`", showTime, commandOnRXE, []pair{versus("perftest", "Perf/write_bw/size=4096/list=1", "provider", "2000x")}},
		tool(cmOnRXE, "cm: connection set-up", "cmtime", "ConnectionSetUp", "1x"),
		tool(streamOnRXE, "rsocket: round trip, 64 B", "rstream", "RoundTrip/size=64/buffer=131072", "2000x"),
		tool(streamOnRXE, "rsocket: streaming, 64 KiB", "rstream", "Streaming/size=65536/buffer=131072", "100x"),
		tool(endpointOnRXE, "endpoint: round trip, 64 B", "fi_pingpong", "RoundTrip/size=64", "2000x"),
	}
}

// modelWindows is how many windows of requests a benchmark on the model times. It reports the quickest.
const modelWindows = "150x"

// versus pairs two benchmarks whose names differ only in impl.
func versus(baseline, name, impl, time string) pair {
	return pair{ours: benchmark{name + "/impl=" + impl, time}, baseline: benchmark{name + "/impl=" + baseline, time}}
}

// batches pairs a benchmark with C at each batch size.
func batches(name, impl string, sizes ...int) (pairs []pair) {
	for _, size := range sizes {
		p := versus("c", fmt.Sprint(name, "/batch=", size), impl, modelWindows)
		p.name = fmt.Sprint("batch ", size)
		pairs = append(pairs, p)
	}
	return pairs
}

func write(impl string, batch int) []pair { return batches("Write/queue=classic", impl, batch) }

func verbs(path string, g target, pairs []pair) row { return row{path, "C", g, verbsOnModel, pairs} }
