//go:build linux

package guest

import (
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

// run runs the job, and returns its exit status once all its output has been sent. An error says why the
// command never ran.
func run(conn *protocol.Conn, job protocol.Job) (int, error) {
	if err := prepare(job); err != nil {
		return protocol.StatusFailure, err
	}
	var output sync.WaitGroup
	files, stdin, err := openStreams(conn, &output, job.Merged)
	if err != nil {
		return protocol.StatusFailure, err
	}
	pid, err := start(job, files)
	if err != nil {
		status := protocol.StatusCannotRun
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			status = protocol.StatusNotFound
		}
		return status, err
	}
	for _, f := range files {
		_ = f.Close()
	}
	go relayInput(conn, pid, stdin)

	status, err := waitForCommand(pid)
	// What the command left running in the guest would hold the pipes open.
	_ = unix.Kill(-1, unix.SIGKILL)
	output.Wait()
	if len(job.Shared) > 0 {
		unix.Sync()
	}
	return status, err
}

// prepare replaces the snapshot's clock and random state, and enters the host's files and working folder.
func prepare(job protocol.Job) error {
	now := unix.NsecToTimespec(job.Now.UnixNano())
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &now); err != nil {
		return errors.Wrap(err, "set the clock")
	}
	if err := reseed(job.Seed); err != nil {
		return errors.Wrap(err, "seed the random generator")
	}
	if err := enterHost(job); err != nil {
		return err
	}
	unix.Umask(job.Umask)
	return errors.Wrap(os.Chdir(job.Dir), "the guest cannot see the working folder")
}

func reseed(seed []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	if _, err := random.Write(seed); err != nil {
		return err
	}
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

// openStreams returns the command's stdin, stdout and stderr, and the writing end of its stdin. It starts to
// relay the output.
func openStreams(conn *protocol.Conn, output *sync.WaitGroup, merged bool) (files []*os.File, stdin *os.File, err error) {
	r, stdin, err := os.Pipe()
	if err != nil {
		return nil, nil, errors.WithStack(err)
	}
	files = append(files, r)
	for _, kind := range []protocol.Kind{protocol.Stdout, protocol.Stderr} {
		if merged && kind == protocol.Stderr {
			return append(files, files[1]), stdin, nil
		}
		r, w, err := os.Pipe()
		if err != nil {
			return nil, nil, errors.WithStack(err)
		}
		files = append(files, w)
		output.Go(func() { relayOutput(conn, kind, r) })
	}
	return files, stdin, nil
}

func relayOutput(conn *protocol.Conn, kind protocol.Kind, pipe *os.File) {
	buf := make([]byte, protocol.ChunkSize)
	for {
		n, err := pipe.Read(buf)
		if err != nil || conn.Send(protocol.Message{Kind: kind, Data: buf[:n]}) != nil {
			return
		}
	}
}

func start(job protocol.Job, files []*os.File) (pid int, err error) {
	for _, entry := range job.Env {
		value, ok := strings.CutPrefix(entry, "PATH=")
		if ok {
			_ = os.Setenv("PATH", value) // for LookPath
		}
	}
	path, err := exec.LookPath(job.Args[0])
	if err != nil && !errors.Is(err, exec.ErrDot) {
		return 0, err
	}
	process, err := os.StartProcess(path, job.Args, &os.ProcAttr{
		Env:   job.Env,
		Files: files,
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if err != nil {
		return 0, err
	}
	return process.Pid, nil
}

// relayInput passes the host's input and signals to the command. Input comes one chunk
// at a time, on request, so that a command that reads none still gets its signals.
func relayInput(conn *protocol.Conn, pid int, stdin *os.File) {
	requestInput := func() { _ = conn.Send(protocol.Message{Kind: protocol.WantStdin}) }
	requestInput()
	for {
		m, err := conn.Receive()
		switch {
		case err != nil:
			return
		case m.Kind == protocol.Signal:
			_ = unix.Kill(-pid, unix.Signal(m.Code))
		case len(m.Data) == 0:
			_ = stdin.Close()
		default:
			go func() {
				if _, err := stdin.Write(m.Data); err == nil {
					requestInput()
				}
			}()
		}
	}
}

// waitForCommand returns the exit status of process pid. Until then it reaps orphans, as init must.
func waitForCommand(pid int) (int, error) {
	for {
		var status unix.WaitStatus
		ended, err := unix.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, unix.EINTR):
			return protocol.StatusFailure, errors.Wrap(err, "wait for the command")
		case ended != pid: // an orphan
		case status.Signaled():
			return protocol.StatusSignal + int(status.Signal()), nil
		default:
			return status.ExitStatus(), nil
		}
	}
}
