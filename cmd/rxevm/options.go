package main

import (
	"flag"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

const (
	maxCPUs      = 64
	minMemoryMiB = 256
	maxMemoryMiB = 64 << 10
)

type options struct {
	kernel    string
	device    protocol.Device
	timeout   time.Duration
	cpus      int
	memoryMiB int
	console   bool
	shared    []string
	command   []string
}

func (o *options) flags() *flag.FlagSet {
	flags := flag.NewFlagSet("rxevm", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&o.kernel, "kernel", "6.12", "kernel `series`: 6.1 or 6.12")
	o.device = protocol.SoftRoCE
	flags.Func("device", "the guest's `device`: rxe0 for Soft-RoCE (the default), or siw0 for Soft-iWARP", o.setDevice)
	flags.DurationVar(&o.timeout, "timeout", 15*time.Minute, "time limit for the command, such as 90s or 1h; 0 is none")
	flags.IntVar(&o.cpus, "cpus", 2, "`number` of processors")
	flags.IntVar(&o.memoryMiB, "memory", 2048, "memory in `MiB`")
	flags.BoolVar(&o.console, "console", false, "copy the kernel's warnings and errors to stderr")
	flags.Func("share", "let the command write to this `path` of the host; may be repeated", func(path string) error {
		if path == "" {
			return errors.New("the path is empty")
		}
		o.shared = append(o.shared, path)
		return nil
	})
	return flags
}

func (o *options) setDevice(name string) error {
	switch strings.ToLower(strings.TrimSpace(name)) {
	case "rxe0", "rxe", "roce":
		o.device = protocol.SoftRoCE
	case "siw0", "siw", "iwarp":
		o.device = protocol.SoftIWARP
	default:
		return errors.New("use rxe0 or siw0")
	}
	return nil
}

func printUsage(w io.Writer) {
	fmt.Fprint(w, "Usage: rxevm [flags] command [argument...]\n\n"+
		"Runs a command in a virtual machine that has a Soft-RoCE or a Soft-iWARP device.\n\n")
	flags := new(options).flags()
	flags.SetOutput(w)
	flags.PrintDefaults()
}

func parseOptions(args []string) (options, error) {
	var o options
	flags := o.flags()
	if err := flags.Parse(args); err != nil {
		return o, fmt.Errorf("%w; see rxevm -help", err)
	}
	o.command = flags.Args()
	o.kernel = strings.TrimPrefix(strings.ToLower(strings.TrimSpace(o.kernel)), "v")
	switch {
	case !regexp.MustCompile(`^\d{1,3}\.\d{1,3}$`).MatchString(o.kernel):
		return o, errors.Errorf("-kernel %q is not a kernel series; use 6.1 or 6.12", o.kernel)
	case o.timeout < 0:
		return o, errors.Errorf("-timeout %v is negative; use 0 for no limit", o.timeout)
	case o.cpus < 1 || o.cpus > maxCPUs:
		return o, errors.Errorf("-cpus %d is out of range; use 1 to %d", o.cpus, maxCPUs)
	case o.memoryMiB < minMemoryMiB || o.memoryMiB > maxMemoryMiB:
		return o, errors.Errorf("-memory %d is out of range; use %d to %d (MiB)", o.memoryMiB, minMemoryMiB, maxMemoryMiB)
	case len(o.command) == 0:
		return o, errors.New("no command to run; try rxevm ibv_devinfo, or see rxevm -help")
	}
	return o, nil
}
