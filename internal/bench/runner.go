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

// jobLimit is how long one benchmark may run before it counts as hung.
const jobLimit = 3 * time.Minute

// runner builds and runs the benchmarks.
type runner struct {
	options
	dir string // where the binaries are built
}

func (r *runner) binary(s suite) string {
	return filepath.Join(r.dir, filepath.Base(s.dir)+"-"+s.device.name+".test")
}

func (r *runner) command(name string) string { return filepath.Join(r.dir, name) }

// build makes every binary first, so that no compiler runs beside a benchmark.
func (r *runner) build(ctx context.Context, rows []row) error {
	var builds [][]string
	if usesPlace(rows, underModel) {
		builds = append(builds, []string{"build", "-o", r.dir, "./cmd/mlx5model", "./cmd/sideway"})
	}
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
		out, err := exec.CommandContext(ctx, "go", args...).CombinedOutput()
		if err != nil {
			return errors.Wrapf(err, "%scannot build %s", out, args[len(args)-1])
		}
	}
	return nil
}

func usesPlace(rows []row, p place) bool {
	return slices.ContainsFunc(rows, func(r row) bool { return r.suite.device.place == p })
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
	if of.suite.device.place == underModel {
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

// jobResults holds the samples of a list of jobs, up to the first job that failed.
type jobResults struct {
	Samples []sample
	Error   string
}

// measure runs all repeats of a row. With an error it returns the samples from before it.
func (r *runner) measure(ctx context.Context, of row) (samples, error) {
	jobs := slices.Repeat(r.jobs(of), r.repeats(of.suite.device))
	var got jobResults
	if of.suite.device.place == inVM {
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

// inGuest runs jobs in one boot of the virtual machine. It starts this program there, with -guest.
func (r *runner) inGuest(ctx context.Context, jobs []job) (got jobResults, err error) {
	self, err := os.Executable()
	if err != nil {
		return got, err
	}
	in, err := json.Marshal(jobs)
	if err != nil {
		return got, err
	}
	cmd := interruptible(ctx, r.rxevm, "-kernel", r.kernel, "-timeout", "0", self, "-guest")
	cmd.Stdin = bytes.NewReader(in)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return got, err
	}
	err = json.Unmarshal(out, &got)
	return got, err
}

func runGuestJobs(ctx context.Context, in io.Reader, out io.Writer) error {
	var jobs []job
	if err := json.NewDecoder(in).Decode(&jobs); err != nil {
		return errors.WithStack(err)
	}
	return errors.WithStack(json.NewEncoder(out).Encode(runJobs(ctx, jobs)))
}

// interruptible returns a command that gets SIGINT when ctx ends, so that it can end its own children before
// it is killed.
func interruptible(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

func runJobs(ctx context.Context, jobs []job) (got jobResults) {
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
	cmd.Dir = j.Dir
	cmd.Env = append(os.Environ(), j.Env...)
	out, err := cmd.CombinedOutput()
	if err != nil {
		return 0, errors.Wrapf(cmp.Or(ctx.Err(), err), "%sBenchmark%s of %s failed", out, j.Benchmark.Name, j.Dir)
	}

	// The name in a benchmark's line ends in GOMAXPROCS, unless that is 1.
	line := regexp.MustCompile(`(?m)^Benchmark` + regexp.QuoteMeta(j.Benchmark.Name) + `(?:-\d+)?[ \t].*?(\S+) ns/op`)
	match := line.FindSubmatch(out)
	if match != nil {
		ns, err := strconv.ParseFloat(string(match[1]), 64)
		if err == nil && ns > 0 {
			return ns, nil
		}
	}
	return 0, errors.Errorf("%s%s gave no ns/op for Benchmark%s", out, j.Dir, j.Benchmark.Name)
}
