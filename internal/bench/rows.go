package main

import (
	"fmt"
	"slices"
	"strings"
)

var (
	null        = suite{dir: "sideway/internal/rig/nulldev", slowStart: true} // it compiles the device
	soft        = suite{dir: "sideway/internal/driver/soft"}
	streamSoft  = suite{dir: "sideway/rsocket"}
	streamRXE   = suite{dir: "sideway/rsocket", guest: true}
	cmRXE       = suite{dir: "sideway/cm", guest: true}
	endpointRXE = suite{dir: "sideway/endpoint", guest: true}
	commandRXE  = suite{dir: "sideway/internal/rig/rxebench", guest: true}
)

const (
	kib = 1 << 10
	mib = 1 << 20

	plain = "plain binding"
)

var (
	noTarget   = goal{}
	queues     = []string{"classic", "extended"}
	operations = []struct{ name, text string }{{"Write", "write"}, {"SendReceive", "send and receive"}, {"Datagram", "UD send"}}
)

func allRows() []row { return slices.Concat(targets(), untargeted()) }

// targets is the one table of the project's targets.
func targets() (rows []row) {
	add := func(r ...row) { rows = append(rows, r...) }
	for _, op := range operations {
		for _, queue := range queues {
			add(
				core(op.name, op.text, queue, 1, "fused", "plain", timeAtMost(0.9)),
				core(op.name, op.text, queue, 1, "ours", "plain", timeAtMost(1.4)),
				core(op.name, op.text, queue, 16, "ours", "c", timeAtMost(2)),
				core(op.name, op.text, queue, 16, "ours", "plain", rateAtLeast(3)),
				core(op.name, op.text, queue, 64, "ours", "c", timeAtMost(2)),
				core(op.name, op.text, queue, 64, "ours", "plain", rateAtLeast(4)),
			)
		}
	}
	add(
		emptyPoll("classic", timeAtMost(1.5)),
		emptyPoll("extended", timeAtMost(1.5)),
		twoGoroutines(1, "ours", rateAtLeast(1.8)),
		twoGoroutines(16, "ours", rateAtLeast(1.8)),

		hostRow(soft, "soft0: write, 1 MiB, one process", "`copy`", "Write/1048576/batch-1/one-process", "Write/1048576/copy", rateAtLeast(0.8)),
		streamOnSoft("Streaming", 64, rateAtLeast(1)),
		streamOnSoft("Streaming", 64*kib, rateAtLeast(1)),
		streamOnSoft("RoundTrip", 64, rateAtLeast(1)),
		streamOnSoft("RoundTrip", 64*kib, rateAtLeast(1)),

		row{"rxe0: three validated transitions", "the same, raw", timeAtMost(1.05), commandRXE,
			benchmark{Name: "Transitions", Time: "500x"}, benchmark{Name: "Transitions", Time: "500x", Side: "raw-"}},
		guestRow(cmRXE, "cm: connection set-up", "`cmtime`", "ConnectionSetUp", "cmtime", 1, rateAtLeast(1)),

		streamOnRXE("Streaming", 64, 2000, rateAtLeast(4)).withCount(20000),
		streamOnRXE("RoundTrip", 64, 2000, timeAtMost(1.25)),
		streamOnRXE("Streaming", 64*kib, 100, rateAtLeast(1)),
		streamOnRXE("Streaming", mib, 10, rateAtLeast(1)),

		guestRow(endpointRXE, "endpoint: round trip, 64 B", "`fi_pingpong`", "RoundTrip/size=64", "fi_pingpong", 2000, timeAtMost(1.1)),
		guestRow(endpointRXE, "endpoint: 64 B from 16 goroutines", "`ib_send_bw`", "MessageRate/size=64/senders=16", "ib_send_bw", 5000, rateAtLeast(2)).withCount(20000),
		guestRow(endpointRXE, "endpoint: 1 MiB, registered", "`ib_read_bw`", "Bandwidth/size=1048576", "ib_read_bw", 20, rateAtLeast(0.9)),
	)
	level := rateAtLeast(0.95)
	for _, op := range []string{"send", "write", "read"} {
		add(
			perf(op+"_bw", 64, 5000, level), perf(op+"_bw", 4*kib, 2000, level), perf(op+"_bw", mib, 20, level),
			perf(op+"_lat", 64, 1000, level), perf(op+"_lat", 4*kib, 500, level), perf(op+"_lat", mib, 10, level),
		)
	}
	add(perf("atomic_bw", 8, 5000, level), perf("atomic_lat", 8, 1000, level))
	return rows
}

// untargeted are sizes, batches and features that nothing was tuned for.
func untargeted() (rows []row) {
	add := func(r ...row) { rows = append(rows, r...) }
	for _, op := range operations {
		add(
			core(op.name, op.text, "classic", 3, "ours", "c", noTarget),
			core(op.name, op.text, "classic", 16, "fused", "plain", rateAtLeast(0)),
			core(op.name, op.text, "classic", 100, "ours", "c", noTarget),
			core(op.name, op.text, "classic", 16, "dynamic", "ours", noTarget),
		)
	}
	for _, batch := range []int{1, 16} {
		add(
			core("Scatter", "write of 3 buffers", "classic", batch, "ours", "c", noTarget),
			core("Inline", "inline write", "classic", batch, "ours", "c", noTarget),
			core("SRQ", "send and SRQ receive", "classic", batch, "ours", "c", noTarget),
		)
		many := func(qps int, impl string) string {
			return fmt.Sprintf("ManyQPs/qps=%d/batch=%d/impl=%s", qps, batch, impl)
		}
		path := fmt.Sprintf("null: write, 10,000 QPs on one CQ, batch %d", batch)
		add(
			hostRow(null, path, "one QP", many(10000, "ours"), many(1, "ours"), noTarget),
			hostRow(null, path, "C", many(10000, "ours"), many(10000, "c"), noTarget),
		)
	}
	add(
		twoGoroutines(16, "c", rateAtLeast(0)),
		oneProcessor("busy poll", "EmptyPoll/queue=classic/impl=ours"),
		oneProcessor("write, batch 1", "Write/queue=classic/batch=1/impl=ours"),

		hostRow(soft, "soft0: write, 1 MiB, two processes", "`copy`", "Write/1048576/batch-1/two-processes", "Write/1048576/copy", rateAtLeast(0)),
		streamOnSoft("Streaming", 4097, rateAtLeast(0)),
		streamOnSoft("RoundTrip", 4097, rateAtLeast(0)),
		streamOnRXE("Streaming", 4097, 1000, rateAtLeast(0)),
		guestRow(endpointRXE, "endpoint: 64 B from one goroutine", "`ib_send_bw`", "MessageRate/size=64/senders=1", "ib_send_bw", 5000, rateAtLeast(0)),
		guestRow(endpointRXE, "endpoint: vectored read, 4 KiB blocks", "`ib_read_bw`", "ReadBlocks/size=4096", "ib_read_bw", 2048, rateAtLeast(0)),
	)
	return rows
}

func hostRow(s suite, path, against, ours, baseline string, g goal) row {
	time := "100ms"
	if s == null {
		time = "10ms"
	}
	return row{path, against, g, s, benchmark{Name: ours, Time: time}, benchmark{Name: baseline, Time: time}}
}

// guestRow runs a fixed count, since finding one by trial takes too long under emulation.
func guestRow(s suite, path, against, name, impl string, count int, g goal) row {
	time := fmt.Sprint(count, "x")
	return row{"rxe0: " + path, against, g, s, benchmark{Name: name + "/impl=ours", Time: time}, benchmark{Name: name + "/impl=" + impl, Time: time}}
}

// withCount gives ours a count of its own, where it would otherwise be over in a moment.
func (r row) withCount(count int) row {
	r.ours.Time = fmt.Sprint(count, "x")
	return r
}

func core(name, text, queue string, batch int, impl, baseline string, g goal) row {
	path := fmt.Sprintf("null: %s, %s, batch %d", text, queue, batch) + map[string]string{"fused": ", one crossing", "dynamic": ", dynamic API"}[impl]
	name = fmt.Sprintf("%s/queue=%s/batch=%d/impl=", name, queue, batch)
	return hostRow(null, path, map[string]string{"c": "C", "plain": plain, "ours": "typed API"}[baseline], name+impl, name+baseline, g)
}

func emptyPoll(queue string, g goal) row {
	name := "EmptyPoll/queue=" + queue + "/impl="
	return hostRow(null, "null: empty poll, "+queue, "bare cgo call", name+"ours", name+"cgo", g)
}

func twoGoroutines(batch int, impl string, g goal) row {
	name := func(n int) string { return fmt.Sprintf("Goroutines/batch=%d/goroutines=%d/impl=%s", batch, n, impl) }
	path := fmt.Sprintf("null: two goroutines, batch %d", batch) + map[string]string{"c": ", both loops in C"}[impl]
	return hostRow(null, path, "one goroutine", name(2), name(1), g)
}

// oneProcessor shows what asynchronous preemption costs a loop that never blocks.
func oneProcessor(text, name string) row {
	r := hostRow(null, "null: "+text+", GOMAXPROCS=1", "`asyncpreemptoff=1`", name, name, noTarget)
	r.ours.Env, r.baseline.Env = "GOMAXPROCS=1 GODEBUG=", "GOMAXPROCS=1 GODEBUG=asyncpreemptoff=1"
	return r
}

func stream(kind string, size int) (path, name string) {
	text := map[string]string{"Streaming": "streaming", "RoundTrip": "round trip"}[kind]
	return fmt.Sprintf("rsocket: %s, %s", text, bytesText(size)), fmt.Sprintf("%s/size=%d/buffer=131072", kind, size)
}

func streamOnSoft(kind string, size int, g goal) row {
	path, name := stream(kind, size)
	return hostRow(streamSoft, "soft0: "+path, "loopback TCP", name+"/impl=ours", name+"/impl=tcp", g)
}

func streamOnRXE(kind string, size, count int, g goal) row {
	path, name := stream(kind, size)
	return guestRow(streamRXE, path, "`rstream`", name, "rstream", count, g)
}

func perf(test string, size, count int, g goal) row {
	path := fmt.Sprintf("`sideway perf %s`, %s", test, bytesText(size))
	if strings.HasSuffix(test, "_lat") {
		path += ", median"
	}
	return guestRow(commandRXE, path, "`ib_"+test+"`", fmt.Sprintf("Perf/test=%s/size=%d", test, size), "perftest", count, g)
}

func bytesText(size int) string {
	switch {
	case size%mib == 0:
		return fmt.Sprint(size/mib, " MiB")
	case size%kib == 0:
		return fmt.Sprint(size/kib, " KiB")
	}
	return fmt.Sprint(size, " B")
}
