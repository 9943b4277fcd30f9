package ibverbs

import (
	"fmt"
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
