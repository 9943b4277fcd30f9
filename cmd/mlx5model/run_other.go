//go:build !linux

package main

import (
	"runtime"

	"github.com/pkg/errors"
)

func run(options) (int, error) {
	return statusFailure, errors.Errorf("libmlx5 runs only on Linux, not on %s; use the device soft0 here", runtime.GOOS)
}
