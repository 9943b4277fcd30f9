// Package doctor finds what keeps this process from using RDMA. It changes nothing, and
// its transfers go from a port to itself.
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

// The verdicts. A warning is of something that only some programs will run into.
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

// Rates are the messages a second of one operation on both data paths.
type Rates struct {
	Provider float64 `json:"provider"`
	Direct   float64 `json:"direct"`
}

// exam collects findings about one device and port at a time.
type exam struct {
	findings []Finding
	device   string
	port     uint8
}

func (e *exam) add(status Status, check, fix, format string, args ...any) {
	e.findings = append(e.findings, Finding{Check: check, Device: e.device, Port: e.port, Status: status, Detail: fmt.Sprintf(format, args...), Fix: fix})
}

func (e *exam) ok(check, format string, args ...any) { e.add(OK, check, "", format, args...) }

func reason(err error) string { return strings.TrimPrefix(err.Error(), "sideway: ") }

func isSoft(name string) bool { return strings.EqualFold(strings.TrimSpace(name), sideway.SoftDevice) }

// Examine checks the machine and the named devices. With no names it checks every device,
// and if none can be used, calls fallBack and checks the software device too.
func Examine(ctx context.Context, names []string, fallBack func()) []Finding {
	var e exam
	all, works := len(names) == 0, false
	if all || slices.ContainsFunc(names, func(name string) bool { return !isSoft(name) }) {
		listed, err := sideway.Devices()
		loaded := e.machine(err)
		if all {
			names = KernelDevices()
		}
		for _, name := range names {
			if e.device = name; !isSoft(name) && ctx.Err() == nil && e.reachable(listed, loaded) {
				works = e.examineDevice(ctx) || works
			}
		}
	}
	if all && !works && ctx.Err() == nil {
		fallBack()
		names = []string{sideway.SoftDevice}
	}
	if slices.ContainsFunc(names, isSoft) {
		e.device = sideway.SoftDevice
		e.examineDevice(ctx)
	}
	if all && works {
		e.excusePorts(func(Finding) bool { return true })
	}
	return e.findings
}

// excusePorts makes warnings of dead ports: beside one that works, they are most often not cabled.
func (e *exam) excusePorts(match func(Finding) bool) {
	for i, f := range e.findings {
		if f.Check == checkPort && f.Status == Fail && match(f) {
			e.findings[i].Status = Warn
		}
	}
}
