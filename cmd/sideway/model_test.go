//go:build model

package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/sideway"
)

func TestDoctorQualifiesTheDirectPath(t *testing.T) {
	var direct []doctor.Finding
	for _, f := range decoded[doctorReport](t, command(t, "doctor", "--json").exits(t, 0)).Findings {
		if f.Check == "direct" {
			require.Equal(t, doctor.OK, f.Status, f.Detail)
			direct = append(direct, f)
		}
	}
	require.Len(t, direct, 10+1)
	for _, f := range direct[:10] {
		require.Positive(t, f.Rates.Provider, f.Detail)
		require.Positive(t, f.Rates.Direct, f.Detail)
	}
	require.Contains(t, direct[10].Detail, "the direct path passed")
}

func TestPerfNamesItsPath(t *testing.T) {
	for setting, want := range map[string]string{"0": "provider", "1": "direct"} {
		t.Setenv(sideway.DirectEnv, setting)
		for _, test := range []string{"write_bw", "stream_bw"} {
			r := command(t, "perf", test, "--loopback", "--bind", host(t), "-n", "5").exits(t, 0)
			require.Contains(t, r.stdout, ", "+want+" path")
		}
	}
}
