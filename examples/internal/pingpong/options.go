// Package pingpong is what rc_pingpong and ud_pingpong share: the flags, TCP exchange and
// output of rdma-core's tools, and the loop that bounces a message.
package pingpong

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
)

// Options are the flags that both tools have.
type Options struct {
	Host         string // empty on the server
	TCPPort      uint16
	Device       string
	Port         uint8
	Size         int
	RecvDepth    int
	Iterations   int
	ServiceLevel uint8
	Events       bool
	GIDIndex     int // negative: choose one
	Check        bool
}

// Command makes a command that fills o from the shared flags, and calls run. o.Size is the default size.
func (o *Options) Command(name string, run func(context.Context) error) *cobra.Command {
	cmd := &cobra.Command{
		Use:           name + " [flags] [host]",
		Short:         "With no host, wait for a client. With one, connect to the server there.",
		Args:          cobra.MaximumNArgs(1),
		SilenceUsage:  true,
		SilenceErrors: true,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				o.Host = strings.Trim(args[0], "[] ")
				if o.Host == "" {
					return errors.New("the host is empty; name the server, or leave it out to be the server")
				}
			}
			if o.Size < 0 || o.Size > math.MaxInt32 || o.RecvDepth < 1 || o.Iterations < 1 || o.Port < 1 {
				return errors.New("--size must be from 0 to below 2 GiB, and --rx-depth, --iters and --ib-port 1 or more")
			}
			return run(cmd.Context())
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.Uint16VarP(&o.TCPPort, "port", "p", 18515, "TCP `port`; with 0 the server picks one and prints it")
	f.StringVarP(&o.Device, "ib-dev", "d", "", "RDMA `device` (default $SIDEWAY_DEVICE, or the first active one)")
	f.Uint8VarP(&o.Port, "ib-port", "i", 1, "`port` of the device")
	f.IntVarP(&o.Size, "size", "s", o.Size, "`bytes` in a message")
	f.IntVarP(&o.RecvDepth, "rx-depth", "r", 500, "`number` of receives to post at a time")
	f.IntVarP(&o.Iterations, "iters", "n", 1000, "`number` of round trips")
	f.Uint8VarP(&o.ServiceLevel, "sl", "l", 0, "service `level`")
	f.BoolVarP(&o.Events, "events", "e", false, "sleep until a completion comes, rather than poll")
	f.IntVarP(&o.GIDIndex, "gid-idx", "g", -1, "`slot` of the source GID; -1 chooses the best")
	f.BoolVarP(&o.Check, "chk", "c", false, "check the data that arrived; the client must have this flag too")
	return cmd
}

// Main runs a command, and exits with status 1 if it fails.
func Main(cmd *cobra.Command) {
	if err := cmd.Execute(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", cmd.Name(), err)
		os.Exit(1)
	}
}

// QPBuilder makes a PD and a CQ, and describes a queue pair on them with room for one send.
func (o *Options) QPBuilder(dev *sideway.Device, timestamps bool) (sideway.QPBuilder, error) {
	pd, err := dev.AllocPD()
	if err != nil {
		return sideway.QPBuilder{}, err
	}
	cq, err := dev.CQBuilder().Entries(o.RecvDepth + 1).Timestamps(timestamps).Build()
	if err != nil {
		return sideway.QPBuilder{}, err
	}
	return pd.QPBuilder().SendCQ(cq).RecvCQ(cq).MaxSendWR(1).MaxRecvWR(o.RecvDepth), nil
}

// ConnectOptions gives the flags that concern a queue pair's address.
func (o *Options) ConnectOptions() sideway.ConnectOptions {
	opts := sideway.ConnectOptions{Port: o.Port, ServiceLevel: ah.ServiceLevel(o.ServiceLevel)}
	if o.GIDIndex >= 0 {
		opts.GIDFilters = []gid.Filter{gid.AtIndex(o.GIDIndex)}
	}
	return opts
}

func (o *Options) isClient() bool { return o.Host != "" }
