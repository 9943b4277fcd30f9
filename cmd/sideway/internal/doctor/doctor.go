// Package doctor finds what keeps this process from using RDMA. It changes nothing, and its
// transfers go from a port to itself.
//
// The checks run from the bottom up, and each records a Finding. A failure skips the checks above it.
//
//  1. The machine: the kernel's devices and libibverbs (machine_linux.go).
//  2. Each device: its node, provider and locked memory (machine_linux.go).
//  3. Each port: its state, its GID and a transfer (device.go), the connection manager (cm.go), and
//     the direct path (direct.go).
package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/rdma/rdma/sideway"
)

// Status is the verdict of a check.
type Status string

// The verdicts. A warning is about something that only some programs will run into.
const (
	OK   Status = "ok"
	Warn Status = "warn"
	Fail Status = "fail"
)

// Finding is the result of one check. Unless it is OK, it has a Fix.
type Finding struct {
	Check  string `json:"check"`
	Device string `json:"device,omitempty"`
	Port   uint8  `json:"port,omitempty"`
	Status Status `json:"status"`
	Detail string `json:"detail"`
	Fix    string `json:"fix,omitempty"`
	Rates  *Rates `json:"messages_per_sec,omitempty"`
}

// Rates are the messages per second that one operation reached on each data path.
type Rates struct {
	Provider float64 `json:"provider"`
	Direct   float64 `json:"direct"`
}

// checker collects findings. Each is labelled with the device and port that are being checked.
type checker struct {
	findings []Finding
	device   string
	port     uint8
}

func (c *checker) add(status Status, check, fix, format string, args ...any) {
	c.findings = append(c.findings, Finding{Check: check, Device: c.device, Port: c.port, Status: status, Detail: fmt.Sprintf(format, args...), Fix: fix})
}

func (c *checker) ok(check, format string, args ...any) { c.add(OK, check, "", format, args...) }

// reason returns an error's text without the library's prefix.
func reason(err error) string { return strings.TrimPrefix(err.Error(), "sideway: ") }

func isSoft(name string) bool { return strings.EqualFold(strings.TrimSpace(name), sideway.SoftDevice) }

// Examine checks the machine and the named devices. With no names it checks every device,
// and if none can be used, calls fallBack and checks the software device too.
func Examine(ctx context.Context, names []string, fallBack func()) []Finding {
	var c checker
	all := len(names) == 0
	works := false
	if all || slices.ContainsFunc(names, func(name string) bool { return !isSoft(name) }) {
		listed, err := sideway.Devices()
		loaded := c.checkMachine(err)
		if all {
			names = KernelDevices()
		}
		for _, name := range names {
			c.device = name
			if !isSoft(name) && ctx.Err() == nil && c.checkAccess(listed, loaded) {
				works = c.checkDevice(ctx) || works
			}
		}
	}
	if all && !works && ctx.Err() == nil {
		fallBack()
		names = []string{sideway.SoftDevice}
	}
	if slices.ContainsFunc(names, isSoft) {
		c.device = sideway.SoftDevice
		c.checkDevice(ctx)
	}
	if all && works {
		c.downgradeDeadPorts(func(Finding) bool { return true })
	}
	return c.findings
}

// downgradeDeadPorts turns the failures of ports that are down into warnings. Beside a port that works, such
// a port most often just has no cable.
func (c *checker) downgradeDeadPorts(match func(Finding) bool) {
	for i, f := range c.findings {
		if f.Check == portCheck && f.Status == Fail && match(f) {
			c.findings[i].Status = Warn
		}
	}
}
