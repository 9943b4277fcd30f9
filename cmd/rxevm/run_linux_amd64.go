package main

import (
	"io"
	"os"
	"path/filepath"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/guest"
	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
	"github.com/rdma/rdma/cmd/rxevm/internal/vm"
)

// serveIfGuest does not return in the guest, where this executable is init.
func serveIfGuest() {
	if guest.IsInit() {
		guest.Main()
		os.Exit(protocol.StatusFailure)
	}
}

func run(opts options) (int, error) {
	cache, err := os.UserCacheDir()
	if err == nil {
		cache, err = filepath.Abs(cache)
	}
	if err != nil {
		return protocol.StatusFailure, errors.Wrap(err, "find a folder to cache kernels in")
	}
	job, err := newJob(opts)
	if err != nil {
		return protocol.StatusFailure, err
	}
	cfg := vm.Config{
		Kernel:    opts.kernel,
		Device:    opts.device,
		CPUs:      opts.cpus,
		MemoryMiB: opts.memoryMiB,
		Timeout:   opts.timeout,
		CacheDir:  filepath.Join(cache, "rxevm"),
		Stdin:     os.Stdin,
		Stdout:    os.Stdout,
		Stderr:    os.Stderr,
		Console:   io.Discard,
	}
	if opts.console {
		cfg.Console = os.Stderr
	}
	return vm.Run(cfg, job)
}
