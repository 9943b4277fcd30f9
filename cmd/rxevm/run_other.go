//go:build !linux || !amd64

package main

import (
	"runtime"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

func serveIfGuest() {}

func run(options) (int, error) {
	return protocol.StatusFailure, errors.Errorf(
		"the guest runs the host's own programs, so the host must be linux/amd64, not %s/%s; use the device soft0 here",
		runtime.GOOS, runtime.GOARCH)
}
