package sideway

import (
	"cmp"
	"fmt"
	"net"
	"strings"
	"syscall"

	"github.com/pkg/errors"
)

// Causes that callers may want to tell apart with errors.Is. A feature that the
// device lacks is errors.ErrUnsupported.
var (
	// ErrClosed is the cause when an object is used after its Close, or its parent's.
	// It matches net.ErrClosed too.
	ErrClosed error = closedError{}
	// ErrNoDevice is the cause when no device was named and no real one can be used.
	ErrNoDevice error = cause("no usable RDMA device")
	// ErrInUse is the cause when Close is refused because something depends on the object.
	ErrInUse error = cause("still in use")
	// ErrStale is the cause when a handle or batch belongs to a state that its QP has left.
	ErrStale error = cause("out of date")
	// ErrQueueFull is the cause when a queue has no room until completions are polled.
	ErrQueueFull error = cause("queue is full")
	// ErrTooManySGEs is the cause when a request has more buffers than its queue allows.
	ErrTooManySGEs error = cause("too many buffers in one request")
	// ErrInlineTooLong is the cause when inline data exceeds what the QP was granted.
	ErrInlineTooLong error = cause("inline data is too long")
	// ErrUnsignaled is the cause when a request would fill the send queue with
	// unsignaled requests, which nothing could ever free.
	ErrUnsignaled error = cause("too many unsignaled requests in a row")
	// ErrOverrun is the cause when a CQ has overflowed or failed, and lost completions.
	ErrOverrun error = cause("the CQ overran and lost completions")
	// ErrDeviceFailed is the cause when the device has had a fatal error or was removed.
	ErrDeviceFailed error = cause("the device failed or was removed")
)

// cause is a sentinel without a stack, which would only point at package initialisation.
type cause string

func (c cause) Error() string { return string(c) }

type closedError struct{}

func (closedError) Error() string { return "closed" }
func (closedError) Unwrap() error { return net.ErrClosed }

// RefusedError reports a call that this library refused. The device never saw it, and
// nothing has changed.
type RefusedError struct {
	Op  string // such as "create QP"
	Err error  // the reason; a *qpstate.Error for a wrong transition
}

func (e *RefusedError) Error() string { return "sideway: cannot " + e.Op + ": " + e.Err.Error() }

// Unwrap returns the reason.
func (e *RefusedError) Unwrap() error { return e.Err }

// DriverError reports a call that passed our checks and that the driver, the kernel or
// the device then refused.
type DriverError struct {
	Op     string // such as "create QP"
	Device string
	Err    error  // a syscall.Errno, or an error that wraps one
	Sent   string // the values that were sent, if any
	Hint   string // the likely cause and its remedy, if known
}

func (e *DriverError) Error() string {
	msg := fmt.Sprintf("sideway: %s: refused by the driver of %s: %v", e.Op, e.Device, e.Err)
	if e.Hint != "" {
		msg += ": " + e.Hint
	}
	if e.Sent != "" {
		msg += " (sent " + e.Sent + ")"
	}
	return msg
}

// Unwrap returns the errno.
func (e *DriverError) Unwrap() error { return e.Err }

// Is matches ErrDeviceFailed for EIO, which a call may get before the device's event has come.
func (e *DriverError) Is(target error) bool {
	return target == ErrDeviceFailed && errors.Is(e.Err, syscall.EIO)
}

// PostError reports a batch that was not posted whole. The first Posted requests are
// with the device and will complete as usual. If the queue was full, the batch keeps
// the others for PostRest. Otherwise they were dropped.
type PostError struct {
	Posted int
	Total  int
	Err    error // a *RefusedError, a *DriverError, or one that matches ErrQueueFull
}

func (e *PostError) Error() string {
	return fmt.Sprintf("%v (%d of %d requests posted)", e.Err, e.Posted, e.Total)
}

// Unwrap returns the reason.
func (e *PostError) Unwrap() error { return e.Err }

// refuse makes the RefusedError of a control call.
func refuse(op string, reason error) error {
	return errors.WithStack(&RefusedError{Op: op, Err: reason})
}

// refusef is refuse with a reason in the manner of fmt.Errorf.
func refusef(op, format string, args ...any) error {
	return refuse(op, fmt.Errorf(format, args...))
}

// problems collects the reasons for one refusal, so that its error reports them all.
type problems []error

func (p problems) Error() string {
	texts := make([]string, len(p))
	for i, err := range p {
		texts[i] = err.Error()
	}
	return strings.Join(texts, "; ")
}

func (p problems) Unwrap() []error { return p }

// with adds a problem. It never writes to p's array, which copies of a builder share.
func (p problems) with(err error) problems {
	if err == nil {
		return p
	}
	return append(p[:len(p):len(p)], err)
}

func (p problems) withf(format string, args ...any) problems {
	return p.with(fmt.Errorf(format, args...))
}

// atLeast adds a problem if a setter's value is too small.
func (p problems) atLeast(setter string, value, least int) problems {
	if value < least {
		return p.withf("%s is %d, but must be at least %d", setter, value, least)
	}
	return p
}

// atMost adds a problem if a setter's value is above the device's limit.
func (p problems) atMost(setter string, value, limit int, dev *Device) problems {
	if value > limit {
		return p.withf("%s is %d, but %s allows at most %d", setter, value, dev.Name(), limit)
	}
	return p
}

// hints are the likely causes of the errnos of one call.
type hints map[syscall.Errno]string

// generalHints hold for any call.
var generalHints = hints{
	syscall.EIO:        "the device failed or was removed; close it and open it again",
	syscall.ENODEV:     "the device or its network interface is gone; see `rdma link`",
	syscall.EOPNOTSUPP: "this device, its provider or this version of rdma-core lacks the feature",
	syscall.EMFILE:     "the process is out of file descriptors; raise `ulimit -n`",
	syscall.ENFILE:     "the system is out of open files; raise `sysctl fs.file-max`",
	syscall.ENOMEM:     "the device or the process is out of resources; close objects that are not needed",
	syscall.EAGAIN:     "the RDMA cgroup's limit may be reached; see rdma.max",
}

// driverError makes the DriverError of a control call.
func driverError(device, op string, err error, sent string, likely hints) error {
	e := &DriverError{Op: op, Device: device, Err: err, Sent: sent}
	// An error that is more than an errno comes with its own diagnosis.
	if errno, bare := err.(syscall.Errno); bare { //nolint:errorlint // see above
		e.Hint = cmp.Or(likely[errno], generalHints[errno])
	}
	return errors.WithStack(e)
}
