package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"slices"
	"strings"
)

const unknown = "unknown"

// describe prints the machine and the method.
func (r *runner) describe(ctx context.Context, rows []row, out io.Writer) {
	ask := func(name string, args ...string) string {
		answer, err := exec.CommandContext(ctx, name, args...).Output()
		if err != nil {
			return unknown
		}
		line, _, _ := strings.Cut(string(answer), "\n")
		return line
	}
	fmt.Fprintf(out, "- Machine: %s, %d processors, %s; load average %s at the start.\n",
		find("/proc/cpuinfo", `model name\s*: (.*)`), runtime.NumCPU(), ask("uname", "-srm"), find("/proc/loadavg", `(\S+)`))
	version := func(name string) string { return ask("dpkg-query", "-W", "-f", "${Version}", name) }
	fmt.Fprintf(out, "- Build: commit %s, %s, gcc %s, rdma-core %s, perftest %s.\n", ask("git", "describe", "--always", "--dirty"),
		runtime.Version(), ask("gcc", "-dumpfullversion"), version("libibverbs1"), version("perftest"))
	if slices.ContainsFunc(rows, func(r row) bool { return r.suite.device == rxe }) {
		fmt.Fprintf(out, "- `rxe0`: Linux %s under QEMU %s.\n", ask(r.rxevm, "-kernel", r.kernel, "uname", "-r"), version("qemu-system-x86"))
	}
	fmt.Fprintf(out, "- Pairs of runs for each row: %d on the model, %d on `soft0` and %d on `rxe0`.\n",
		r.repeats(model), r.repeats(soft), r.repeats(rxe))
	if r.quick {
		fmt.Fprintln(out, "- **This run only checks that the benchmarks work: its figures mean nothing.**")
	}
}

func find(path, pattern string) string {
	text, _ := os.ReadFile(path) // nothing then matches
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return unknown
}
