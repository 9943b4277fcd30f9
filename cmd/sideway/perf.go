package main

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/perf"
	"github.com/rdma/rdma/sideway/connecter"
)

// serverArgument, in place of a test's name, asks for a server of any test.
const serverArgument = "server"

// perfCommand is one run of sideway perf.
type perfCommand struct {
	*app
	*perfFlags
	host    string // of the server; empty on the server
	forever bool   // a server of any test, for one client after another
}

func (a *app) perf() *cobra.Command {
	command := &cobra.Command{
		Use:   "perf TEST [HOST]",
		Short: "Measure bandwidth and latency, like perftest",
		Long: `Measure bandwidth or latency. TEST is one of

  send_bw   write_bw   read_bw   atomic_bw   stream_bw   endpoint_bw   transfer_bw
  send_lat  write_lat  read_lat  atomic_lat  stream_lat  endpoint_lat

Without HOST it is the server, and takes the test's settings from its client.
"sideway perf server" serves any test, to one client after another. Both sides must be
sideway perf; it does not talk to perftest. Anyone who can reach the TCP port can run a test.

As in perftest, latency is half a round trip, except for reads and atomics, and -n counts
for each QP. Each size is warmed up first, and its data is verified afterwards. The flags
are perftest's, and a long one may be cut to a unique prefix.`,
		Example: `  sideway perf write_bw --loopback -s 64,4K,1M
  sideway perf server                          on one machine
  sideway perf send_lat node1 -n 100000        on another
  sideway perf write_bw node1 -a -q 4 --report_gbits
  sideway perf read_bw node1 -d mlx5_1 -D 30 --tclass 104 --json`,
	}
	p := &perfCommand{app: a, perfFlags: newPerfFlags(command.Flags())}
	command.RunE = func(_ *cobra.Command, args []string) error {
		if err := p.readArguments(args); err != nil {
			return usageError{err}
		}
		return p.run(command.Context())
	}
	return command
}

func (p *perfCommand) readArguments(args []string) (err error) {
	if len(args) > 1 {
		if _, err := perf.ParseTest(args[0] + args[1]); err == nil { // the test is typed as two words, such as "write bw"
			args = append([]string{args[0] + args[1]}, args[2:]...)
		}
	}
	switch len(args) {
	case 0:
		return errors.New("name a test, such as write_bw or send_lat")
	case 1:
	case 2:
		p.host = strings.TrimSpace(args[1])
		if p.host == "" {
			return errors.New("the host is empty")
		}
	default:
		return errors.Errorf("unexpected argument %q after the test and the host", args[2])
	}
	p.forever = strings.EqualFold(args[0], serverArgument)
	switch {
	case p.forever && (p.host != "" || p.loopback):
		return errors.New("a server takes no host and no --loopback; to choose its address, use --bind")
	case p.host != "" && p.loopback:
		return errors.New("give either a host or --loopback")
	case p.forever:
		return p.checkSide()
	}
	p.plan.Test, err = perf.ParseTest(args[0])
	if err != nil {
		return err
	}
	return p.check()
}

func (p *perfCommand) run(ctx context.Context) (err error) {
	side := p.side
	side.Device, err = p.open(p.device)
	if err != nil {
		return err
	}
	defer side.Device.Close()
	side.AllDevices = p.device == ""
	bound, err := netip.ParseAddrPort(p.withPort(p.bind))
	if err == nil && !bound.Addr().IsUnspecified() {
		side.Address = bound.Addr()
	}
	r := &perfReport{Device: side.Device.Name(), Runs: []*perfRun{}}
	p.report = r
	p.watch(&side, r)
	switch {
	case p.loopback:
		return side.Loopback(ctx, p.plan)
	case side.Device.Attributes().Isolation != "":
		return errors.Errorf("%s reaches this process only: %s; use --loopback, or see `sideway doctor`", side.Device.Name(), side.Device.Attributes().Isolation)
	case p.host == "":
		return p.serve(ctx, side, r)
	}
	conn, err := p.dial(ctx)
	if err != nil {
		return err
	}
	return side.Run(ctx, conn, p.plan)
}

// withPort adds -p to a host that names no port of its own.
func (p *perfCommand) withPort(host string) string {
	_, _, err := net.SplitHostPort(host)
	if err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(int(p.port)))
}

// dial connects to the server. It keeps trying until the timeout, so the two sides may start in either
// order.
func (p *perfCommand) dial(ctx context.Context) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, p.side.Timeout)
	defer cancel()
	conn, err := connecter.Dial(ctx, p.withPort(p.host))
	if err != nil {
		return nil, errors.Errorf("%v; start `sideway perf server` there", err)
	}
	return conn.NetConn(), nil
}

func (p *perfCommand) serve(ctx context.Context, side perf.Side, r *perfReport) error {
	listener, err := connecter.Config{}.Listen(ctx, p.withPort(p.bind))
	if err != nil {
		return errors.Errorf("%v; choose another port with -p, or address with --bind", err)
	}
	defer listener.Close()
	p.notef("waiting for a client on %v, with %s", listener.Addr(), side.Device.Name())
	side.Accept = func(theirs perf.Plan) error {
		if !p.forever && theirs.Test != p.plan.Test {
			return errors.Errorf("the server runs %v, but the client %v; name the same test, or use `sideway perf server`", p.plan.Test, theirs.Test)
		}
		return p.checkClientPlan(theirs)
	}
	for {
		conn, err := listener.Accept(ctx)
		switch {
		case p.forever && ctx.Err() != nil:
			return nil // an interrupt is the normal way to stop this server
		case err != nil:
			return err
		case !p.forever:
			_ = listener.Close() // a second client is refused rather than kept waiting
			return side.Serve(ctx, conn.NetConn())
		}
		if err := side.Serve(ctx, conn.NetConn()); err != nil && ctx.Err() == nil {
			p.notef("client %v: %v", conn.NetConn().RemoteAddr(), err)
		}
		r.Runs = slices.Delete(r.Runs, 0, max(len(r.Runs)-keptRuns, 0))
	}
}
