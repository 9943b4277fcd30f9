package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// asCommand makes the test binary be the command.
const asCommand = "SIDEWAY_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	if os.Getenv(sideway.DeviceEnv) == "" {
		if err := os.Setenv(sideway.DeviceEnv, sideway.SoftDevice); err != nil {
			panic(err)
		}
	}
	goleak.VerifyTestMain(m)
}

func device() string { return os.Getenv(sideway.DeviceEnv) }

// host returns the IP address of the device under test.
func host(t testing.TB) string { return must(testbed.Host(sidewaytest.Open(t))).String() }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type ran struct {
	status         int
	stdout, stderr string
}

func bounded(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// command runs the command in this process.
func command(t *testing.T, args ...string) ran {
	var stdout, stderr strings.Builder
	status := run(bounded(t), args, strings.NewReader("IBV_QP_STATE |\nIBV_QP_SQ_PSN\n"), &stdout, &stderr)
	return ran{status, stdout.String(), stderr.String()}
}

func (r ran) exits(t testing.TB, status int) ran {
	t.Helper()
	require.Equal(t, status, r.status, "%s\n%s", r.stdout, r.stderr)
	return r
}

// decoded requires that stdout is one JSON object and nothing else.
func decoded[T any](t testing.TB, r ran) (report T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &report), r.stdout)
	return report
}

// process is the command as another process.
type process struct {
	cmd    *exec.Cmd
	stdout bytes.Buffer
	stderr *bufio.Reader
	said   string
}

// start runs a command line, in which "sideway" stands for the command.
func start(t testing.TB, line ...string) *process {
	for i := range line {
		if line[i] == "sideway" {
			line[i] = must(os.Executable())
		}
	}
	return startCmd(t, exec.CommandContext(bounded(t), line[0], line[1:]...))
}

func startCmd(t testing.TB, cmd *exec.Cmd) *process {
	p := &process{cmd: cmd}
	cmd.Env, cmd.Stdout = append(os.Environ(), asCommand+"=1", "GORACE=atexit_sleep_ms=0"), &p.stdout
	p.stderr = bufio.NewReader(must(cmd.StderrPipe()))
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // the test's context has ended it
	return p
}

// await returns what follows text on the first line of stderr that has it.
func (p *process) await(t testing.TB, text string) string {
	t.Helper()
	for {
		line, err := p.stderr.ReadString('\n')
		p.said += line
		require.NoError(t, err, "no %q in %q", text, p.said)
		if _, rest, ok := strings.Cut(line, text); ok {
			return rest
		}
	}
}

func (p *process) wait() ran {
	rest := must(io.ReadAll(p.stderr))
	_ = p.cmd.Wait() // the status is returned
	return ran{p.cmd.ProcessState.ExitCode(), p.stdout.String(), p.said + string(rest)}
}

func TestMistakesExitWithTwoAndStillGiveJSON(t *testing.T) {
	for line, want := range map[string]string{
		"":                                   "name a command",
		"devcies":                            `"sideway" (did you mean devices?); see`,
		"d":                                  "(did you mean devices or doctor?)",
		"devices --nope":                     "unknown flag",
		"gids --peer nowhere":                "nowhere",
		"explain":                            "nothing to explain",
		"explain rc init sideways":           `"sideways" is no transport`,
		"perf":                               "name a test",
		"perf writ_bw":                       "use one of send_bw",
		"perf write_bw a b":                  "unexpected argument",
		"perf write_bw localhost --loopback": "either a host or --loopback",
		"perf server localhost":              "use --bind",
		"perf write_bw -s 0":                 "from 1 to 1G",
		"perf write_bw -s 99999T":            "from 1 to 1G",
		"perf write_bw --use_cuda=0":         "perftest's --use_cuda is not supported",
		"perf write_bw --run_inf":            "perftest's --run_inf is not supported",
		"perf write_bw --use_cud 0":          "perftest's --use_cud is not supported",
		"perf write_bw -FO":                  "perftest's -O (--dualport) is not supported",
		"perf write_bw --post_lisp 2":        "unknown flag: --post_lisp",
		"perf write_bw --po 2":               "ambiguous: it may be --port, --post-list",
		"perf write_lat -b":                  "drop -b",
		"perf write_bw -R -c UC":             "RC and UD only",
		"perf write_bw -n 0":                 "at least 1",
		"perf write_bw -D -1":                "positive",
		"perf write_bw -c UD":                "does not run on UD",
		"perf write_bw -l 200":               "lower -l or raise -t",
		"perf write_bw -m 1500":              "1500",
		"perf write_bw -u 32":                "from 0 to 31",
		"perf write_bw -A cas":               "does not apply",
		"perf write_bw --flow_label 1048576": "flow label",
		"perf write_lat -q 2":                "drop -q",
		"perf read_bw -I 64":                 "drop -I",
		"perf atomic_bw -s 64":               "always 8 bytes",
		"perf stream_bw -l 2":                "does not apply to stream_bw",
		"perf write_bw -n 1e3":               `"-n, --iters" flag: give a whole number;`,
		"perf write_bw -i 300":               `"-i, --ib-port" flag: the number is out of range;`,
		"perf write_bw -x -1":                "give an index from 0",
		"perf write_bw -c XRC":               "use RC, UC or UD",
		"perf server --timeout 1ms":          "at least 1s",
	} {
		r := command(t, append(strings.Fields(line), "--json")...).exits(t, exitUsage)
		require.Contains(t, decoded[outcome](t, r).Error, want, line)
		require.Contains(t, r.stderr, want, line)
		require.Equal(t, 1, strings.Count(r.stderr, "\n"), line)
	}
}

func TestJSONInAnySpellingAfterAMistake(t *testing.T) {
	for _, flag := range []string{"--JSON", "--json=1", "--json=True"} {
		require.NotEmpty(t, decoded[outcome](t, command(t, "devices", "--nope", flag).exits(t, exitUsage)).Error)
	}
	require.Empty(t, command(t, "devices", "--nope", "--json=false").exits(t, exitUsage).stdout)
}

type fullDisk struct{}

func (fullDisk) Write([]byte) (int, error) { return 0, syscall.ENOSPC }

func TestLostOutputIsAFailure(t *testing.T) {
	for _, line := range []string{"--help", "devices", "gids --json", "explain 12", "perf write_lat --loopback -n 1"} {
		var stderr strings.Builder
		require.Equal(t, exitFailure, run(bounded(t), strings.Fields(line), nil, fullDisk{}, &stderr), line)
		require.Equal(t, 1, strings.Count(stderr.String(), syscall.ENOSPC.Error()), line)
	}
}

func TestAnArgumentCannotSteerTheTerminal(t *testing.T) {
	const hostile = "a\tb\x1b[31m\xff\a"
	for _, args := range [][]string{{"devices", hostile}, {"doctor", hostile}, {"gids", "--" + hostile}} {
		r := command(t, args...)
		require.Regexp(t, `^[ -~\n]+$`, r.stdout+r.stderr)
		require.Contains(t, r.stdout+r.stderr, `b\x1b[31m`)
	}
}

func TestInterruptEndsTheWaitForStdin(t *testing.T) {
	stdin, keyboard := io.Pipe()
	defer keyboard.Close()
	defer time.AfterFunc(10*time.Second, func() { _ = keyboard.Close() }).Stop()
	ctx, interrupt := context.WithCancel(t.Context())
	go func() {
		_, _ = io.WriteString(keyboard, "rc")
		interrupt()
	}()
	require.Equal(t, exitInterrupted, run(ctx, []string{"explain", "-"}, stdin, io.Discard, io.Discard))
}

func TestEveryCommandHasHelpWithExamples(t *testing.T) {
	root := new(app).root()
	for _, c := range append([]*cobra.Command{root}, root.Commands()...) {
		args := append(strings.Fields(c.CommandPath())[1:], "--help")
		require.Contains(t, command(t, args...).exits(t, 0).stdout, "Examples:\n  sideway ")
	}
}

func TestDevicesAndGIDsAgreeWithTheLibrary(t *testing.T) {
	dev := must(sideway.Open(""))
	defer dev.Close()
	chosen := must(must(dev.QueryGIDs(1)).Select())

	type port struct {
		State     string
		ActiveMTU int                 `json:"active_mtu"`
		ChosenGID struct{ Index int } `json:"chosen_gid"`
	}
	devices := decoded[struct {
		Devices []struct {
			Name, GUID, Transport string
			Limits                map[string]uint64
			Ports                 []port
		}
	}](t, command(t, "devices", "--json", strings.ToUpper(device())).exits(t, 0)).Devices
	require.Len(t, devices, 1)
	require.Equal(t, device(), devices[0].Name)
	require.Equal(t, dev.Info().GUID.String(), devices[0].GUID)
	require.Equal(t, dev.Transport().String(), devices[0].Transport)
	require.EqualValues(t, dev.Attributes().Limits.MaxWR, devices[0].Limits["max_qp_wr"])
	require.Equal(t, port{"ACTIVE", must(dev.QueryPort(1)).ActiveMTU.Bytes(), struct{ Index int }{chosen.Index}}, devices[0].Ports[0])
	require.Regexp(t, `(?s)`+device()+` +1 +ACTIVE[^\n]* `+dev.Transport().String()+`\n.*max_cqe +\d`, command(t, "devices", "-v").exits(t, 0).stdout)

	sources := map[string]string{"192.0.2.9": chosen.GID.Addr().String(), "fe80::1": "fe80:"}
	if dev.Transport() == sideway.TransportIWARP { // whose GID is no address
		sources = map[string]string{"192.0.2.9": host(t) + "  iWARP"}
	}
	for peer, address := range sources {
		stars := 0
		for line := range strings.Lines(command(t, "gids", "-d", device(), "--peer", peer).exits(t, 0).stdout) {
			if strings.HasSuffix(line, "*\n") {
				stars++
				require.Contains(t, line, address)
			}
		}
		require.Equal(t, 1, stars)
	}
}

func TestABrokenDeviceHidesNoOther(t *testing.T) {
	for _, name := range []string{"devices", "gids", "doctor"} {
		require.Contains(t, command(t, name, "nope0", device()).exits(t, exitFailure).stdout, device())
		r := command(t, name, "nope0", device(), "--json").exits(t, exitFailure)
		require.NotEmpty(t, decoded[outcome](t, r).Error)
		require.Contains(t, r.stdout, "nope0")
		require.NotContains(t, r.stdout, "sideway: ")
		require.Contains(t, r.stdout, `"`+device()+`"`)
	}
}

func TestExplain(t *testing.T) {
	wrong := command(t, "explain", "rc", "rtr", "rts", "0x10e21").exits(t, exitFailure)
	require.Regexp(t, `IBV_QP_MAX_QP_RD_ATOMIC +MaxReadAtomic +required +MISSING`, wrong.stdout)
	require.Regexp(t, `IBV_QP_PORT +Port +forbidden +SURPLUS`, wrong.stdout)
	require.Contains(t, wrong.stderr, "add IBV_QP_MAX_QP_RD_ATOMIC and remove IBV_QP_PORT, which gives 0x12e01")

	require.Contains(t, command(t, "explain", "rts", "0x12e01").exits(t, 0).stdout, "The mask is right")
	require.Contains(t, command(t, "explain", "ud", "rts", "-").exits(t, 0).stdout, "The mask is right")
	require.Contains(t, command(t, "explain", "reset", "rts").exits(t, exitFailure).stderr, "RESET -> INIT -> RTR -> RTS")
	require.Contains(t, command(t, "explain", "0x129101").exits(t, exitFailure).stderr, "RC INIT -> RTR: add IBV_QP_AV")
	require.Regexp(t, `UD RESET -> INIT +STATE PKEY_INDEX PORT QKEY`, command(t, "explain", "ud").exits(t, 0).stdout)
	require.Contains(t, command(t, "explain", "13").exits(t, 0).stdout, "IBV_WC_RNR_RETRY_EXC_ERR")

	none := `{"number": 0, "names": [], "setters": []}`
	state := `{"number": 1, "names": ["IBV_QP_STATE"], "setters": ["State"]}`
	require.JSONEq(t, `{"mask": `+none+`, "error": "UC RTS -> ERR: add IBV_QP_STATE, which gives 0x1", "transitions": [
		{"transport": "UC", "from": "RTS", "to": "ERR", "legal": true, "required": `+state+`, "optional": `+none+`,
		 "missing": `+state+`, "surplus": `+none+`, "fixed": `+state+`}]}`,
		command(t, "explain", "uc", "rts", "err", "0", "--json").exits(t, exitFailure).stdout)
}

func TestExplainKnowsIWARP(t *testing.T) {
	all := command(t, "explain", "iWARP").exits(t, 0).stdout
	require.Contains(t, all, "RC RTS -> ERR")
	require.NotContains(t, all, "-> RTR")
	require.Contains(t, command(t, "explain", "iwarp", "rtr").exits(t, exitFailure).stderr, "iWARP")
	require.Contains(t, command(t, "explain", "iwarp", "rts", "rts", "IBV_QP_MIN_RNR_TIMER").exits(t, exitFailure).stderr, "remove IBV_QP_MIN_RNR_TIMER")
	command(t, "explain", "rts", "rts", "IBV_QP_MIN_RNR_TIMER").exits(t, 0)
	require.Contains(t, command(t, "explain", "iwarp", "ud").exits(t, exitUsage).stderr, "only RC")
	require.Contains(t, command(t, "explain", "5").exits(t, 0).stdout, "On iWARP this is how most failures show")
}

func TestExplainJudgesEachCallByItself(t *testing.T) {
	const code = `a.qp_state = IBV_QPS_INIT;
		ibv_modify_qp(qp, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
		a.qp_state = IBV_QPS_ERR;
		ibv_modify_qp(qp, &a, IBV_QP_STATE);`
	require.Regexp(t, `(?s)^== Line 2\n.*The mask is right.*\n== Line 4\n.*The mask is right`, command(t, "explain", code).exits(t, 0).stdout)

	wrong := command(t, "explain", "--json", strings.Replace(code, "| IBV_QP_PORT ", "", 1)).exits(t, exitFailure)
	require.Equal(t, "sideway: line 2: RC RESET -> INIT: add IBV_QP_PORT, which gives 0x39\n", wrong.stderr)
	answers := decoded[explainReport](t, wrong).Answers
	require.Len(t, answers, 2)
	require.NotEmpty(t, answers[0].Problem)
	require.Empty(t, answers[1].Problem)
}
