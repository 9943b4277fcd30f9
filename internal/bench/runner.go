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
	return filepath.Join(r.dir, filepath.Base(s.dir)+"-"+s.device.name+".test")
}

func (r *runner) command(name string) string { return filepath.Join(r.dir, name) }

// build makes every binary first, so that no compiler runs beside a benchmark.
func (r *runner) build(ctx context.Context, rows []row) error {
	builds := [][]string{{"build", "-o", r.dir, "./cmd/mlx5model", "./cmd/sideway"}}
	built := map[suite]bool{}
	for _, row := range rows {
		s := row.suite
		if !built[s] {
			builds = append(builds, []string{"test", "-c", "-vet=off", "-tags=" + s.device.tag, "-o", r.binary(s), "./" + s.dir})
		}
		built[s] = true
	}
	for _, args := range builds {
		log.Print("building ", args[len(args)-1])
		if out, err := exec.CommandContext(ctx, "go", args...).CombinedOutput(); err != nil {
			return errors.Wrapf(err, "%scannot build %s", out, args[len(args)-1])
		}
	}
	return nil
}

// job is one process, which runs one benchmark.
type job struct {
	Command   []string
	Dir       string
	Env       []string
	Benchmark benchmark
}

// jobs returns the processes of one repeat of a row, in which the two benchmarks of each pair take turns.
func (r *runner) jobs(of row) (jobs []job) {
	command := []string{r.binary(of.suite)}
	env := []string{"SIDEWAY_COMMAND=" + r.command("sideway"), "MLX5MODEL_COMMAND=" + r.command("mlx5model")}
	if of.suite.device == model {
		command = slices.Insert(command, 0, r.command("mlx5model"))
	} else {
		env = append(env, "SIDEWAY_DEVICE="+of.suite.device.name)
	}
	for _, p := range of.pairs {
		for _, b := range []benchmark{p.ours, p.baseline} {
			time := b.Time
			if r.quick {
				time = "1x"
			}
			pattern := "^Benchmark" + strings.ReplaceAll(regexp.QuoteMeta(b.Name), "/", "$/^") + "$"
			flags := []string{"-test.run=^$", "-test.bench=" + pattern, "-test.benchtime=" + time}
			jobs = append(jobs, job{slices.Concat(command, flags), of.suite.dir, env, b})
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
func (r *runner) measure(ctx context.Context, of row) (samples, error) {
	jobs := slices.Repeat(r.jobs(of), r.repeats(of.suite.device))
	var got outcome
	if of.suite.device == rxe {
		var err error
		got, err = r.inGuest(ctx, jobs)
		if err != nil {
			return nil, errors.Wrap(err, "the virtual machine failed")
		}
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
func (r *runner) inGuest(ctx context.Context, jobs []job) (got outcome, err error) {
	self, err := os.Executable()
	if err != nil {
		return got, err
	}
	in, err := json.Marshal(jobs)
	if err != nil {
		return got, err
	}
	cmd := interruptible(ctx, r.rxevm, "-kernel", r.kernel, "-timeout", "0", self, "-guest")
	cmd.Stdin, cmd.Stderr = bytes.NewReader(in), os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return got, err
	}
	err = json.Unmarshal(out, &got)
	return got, err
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
		ns, err := j.run(ctx)
		if err != nil {
			got.Error = err.Error()
			break
		}
		got.Samples = append(got.Samples, sample{j.Benchmark, ns})
	}
	return got
}

// run returns the benchmark's ns/op.
func (j job) run(ctx context.Context) (float64, error) {
	ctx, cancel := context.WithTimeout(ctx, jobLimit)
	defer cancel()
	cmd := interruptible(ctx, j.Command[0], j.Command[1:]...)
	cmd.Dir, cmd.Env = j.Dir, append(os.Environ(), j.Env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		return 0, errors.Wrapf(cmp.Or(ctx.Err(), err), "%sBenchmark%s of %s failed", out, j.Benchmark.Name, j.Dir)
	}

	// The name in a benchmark's line ends in GOMAXPROCS, unless that is 1.
	line := regexp.MustCompile(`(?m)^Benchmark` + regexp.QuoteMeta(j.Benchmark.Name) + `(?:-\d+)?[ \t].*?(\S+) ns/op`)
	if match := line.FindSubmatch(out); match != nil {
		ns, err := strconv.ParseFloat(string(match[1]), 64)
		if err == nil && ns > 0 {
			return ns, nil
		}
	}
	return 0, errors.Errorf("%s%s gave no ns/op for Benchmark%s", out, j.Dir, j.Benchmark.Name)
}
