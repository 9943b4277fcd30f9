package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pkg/errors"
)

// jobLimit ends a benchmark that hangs.
const jobLimit = 3 * time.Minute

type runner struct {
	options
	dir string // of the binaries
}

func (r *runner) binary(s suite) string {
	return filepath.Join(r.dir, filepath.Base(s.dir)+map[bool]string{true: "-rxe"}[s.guest]+".test")
}

func (r *runner) command() string { return filepath.Join(r.dir, "sideway") }

// build makes every binary first, so that no compiler runs beside a benchmark.
func (r *runner) build(ctx context.Context, rows []row) error {
	var builds [][]string
	for i := range rows {
		s := rows[i].suite
		if slices.IndexFunc(rows, func(other row) bool { return other.suite == s }) < i {
			continue
		}
		builds = append(builds, []string{"test", "-c", "-vet=off", "-tags=" + map[bool]string{true: "rxe"}[s.guest], "-o", r.binary(s), "./" + s.dir})
		if s == commandRXE {
			builds = append(builds, []string{"build", "-o", r.command(), "./cmd/sideway"})
		}
	}
	for _, args := range builds {
		log.Print("building ", args[len(args)-1])
		if out, err := exec.CommandContext(ctx, "go", args...).CombinedOutput(); err != nil {
			return errors.Wrapf(err, "%scannot build %s", out, args[len(args)-1])
		}
	}
	return nil
}

// job is one process, which runs benchmarks that have the same time and variables.
type job struct {
	Binary, Dir string
	Env         []string
	Time        string
	Benchmarks  []benchmark
}

// jobs returns the processes of one repeat of a batch. Repeats follow each other, so the
// two benchmarks of a row take turns.
func (r *runner) jobs(batch []row) (jobs []job) {
	s := batch[0].suite
	device := map[bool]string{false: "soft0", true: "rxe0"}[s.guest]
	for _, row := range batch {
		for _, b := range []benchmark{row.ours, row.baseline} {
			i := slices.IndexFunc(jobs, func(j job) bool { return j.Benchmarks[0].Time == b.Time && j.Benchmarks[0].Env == b.Env })
			if i < 0 {
				env := append(strings.Fields(b.Env), "SIDEWAY_DEVICE="+device, "SIDEWAY_COMMAND="+r.command())
				i, jobs = len(jobs), append(jobs, job{Binary: r.binary(s), Dir: s.dir, Env: env, Time: b.Time})
			}
			if r.quick {
				jobs[i].Time = "1x"
			}
			if !slices.Contains(jobs[i].Benchmarks, b) {
				jobs[i].Benchmarks = append(jobs[i].Benchmarks, b)
			}
		}
	}
	return jobs
}

type sample struct {
	Benchmark benchmark
	Ns        float64
}

// outcome is what some jobs gave, up to the first that failed.
type outcome struct {
	Samples []sample
	Error   string
}

// measure returns the samples that it got, even with an error.
func (r *runner) measure(ctx context.Context, batch []row) (samples, error) {
	jobs := slices.Repeat(r.jobs(batch), r.repeats(batch[0]))
	var got outcome
	if batch[0].suite.guest {
		got = r.inGuest(ctx, jobs)
	} else {
		got = runJobs(ctx, jobs)
	}
	all := samples{}
	for _, s := range got.Samples {
		all[s.Benchmark] = append(all[s.Benchmark], s.Ns)
	}
	if got.Error != "" {
		return all, errors.New(got.Error)
	}
	return all, nil
}

// inGuest runs all the jobs in one boot.
func (r *runner) inGuest(ctx context.Context, jobs []job) (got outcome) {
	self, err := os.Executable()
	in, unmarshalable := json.Marshal(jobs)
	if err = cmp.Or(err, unmarshalable); err == nil {
		cmd := interruptible(ctx, r.rxevm, "-kernel", r.kernel, "-timeout", "0", self, "-guest")
		cmd.Stdin, cmd.Stderr = bytes.NewReader(in), os.Stderr
		var out []byte
		if out, err = cmd.Output(); err == nil {
			err = json.Unmarshal(out, &got)
		}
	}
	if err != nil {
		return outcome{Error: "the virtual machine failed: " + err.Error()}
	}
	return got
}

func serveGuest(ctx context.Context, in io.Reader, out io.Writer) error {
	var jobs []job
	if err := json.NewDecoder(in).Decode(&jobs); err != nil {
		return errors.WithStack(err)
	}
	return errors.WithStack(json.NewEncoder(out).Encode(runJobs(ctx, jobs)))
}

// interruptible lets a program end its own children before it is killed.
func interruptible(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

func runJobs(ctx context.Context, jobs []job) (got outcome) {
	for _, j := range jobs {
		found, err := j.run(ctx)
		if got.Samples = append(got.Samples, found...); err != nil {
			got.Error = err.Error()
			break
		}
	}
	return got
}

func (j job) run(ctx context.Context) (found []sample, err error) {
	ctx, cancel := context.WithTimeout(ctx, jobLimit)
	defer cancel()
	var patterns []string
	for _, b := range j.Benchmarks {
		patterns = append(patterns, "^Benchmark"+strings.ReplaceAll(regexp.QuoteMeta(b.Name), "/", "$/^")+"$")
	}
	cmd := interruptible(ctx, j.Binary, "-test.run=^$", "-test.bench="+strings.Join(patterns, "|"), "-test.benchtime="+j.Time)
	cmd.Dir, cmd.Env = j.Dir, append(os.Environ(), j.Env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		return nil, errors.Wrapf(cmp.Or(ctx.Err(), err), "%sthe benchmarks of %s failed", out, j.Dir)
	}
	for _, b := range j.Benchmarks {
		ns, ok := nsPerOp(out, b)
		if !ok {
			return nil, errors.Errorf("%s%s gave no ns/op for Benchmark%s", out, j.Dir, b.Name)
		}
		found = append(found, sample{b, ns})
	}
	return found, nil
}

// nsPerOp reads a benchmark's line, whose name ends in GOMAXPROCS unless that is 1.
func nsPerOp(out []byte, b benchmark) (float64, bool) {
	match := regexp.MustCompile(`(?m)^Benchmark` + regexp.QuoteMeta(b.Name) + `(?:-\d+)?[ \t].*?(\S+) ` + b.Side + `ns/op`).FindSubmatch(out)
	if match == nil {
		return 0, false
	}
	ns, err := strconv.ParseFloat(string(match[1]), 64)
	return ns, err == nil && ns > 0
}
