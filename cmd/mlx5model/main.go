// Mlx5model runs a command on a model of the kernel and of ConnectX NICs, under the machine's own
// libibverbs, libmlx5 and librdmacm.
//
//	mlx5model ibv_devinfo
//	go test -exec "mlx5model -link ib" ./...
//
// The command and its children share a private fabric with the devices mlx5_0 to mlx5_2. It needs
// gcc, and neither root nor a NIC. docs/mlx5-model.md is the manual.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/pkg/errors"
)

const (
	statusUsage     = 2
	statusFailure   = 125 // the model could not run
	statusNotFound  = 127
	statusMalformed = 134 // as for a process that SIGABRT ended

	maxDevices = 8
)

type options struct {
	link    string
	devices int
	meter   bool
	command []string
}

func parseOptions(args []string) (options, error) {
	var opts options
	flags := flag.NewFlagSet("mlx5model", flag.ContinueOnError)
	flags.StringVar(&opts.link, "link", "roce", "the link layer: roce or ib")
	flags.IntVar(&opts.devices, "devices", 3, fmt.Sprintf("how many devices the fabric has, up to %d", maxDevices))
	flags.BoolVar(&opts.meter, "meter", false, "report the time that a program takes to post and poll each write or read of a stream")
	flags.Usage = func() {
		fmt.Fprintln(flags.Output(), "Usage: mlx5model [flags] COMMAND [ARGUMENT...]")
		flags.PrintDefaults()
	}
	if err := flags.Parse(args); err != nil {
		return opts, err
	}
	opts.command = flags.Args()

	var err error
	switch {
	case opts.link != "roce" && opts.link != "ib":
		err = errors.Errorf("-link must be roce or ib, not %q", opts.link)
	case opts.devices < 1 || opts.devices > maxDevices:
		err = errors.Errorf("-devices must be from 1 to %d, not %d", maxDevices, opts.devices)
	case len(opts.command) == 0:
		err = errors.New("name a command to run, as in: mlx5model ibv_devinfo")
	}
	if err != nil {
		fmt.Fprintln(flags.Output(), "mlx5model:", err)
	}
	return opts, err
}

func main() {
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		os.Exit(statusUsage)
	}
	status, err := run(opts)
	if err != nil {
		fmt.Fprintln(os.Stderr, "mlx5model:", err)
	}
	os.Exit(status)
}
