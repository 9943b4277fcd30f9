package main

import (
	"fmt"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
)

type doctorReport struct {
	Findings []doctor.Finding `json:"findings"`
	outcome
}

func (a *app) doctor() *cobra.Command {
	return withDeviceArguments(&cobra.Command{
		Use:   "doctor [DEVICE...]",
		Short: "Find out why RDMA does not work, and how to fix it",
		Long: `Check the kernel, libraries, providers, device nodes, permissions, locked memory, ports
and GIDs, then move real data through each active port and connect it to itself. On a ConnectX
NIC, try each operation on the direct path and on the provider's, and advise. Run it as the user, and in the
container, that your program runs in.

It checks the named devices, or else $SIDEWAY_DEVICE, or else all. It changes nothing, and
exits with 1 if a check fails; a warning does not count.`,
		Example: `  sideway doctor
  sideway doctor mlx5_0
  sideway doctor --json | jq '.findings[] | select(.status != "ok")'`,
	}, func(command *cobra.Command, names []string) error {
		name := deviceFromEnv()
		if len(names) == 0 && name != "" {
			names = []string{name}
		}
		r := &doctorReport{Findings: doctor.Examine(command.Context(), names, a.noteFallback)}
		a.report = r
		t := newTable(a.text(), "STATUS", "DEVICE", "CHECK", "FINDING")
		failed := 0
		for _, f := range r.Findings {
			t.row(string(f.Status), f.Device, f.Check, f.Detail)
			if f.Fix != "" {
				fmt.Fprintf(t.w, "\t\t\tfix: %s\n", f.Fix)
			}
			if f.Status == doctor.Fail {
				failed++
			}
		}
		t.flush()
		err := command.Context().Err()
		if err == nil && failed > 0 {
			err = errors.Errorf("%d of %d checks failed", failed, len(r.Findings))
		}
		return err
	})
}
