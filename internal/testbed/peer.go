package testbed

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Peer is a program that runs beside the test.
type Peer struct {
	t      testing.TB
	cmd    *exec.Cmd
	output lockedBuffer
	exited chan struct{}
}

// Run runs a program, requires that it succeeds, and returns its output.
func Run(t testing.TB, name string, args ...string) string {
	t.Helper()
	p := launch(t, command(name, args...))
	defer p.abandon()
	return p.Wait()
}

// Start starts a program. It is killed when the test ends, and if it was still
// running in a failed test, its output is logged.
func Start(t testing.TB, name string, args ...string) *Peer {
	t.Helper()
	return StartCommand(t, command(name, args...))
}

// StartCommand is Start for a command with its own environment, folder or streams.
// Output has whichever of stdout and stderr cmd leaves nil.
func StartCommand(t testing.TB, cmd *exec.Cmd) *Peer {
	t.Helper()
	p := launch(t, cmd)
	t.Cleanup(p.abandon)
	return p
}

// launch leaves it to the caller to abandon the peer. A soak runs too many to keep a clean-up for each.
func launch(t testing.TB, cmd *exec.Cmd) *Peer {
	t.Helper()
	Require(t)
	if isNetworkTool(cmd) {
		RequireVM(t)
	}
	p := &Peer{t: t, cmd: cmd, exited: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.output
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.output
	}
	cmd.WaitDelay = 10 * time.Second // a child of the peer may keep the pipes open
	require.NoError(t, cmd.Start(), "start %s (make deps installs the C tools)", cmd)
	go func() {
		_ = cmd.Wait() // ProcessState has the result
		close(p.exited)
	}()
	return p
}

func (p *Peer) abandon() {
	if p.hasExited() {
		return
	}
	p.Kill()
	if p.t.Failed() {
		p.t.Logf("%s was still running, and had printed:\n%s", p.cmd, p.Output())
	}
}

// Output returns stdout and stderr so far. C programs hold back their stdout
// until they exit, unless started through stdbuf -oL.
func (p *Peer) Output() string { return p.output.String() }

// Wait requires that the peer exits with success, and returns its output.
func (p *Peer) Wait() string {
	p.t.Helper()
	if p.ExitCode() != 0 {
		p.t.Fatalf("%s: %v\n%s", p.cmd, p.cmd.ProcessState, p.Output())
	}
	return p.Output()
}

// ExitCode waits for the peer to exit. It returns -1 if a signal ended it.
func (p *Peer) ExitCode() int {
	p.t.Helper()
	select {
	case <-p.exited:
	case <-time.After(patience):
		p.t.Fatalf("%s did not exit in %v", p.cmd, patience)
	}
	return p.cmd.ProcessState.ExitCode()
}

// Signal sends the peer a signal.
func (p *Peer) Signal(sig os.Signal) {
	p.t.Helper()
	require.NoError(p.t, p.cmd.Process.Signal(sig))
}

// Kill ends the peer, if it still runs, and waits until it is gone.
func (p *Peer) Kill() {
	p.t.Helper()
	_ = p.cmd.Process.Kill()
	p.ExitCode()
}

// AwaitOutput waits until Output contains text.
func (p *Peer) AwaitOutput(text string) {
	p.t.Helper()
	p.await(fmt.Sprintf("print %q", text), func() bool { return strings.Contains(p.Output(), text) })
}

// AwaitTCP waits until a TCP port has a listener. It does not connect, since the
// C tools accept only once.
func (p *Peer) AwaitTCP(port uint16) {
	p.t.Helper()
	// The columns are slot, local address, remote address and state; 0A is LISTEN.
	listener := regexp.MustCompile(fmt.Sprintf(`: \w+:%04X \w+:0000 0A `, port))
	p.await(fmt.Sprintf("listen on TCP port %d", port), func() bool {
		return slices.ContainsFunc([]string{"/proc/net/tcp", "/proc/net/tcp6"}, func(path string) bool {
			table, err := os.ReadFile(path)
			require.NoError(p.t, err)
			return listener.Match(table)
		})
	})
}

// AwaitCM waits until a port of the RDMA connection manager has a listener.
func (p *Peer) AwaitCM(port uint16) {
	p.t.Helper()
	if IWARP() {
		p.AwaitTCP(port) // the id is shown as listening before its socket is
		return
	}
	type id struct {
		State  string `json:"state"`
		Source string `json:"src-addr"`
	}
	p.await(fmt.Sprintf("listen on RDMA port %d", port), func() bool {
		if OnModel() {
			return askModel[bool](p.t, "listening %d", port)
		}
		return slices.ContainsFunc(query[id](p.t, "rdma", "resource", "show", "cm_id"), func(id id) bool {
			return id.State == "LISTEN" && strings.HasSuffix(id.Source, fmt.Sprintf(":%d", port))
		})
	})
}

// await fails at once if the peer exits without having done what it should.
func (p *Peer) await(what string, done func() bool) {
	p.t.Helper()
	inTime := eventually(func() bool {
		p.t.Helper()
		exited := p.hasExited() // first, so that done sees all that the peer did
		if done() {
			return true
		}
		if exited {
			p.t.Fatalf("%s did not %s: %v\n%s", p.cmd, what, p.cmd.ProcessState, p.Output())
		}
		return false
	})
	require.True(p.t, inTime, "%s did not %s in %v", p.cmd, what, patience)
}

func (p *Peer) hasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

type lockedBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *lockedBuffer) Write(data []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(data)
}

func (b *lockedBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
