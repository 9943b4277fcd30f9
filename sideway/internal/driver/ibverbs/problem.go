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

// missing returns the ENODEV for something that is not installed or loaded, and that a device needs.
func missing(format string, args ...any) error {
	return &problem{fmt.Sprintf(format, args...), syscall.ENODEV}
}

// A shortage is one of these errnos. It means that the process ran out of descriptors or memory, so
// it must not be reported as a device or library that is missing.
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
