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

// printMachine prints the machine, the versions and the number of runs, above the table.
func (r *runner) printMachine(ctx context.Context, rows []row, out io.Writer) {
	ask := func(name string, args ...string) string {
		answer, err := exec.CommandContext(ctx, name, args...).Output()
		if err != nil {
			return unknown
		}
		line, _, _ := strings.Cut(string(answer), "\n")
		return line
	}
	fmt.Fprintf(out, "- Machine: %s, %d processors, %s; load average %s at the start.\n",
		findInFile("/proc/cpuinfo", `model name\s*: (.*)`), runtime.NumCPU(), ask("uname", "-srm"), findInFile("/proc/loadavg", `(\S+)`))
	version := func(name string) string { return ask("dpkg-query", "-W", "-f", "${Version}", name) }
	fmt.Fprintf(out, "- Build: commit %s, %s, gcc %s, rdma-core %s, perftest %s.\n", ask("git", "describe", "--always", "--dirty"),
		runtime.Version(), ask("gcc", "-dumpfullversion"), version("libibverbs1"), version("perftest"))
	if usesPlace(rows, inVM) {
		fmt.Fprintf(out, "- `rxe0`: Linux %s under QEMU %s.\n", ask(r.rxevm, "-kernel", r.kernel, "uname", "-r"), version("qemu-system-x86"))
	}
	if r.nic != nil {
		fmt.Fprintf(out, "- `%s`: %s. Both processes use its port 1, so no packet crosses a cable.\n", r.nic.name, r.nic.description)
	}
	var repeats []string
	for _, row := range rows {
		text := fmt.Sprintf("%d on `%s`", r.repeats(row.suite.device), row.suite.device.name)
		if !slices.Contains(repeats, text) {
			repeats = append(repeats, text)
		}
	}
	fmt.Fprintf(out, "- Pairs of runs for each row: %s.\n", strings.Join(repeats, ", "))
	if r.quick {
		fmt.Fprintln(out, "- **This run only checks that the benchmarks work: its figures mean nothing.**")
	}
}

// findInFile returns the first group of a pattern's first match in a file.
func findInFile(path, pattern string) string {
	text, _ := os.ReadFile(path) // if it cannot be read, nothing matches
	match := regexp.MustCompile(pattern).FindSubmatch(text)
	if match != nil {
		return string(match[1])
	}
	return unknown
}
