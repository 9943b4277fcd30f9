//go:build linux

package vm

import (
	"crypto/rand"
	"io"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

// gracePeriod is how long a command has to end after a signal, and the kernel to finish
// reporting a fault.
const gracePeriod = 10 * time.Second

// Config describes a machine and where its streams lead.
type Config struct {
	Kernel    string // a series, such as "6.1"
	Device    protocol.Device
	CPUs      int
	MemoryMiB int
	Timeout   time.Duration // for the command alone; 0 is none
	CacheDir  string        // absolute

	Stdin                   io.Reader
	Stdout, Stderr, Console io.Writer
}

// outcome is an exit status, and the reason if it is not the command's own.
type outcome struct {
	status int
	err    error
}

// Run runs job in a fresh machine and returns the status to exit with. With an
// error, that is one of the statuses in package protocol.
func Run(cfg Config, job protocol.Job) (int, error) {
	snap, err := loadSnapshot(cfg)
	if err != nil {
		return protocol.StatusFailure, err
	}
	m, err := snap.resume()
	if err != nil {
		return protocol.StatusFailure, err
	}
	job.Now = time.Now()
	job.Seed = []byte(rand.Text() + rand.Text())

	result := supervise(m, cfg, job)
	var cause error // the console's log is shown only if the machine itself failed
	if result.status == protocol.StatusFailure {
		cause = result.err
	}
	if err := m.stop(cause); err != nil {
		return protocol.StatusFailure, err
	}
	return result.status, result.err
}

// supervise waits for the command, and cuts it short on a signal, the time limit
// or a kernel fault.
func supervise(m *machine, cfg Config, job protocol.Job) outcome {
	signals := make(chan os.Signal, 4)
	for _, sig := range []os.Signal{syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT} {
		if !signal.Ignored(sig) { // as under nohup
			signal.Notify(signals, sig)
		}
	}
	defer signal.Stop(signals)
	// In the background, reading the terminal then fails instead of stopping rxevm.
	signal.Ignore(syscall.SIGTTIN)

	conn := protocol.NewConn(m.port)
	started := make(chan struct{})
	done := make(chan outcome, 1)
	go func() {
		_ = conn.SendJob(job) // if the machine is gone, relay says so
		close(started)
		done <- relay(conn, cfg)
	}()
	sendSignal := func(sig syscall.Signal) {
		<-started
		_ = conn.Send(protocol.Message{Kind: protocol.Signal, Code: int(sig)})
	}

	var limit, giveUp <-chan time.Time
	if cfg.Timeout > 0 {
		limit = time.After(cfg.Timeout)
	}
	var fallback outcome // the result if the command does not end by itself
	faulted := m.faulted
	for {
		select {
		case result := <-done:
			if fallback.status == protocol.StatusTimeout {
				return fallback
			}
			return result
		case <-giveUp:
			return fallback
		case <-faulted:
			// Let the kernel finish its report, which stop returns.
			faulted = nil
			giveUp = time.After(gracePeriod)
		case <-limit:
			go sendSignal(syscall.SIGQUIT) // a Go program answers with its stacks
			fallback = outcome{protocol.StatusTimeout, errors.Errorf("the command ran past the time limit of %v; -timeout raises it", cfg.Timeout)}
			giveUp = time.After(gracePeriod)
		case received := <-signals:
			if giveUp != nil { // a second signal ends the wait
				return fallback
			}
			sig := received.(syscall.Signal)
			go sendSignal(sig)
			fallback = outcome{status: protocol.StatusSignal + int(sig)}
			giveUp = time.After(gracePeriod)
		}
	}
}

// relay carries the command's streams until it exits.
func relay(conn *protocol.Conn, cfg Config) outcome {
	input := make([]byte, protocol.ChunkSize)
	for {
		m, err := conn.Receive()
		if err != nil {
			return outcome{protocol.StatusFailure, errors.New("the guest stopped before the command ended")}
		}
		switch m.Kind {
		case protocol.WantStdin:
			go func() {
				n, _ := io.ReadAtLeast(cfg.Stdin, input, 1) // 0 bytes end the input
				_ = conn.Send(protocol.Message{Kind: protocol.Stdin, Data: input[:n]})
			}()
		case protocol.Stdout:
			_, err = cfg.Stdout.Write(m.Data)
		case protocol.Stderr:
			_, err = cfg.Stderr.Write(m.Data)
		case protocol.Exit:
			if len(m.Data) > 0 {
				return outcome{m.Code, errors.New(string(m.Data))}
			}
			return outcome{status: m.Code}
		}
		if err != nil {
			return outcome{protocol.StatusFailure, errors.WithStack(err)}
		}
	}
}
