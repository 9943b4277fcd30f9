package ibverbs

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
)

// problem is an errno that comes with its cause and remedy.
type problem struct {
	text  string
	errno syscall.Errno
}

func (p *problem) Error() string { return p.text }
func (p *problem) Unwrap() error { return p.errno }

// missing reports a piece without which there is no device.
func missing(format string, args ...any) error {
	return &problem{fmt.Sprintf(format, args...), syscall.ENODEV}
}

// shortages mean that the process ran out of something, which says nothing of the machine.
var shortages = []syscall.Errno{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM}

// Exhausted reports whether err is a shortage.
func Exhausted(err error) bool {
	return slices.Contains(shortages, errnoIn(err))
}

// errnoIn returns the errno that err wraps, or 0.
func errnoIn(err error) syscall.Errno {
	errno, _ := errors.AsType[syscall.Errno](err)
	return errno
}
