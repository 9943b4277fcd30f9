package main

import (
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// modelSawMalformed is the exit status of a model that has aborted a program.
const modelSawMalformed = 2

// fabric is a running model. It ends when its input is closed, so it cannot outlive us.
type fabric struct {
	folder string
	model  *exec.Cmd
	input  io.Closer
}

func startFabric(built, folder string, opts options) (*fabric, error) {
	args := []string{folder, opts.link, strconv.Itoa(opts.devices)}
	if opts.meter {
		args = append(args, "meter")
	}
	model := exec.Command(filepath.Join(built, modelProgram), args...)
	model.Env = []string{}
	model.Stderr = os.Stderr
	model.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // the terminal's signals are for the command
	input, err := model.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := model.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := model.Start(); err != nil {
		return nil, errors.Wrap(err, "start the model")
	}
	_, _ = io.Copy(io.Discard, output) // it closes this when it is ready, and stop reports a failure
	return &fabric{folder: folder, model: model, input: input}, nil
}

// stop returns the status that the model's own ending calls for, or 0.
func (f *fabric) stop() (int, error) {
	_ = f.input.Close() // nothing was written
	err := f.model.Wait()
	switch {
	case err == nil:
		return 0, nil
	case f.model.ProcessState.ExitCode() == modelSawMalformed:
		return statusMalformed, errors.New("a program was aborted for a malformed request; the reason is above")
	default:
		return statusFailure, errors.Wrap(err, "the model failed")
	}
}

func (f *fabric) environment(built string, opts options) []string {
	preload := strings.TrimSuffix(filepath.Join(built, preloadLibrary)+":"+os.Getenv("LD_PRELOAD"), ":")
	return append(os.Environ(),
		"LD_PRELOAD="+preload,
		"SYSFS_PATH="+filepath.Join(f.folder, "sys"),
		"MLX5MODEL_SOCKET="+filepath.Join(f.folder, "socket"),
		"MLX5MODEL="+opts.link,
		"SIDEWAY_DEVICE=mlx5_0",
	)
}

// runCommand passes signals on, and returns the command's status as a shell would.
func runCommand(args, environment []string) (int, error) {
	command := exec.Command(args[0], args[1:]...)
	command.Env = environment
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGQUIT)
	if err := command.Start(); err != nil {
		return statusNotFound, err
	}
	go func() {
		for received := range signals {
			_ = command.Process.Signal(received) // it may have ended
		}
	}()
	if err := command.Wait(); command.ProcessState == nil {
		return statusFailure, err
	}
	status := command.ProcessState.Sys().(syscall.WaitStatus)
	if status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return status.ExitStatus(), nil
}

func run(opts options) (int, error) {
	built, err := build()
	if err != nil {
		return statusFailure, err
	}
	if strings.ContainsAny(built, " :") {
		return statusFailure, errors.Errorf("LD_PRELOAD cannot name %q: set XDG_CACHE_HOME to a path with no space or colon", built)
	}
	folder, err := os.MkdirTemp("", "mlx5model")
	if err != nil {
		return statusFailure, err
	}
	defer os.RemoveAll(folder) //nolint:errcheck // a temporary folder
	if len(filepath.Join(folder, "socket.op")) >= len(syscall.RawSockaddrUnix{}.Path) {
		return statusFailure, errors.Errorf("%s is too long a path for a socket: set TMPDIR to a shorter one", folder)
	}

	fabric, err := startFabric(built, folder, opts)
	if err != nil {
		return statusFailure, err
	}
	status, err := runCommand(opts.command, fabric.environment(built, opts))
	if modelStatus, modelErr := fabric.stop(); modelErr != nil {
		return modelStatus, modelErr
	}
	return status, err
}
