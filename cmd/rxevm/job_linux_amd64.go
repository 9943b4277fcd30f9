package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

// guestOnlyDirs are the folders where the guest has its own files, not the host's.
var guestOnlyDirs = []string{"/dev", "/proc", "/sys"}

// newJob describes the command to the guest, with this process's folder, environment and umask.
func newJob(opts options) (protocol.Job, error) {
	dir, err := os.Getwd()
	if err != nil {
		return protocol.Job{}, errors.Wrap(err, "find the working folder")
	}
	shared, err := sharedPaths(opts)
	if err != nil {
		return protocol.Job{}, err
	}
	umask := syscall.Umask(0) // the only way to read it is to set it
	syscall.Umask(umask)
	stdout, _ := os.Stdout.Stat()
	stderr, _ := os.Stderr.Stat()
	return protocol.Job{
		Args:    opts.command,
		Env:     guestEnv(os.Environ(), opts.kernel, opts.device),
		Dir:     dir,
		Umask:   umask,
		Scratch: scratchDirs("/tmp", "/run", "/var/tmp", os.TempDir(), os.Getenv("GOTMPDIR"), os.Getenv("XDG_RUNTIME_DIR")),
		Shared:  shared,
		Merged:  os.SameFile(stdout, stderr),
	}, nil
}

// guestEnv returns the host's environment with RXEVM set, and with SIDEWAY_DEVICE set unless the user has
// set it.
func guestEnv(host []string, kernel string, device protocol.Device) []string {
	const deviceVariable = "SIDEWAY_DEVICE="
	env := slices.DeleteFunc(slices.Clone(host), func(entry string) bool {
		return strings.HasPrefix(entry, "RXEVM=") || entry == deviceVariable
	})
	if !slices.ContainsFunc(env, func(entry string) bool { return strings.HasPrefix(entry, deviceVariable) }) {
		env = append(env, deviceVariable+string(device))
	}
	return append(env, "RXEVM="+kernel)
}

// scratchDirs returns the real paths of those dirs that exist, and that the guest sees on the host.
func scratchDirs(dirs ...string) []string {
	var found []string
	for _, dir := range dirs {
		path, _ := resolve(dir)
		info, err := os.Stat(path)
		if dir != "" && err == nil && info.IsDir() && path != "/" && !within(path, guestOnlyDirs) {
			found = append(found, path)
		}
	}
	return outermost(found)
}

// sharedPaths returns the real paths of all that the command may write to on the host.
func sharedPaths(opts options) ([]string, error) {
	outputs, err := createTestOutputs(opts.command[1:])
	if err != nil {
		return nil, err
	}
	dir := os.Getenv("GOCOVERDIR")
	if dir != "" {
		if _, err := os.Stat(dir); err == nil {
			outputs = append(outputs, dir)
		}
	}
	var shared []string
	for _, given := range slices.Concat(opts.shared, outputs) {
		path, err := resolve(given)
		if err != nil {
			return nil, errors.Wrapf(err, "cannot share %q; create it first", given)
		}
		if within(path, guestOnlyDirs) {
			return nil, errors.Errorf("cannot share %q: the guest has its own /dev, /proc and /sys", given)
		}
		if path == "/" {
			return nil, errors.New("cannot share the root; name a folder under it")
		}
		shared = append(shared, path)
	}
	return outermost(shared), nil
}

// createTestOutputs creates what a Go test binary with these arguments will write,
// so that just those files can be shared and not the folders around them.
func createTestOutputs(args []string) ([]string, error) {
	files, dirs := testOutputs(args)
	for _, dir := range dirs {
		if err := os.MkdirAll(dir, 0o777); err != nil {
			return nil, errors.Wrap(err, "create the test's output")
		}
	}
	files = slices.DeleteFunc(files, func(file string) bool { return within(file, guestOnlyDirs) }) // such as /dev/null
	for _, file := range files {
		f, err := os.OpenFile(file, os.O_CREATE|os.O_WRONLY, 0o666)
		if err != nil {
			return nil, errors.Wrap(err, "create the test's output")
		}
		_ = f.Close()
	}
	return append(files, dirs...), nil
}

// testOutputs reads the flags of package testing that name files and folders to write.
func testOutputs(args []string) (files, dirs []string) {
	values := map[string]string{}
	for i, arg := range args {
		flag, ok := strings.CutPrefix(strings.Replace(arg, "--test.", "-test.", 1), "-test.")
		if !ok {
			continue
		}
		name, value, joined := strings.Cut(flag, "=")
		if name == "artifacts" && !joined {
			value = "true"
		} else if !joined && i+1 < len(args) {
			value = args[i+1]
		}
		values[name] = value
	}
	for _, name := range []string{"blockprofile", "coverprofile", "cpuprofile", "memprofile", "mutexprofile", "trace", "testlogfile"} {
		file := values[name]
		if file == "" {
			continue
		}
		if !filepath.IsAbs(file) && name != "testlogfile" {
			file = filepath.Join(values["outputdir"], file)
		}
		files = append(files, file)
	}
	for _, name := range []string{"gocoverdir", "fuzzcachedir"} {
		if values[name] != "" {
			dirs = append(dirs, values[name])
		}
	}
	if values["artifacts"] == "true" {
		dirs = append(dirs, filepath.Join(values["outputdir"], "_artifacts"))
	}
	return files, dirs
}

// resolve returns an absolute path with no symbolic link. The guest cannot follow the host's links, since it
// mounts these paths before it has entered the host's root.
func resolve(path string) (string, error) {
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	return filepath.EvalSymlinks(path)
}

// within reports whether path is one of dirs or lies under one.
func within(path string, dirs []string) bool {
	return slices.ContainsFunc(dirs, func(dir string) bool {
		return path == dir || strings.HasPrefix(path, strings.TrimSuffix(dir, "/")+"/")
	})
}

// outermost returns the paths without those that lie under another of them.
func outermost(paths []string) []string {
	var kept []string
	for _, path := range slices.Sorted(slices.Values(paths)) {
		if !within(path, kept) {
			kept = append(kept, path)
		}
	}
	return kept
}
