//go:build qemu && linux && amd64

package main

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// rxevm is the program under test.
var rxevm string

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "rxevm")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	rxevm = filepath.Join(dir, "rxevm")
	// With the Makefile's flags, both builds use the same snapshots.
	if out, err := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-o", rxevm).CombinedOutput(); err != nil {
		panic(fmt.Sprintf("%v: %s", err, out))
	}
	m.Run()
}

type result struct {
	stdout, stderr string
	status         int
}

func finish(t *testing.T, cmd *exec.Cmd) result {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	require.NoError(t, cmd.Start())
	_ = cmd.Wait()
	return result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func shell(script string, flags ...string) *exec.Cmd {
	return exec.Command(rxevm, append(flags, "sh", "-c", script)...)
}

// started returns once the script has printed its first line.
func started(t *testing.T, cmd *exec.Cmd) *bufio.Reader {
	t.Helper()
	pipe, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Process.Kill() })
	stdout := bufio.NewReader(pipe)
	_, err = stdout.ReadString('\n')
	require.NoError(t, err)
	return stdout
}

func eachKernel(t *testing.T, test func(t *testing.T, kernel string)) {
	for _, kernel := range []string{"6.1", "6.12"} {
		t.Run(kernel, func(t *testing.T) {
			t.Parallel()
			test(t, kernel)
		})
	}
}

func TestGuestIsReadyForRDMA(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		cmd := shell(`uname -r | cut -d. -f1,2; echo $RXEVM $SIDEWAY_DEVICE; ulimit -l; ulimit -n
			cd /sys/class; cat infiniband/rxe0/ports/1/state infiniband/rxe0/ports/1/gids/1 net/lo/carrier; ls net`, "-kernel", kernel)
		cmd.Env = []string{"HOME=" + os.Getenv("HOME"), "XDG_CACHE_HOME=" + os.Getenv("XDG_CACHE_HOME"), "PATH=" + os.Getenv("PATH")}
		want := kernel + "\n" + kernel + " rxe0\nunlimited\n1048576\n4: ACTIVE\n0000:0000:0000:0000:0000:ffff:c000:0201\n1\neth0\nlo\n"
		assert.Equal(t, result{stdout: want}, finish(t, cmd))
	})
}

func TestGuestKernelAvoidsTheInstructionThatEmulationGetsWrong(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		flags := strings.Fields(finish(t, shell("grep -m1 ^flags /proc/cpuinfo", "-kernel", kernel)).stdout)
		assert.Contains(t, flags, "cx8")
		assert.NotContains(t, flags, "cx16")
	})
}

func TestArgumentsEnvironmentAndFolderStayText(t *testing.T) {
	awkward := []string{"", "two words", `'"\`, "$(exit 1); `exit 1` *", "line\nbreak\r", "\xff\xfe", "-kernel", "é", strings.Repeat("x", 100_000)}
	got := finish(t, exec.Command(rxevm, append([]string{"printf", `%s\0`}, awkward...)...))
	assert.Equal(t, result{stdout: strings.Join(awkward, "\x00") + "\x00"}, got)

	cmd := exec.Command(rxevm, "env", "-0")
	cmd.Env = append(os.Environ(), "SIDEWAY_DEVICE=soft0", "odd name.=a=b")
	for i, value := range awkward {
		cmd.Env = append(cmd.Env, fmt.Sprintf("V%d=%s", i, value))
	}
	want := strings.Join(cmd.Environ(), "\x00") + "\x00RXEVM=6.12\x00"
	assert.True(t, finish(t, cmd) == result{stdout: want}, "the environment differs") // not printed: it may hold secrets

	cmd = exec.Command(rxevm, "pwd", "-P")
	cmd.Dir = filepath.Join(t.TempDir(), "a b,c:'$d\n")
	require.NoError(t, os.Mkdir(cmd.Dir, 0o700))
	dir, err := filepath.EvalSymlinks(cmd.Dir)
	require.NoError(t, err)
	assert.Equal(t, result{stdout: dir + "\n"}, finish(t, cmd))
}

func TestStreamsAreExactAndApart(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		data := make([]byte, 8<<20)
		_, _ = rand.Read(data)
		cmd := shell("tee /tmp/copy; head -c 1000000 /tmp/copy >&2; exit 42", "-kernel", kernel)
		cmd.Stdin = bytes.NewReader(data)
		got := finish(t, cmd)
		assert.Equal(t, 42, got.status)
		assert.True(t, got.stdout == string(data), "stdout differs; it has %d bytes", len(got.stdout))
		assert.True(t, got.stderr == string(data[:1000000]), "stderr differs; it has %d bytes", len(got.stderr))
	})
}

func TestStreamsToOneFileKeepTheirOrder(t *testing.T) {
	out, err := shell("for i in $(seq 200); do echo out; echo err >&2; done").CombinedOutput()
	require.NoError(t, err)
	assert.Equal(t, strings.Repeat("out\nerr\n", 200), string(out))
}

func TestOutputArrivesWhileTheCommandRuns(t *testing.T) {
	cmd := shell(`echo question; read answer; echo "got $answer"`)
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	stdout := started(t, cmd)
	fmt.Fprintln(stdin, "yes")
	rest, err := io.ReadAll(stdout)
	require.NoError(t, err)
	assert.Equal(t, "got yes\n", string(rest))
	assert.NoError(t, cmd.Wait())
}

func TestExitStatusFollowsTheShell(t *testing.T) {
	assert.Equal(t, result{status: 128 + 9}, finish(t, shell("kill -9 $$")))
	assert.Equal(t, result{status: 125}, finish(t, shell("exit 125")))
	assert.Equal(t, result{stdout: "done\n"}, finish(t, shell("sleep 600 & echo done")))
	for program, status := range map[string]int{"no-such-program": 127, "/etc/passwd": 126} {
		got := finish(t, exec.Command(rxevm, program))
		assert.Equal(t, status, got.status)
		assert.Contains(t, got.stderr, program)
	}
}

func TestOnlySharedPathsReachTheHost(t *testing.T) {
	source, err := os.Getwd()
	require.NoError(t, err)
	eachKernel(t, func(t *testing.T, kernel string) {
		shared, scratch := t.TempDir(), t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(scratch, "file"), []byte("host\n"), 0o600))
		cmd := shell(`echo guest >>"$SCRATCH/file"; cat "$SCRATCH/file" >"$SHARED/file"; touch stray`, "-kernel", kernel, "-share", shared)
		cmd.Env = append(os.Environ(), "SHARED="+shared, "SCRATCH="+scratch)
		finish(t, cmd)
		for dir, want := range map[string]string{shared: "host\nguest\n", scratch: "host\n"} {
			got, err := os.ReadFile(filepath.Join(dir, "file"))
			require.NoError(t, err)
			assert.Equal(t, want, string(got))
		}
		assert.NoFileExists(t, filepath.Join(source, "stray"))
	})
}

func TestEachRunHasTheTimeAndItsOwnRandomness(t *testing.T) {
	const script = "date +%s; od -An -N16 -tx8 /dev/urandom"
	first := strings.Fields(finish(t, shell(script)).stdout)
	before := time.Now().Unix()
	second := strings.Fields(finish(t, shell(script)).stdout)
	require.Len(t, second, 3)
	assert.NotEqual(t, first[1:], second[1:])
	now, err := strconv.ParseInt(second[0], 10, 64)
	require.NoError(t, err)
	assert.GreaterOrEqual(t, now, before)
	assert.LessOrEqual(t, now, time.Now().Unix())
}

func TestGoTestWritesItsProfiles(t *testing.T) {
	t.Parallel()
	eachKernel(t, func(t *testing.T, kernel string) {
		dir := t.TempDir()
		require.NoError(t, os.CopyFS(dir, os.DirFS("testdata/probe")))
		cmd := exec.Command("go", "test", "-exec", rxevm+" -kernel "+kernel,
			"-coverprofile=cover.out", "-cpuprofile=cpu.out", ".", "-args", "-test.testlogfile=log.out")
		cmd.Dir = dir
		got := finish(t, cmd)
		require.Zero(t, got.status, "%s%s", got.stdout, got.stderr)
		assert.Contains(t, got.stdout, "coverage: 100.0%")
		for name, want := range map[string]string{"cover.out": "probe.go", "cpu.out": "\x1f\x8b", "log.out": "getenv RXEVM"} {
			content, err := os.ReadFile(filepath.Join(dir, name))
			require.NoError(t, err)
			assert.Contains(t, string(content), want, name)
		}
	})
}

func TestTimeLimitEndsTheCommand(t *testing.T) {
	t.Parallel()
	for name, script := range map[string]string{"obedient": "sleep 600", "deaf": "trap '' QUIT; sleep 600"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got := finish(t, shell(script, "-timeout", "2s"))
			assert.Equal(t, 124, got.status)
			assert.Contains(t, got.stderr, "time limit of 2s")
		})
	}
}

func TestKernelPanicFailsTheRunAndShowsTheLog(t *testing.T) {
	eachKernel(t, func(t *testing.T, kernel string) {
		got := finish(t, shell("echo c >/proc/sysrq-trigger", "-kernel", kernel))
		assert.Equal(t, 125, got.status)
		assert.Contains(t, got.stderr, "the guest kernel failed")
		assert.Contains(t, got.stderr, "sysrq_handle_crash")
	})
}

func TestABugThatTheKernelSurvivesFailsTheRun(t *testing.T) {
	got := finish(t, shell("echo '<3>BUG: made up' >/dev/kmsg"))
	assert.Equal(t, 125, got.status)
	assert.Contains(t, got.stderr, "BUG: made up")
}

func TestSignalsReachTheCommand(t *testing.T) {
	cmd := shell("trap 'exit 9' TERM; echo ready; while :; do sleep 1; done")
	cmd.Stdin = rand.Reader // input that nobody reads must not hold the signal up
	started(t, cmd)
	require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
	assert.EqualError(t, cmd.Wait(), "exit status 9")
}

func TestQEMUDiesWithRxevm(t *testing.T) {
	cmd := shell("echo ready; sleep 600")
	started(t, cmd)
	lists, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/children", cmd.Process.Pid))
	require.NoError(t, err)
	var children []string
	for _, list := range lists {
		pids, _ := os.ReadFile(list)
		children = append(children, strings.Fields(string(pids))...)
	}
	require.Len(t, children, 1)

	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	assert.Eventually(t, func() bool {
		stat, err := os.ReadFile("/proc/" + children[0] + "/stat")
		return err != nil || bytes.Contains(stat, []byte(") Z "))
	}, time.Minute, 10*time.Millisecond)
}

func TestGuestCanHaveSoftIWARPInstead(t *testing.T) {
	got := finish(t, shell(`ls /sys/class/infiniband; echo $SIDEWAY_DEVICE; cat /sys/class/infiniband/*/node_type`, "-device", "siw0"))
	assert.Equal(t, result{stdout: "siw0\nsiw0\n4: RNIC\n"}, got)
}
