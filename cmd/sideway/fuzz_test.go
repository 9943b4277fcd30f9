package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/require"
)

// A command line that is accepted gives a valid plan, and a server with the same line accepts that plan.
func FuzzPerfsCommandLine(f *testing.F) {
	f.Add("write_bw -s 64,4K -n 10 -q 2 -l 4 --report_gbit -F")
	f.Add("ib_send_lat node1 -c UD -a -D 1.5")
	f.Add("atomic bandwidth --loopback -A cas -b -R --tclass=104")
	f.Add("server --use_cuda=0 --po 2")
	f.Fuzz(func(t *testing.T, line string) {
		command := new(cobra.Command)
		p := &perfCommand{app: new(app), perfFlags: newPerfFlags(command.Flags())}
		acceptPerftestFlags(command)
		if err := command.ParseFlags(strings.Fields(line)); err != nil {
			require.NotContains(t, usageMessage(explainUnknownFlag(err)), "\n")
			return
		}
		if p.readArguments(command.Flags().Args()) != nil || p.forever {
			return
		}
		require.NoError(t, p.plan.Check())
		require.NoError(t, p.checkClientPlan(p.plan))
	})
}
