package main

import (
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// findings returns a doctor's findings under "device check", and requires a fix of each that is not OK.
func findings(t *testing.T, r ran) map[string]doctor.Finding {
	t.Helper()
	all := map[string]doctor.Finding{}
	for _, f := range decoded[doctorReport](t, r).Findings {
		require.Equal(t, f.Status != doctor.OK, f.Fix != "", "%+v", f)
		all[f.Device+" "+f.Check] = f
	}
	return all
}

func requireFinding(t *testing.T, f doctor.Finding, status doctor.Status, detail, fix string) {
	t.Helper()
	require.Equal(t, status, f.Status, "%+v", f)
	require.Contains(t, f.Detail, detail)
	require.Contains(t, f.Fix, fix)
}

func TestDoctorPassesAWorkingDevice(t *testing.T) {
	all := findings(t, command(t, "doctor", "--json").exits(t, 0))
	checks := []string{"port", "transfer"}
	if sidewaytest.Has(t, sidewaytest.ManualConnect) { // only then does a program choose a GID
		checks = append(checks, "gid")
	}
	for _, check := range checks {
		require.Equal(t, doctor.OK, all[device()+" "+check].Status, check)
	}
	if testbed.InfiniBand() { // no interface lists the model's IPoIB address
		requireFinding(t, all[device()+" cm"], doctor.Warn, "no IPoIB address", "modprobe ib_ipoib")
		return
	}
	requireFinding(t, all[device()+" cm"], doctor.OK, "connected to itself", "")
}

func TestDoctorFindsAWrongSettingOfTheDirectPath(t *testing.T) {
	t.Setenv(sideway.DirectEnv, "fast")
	all := findings(t, command(t, "doctor", "--json").exits(t, exitFailure))
	requireFinding(t, all[device()+" direct"], doctor.Fail, `"fast"`, "1 or 0")
}

func TestDoctorTellsWhenTheSoftwareDeviceIsAlone(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	t.Setenv("SIDEWAY_SOFT_DIR", file)
	all := findings(t, start(t, "sideway", "doctor", "--json", sideway.SoftDevice).wait().exits(t, 0))
	requireFinding(t, all["soft0 processes"], doctor.Warn, "cannot reach other processes", "SIDEWAY_SOFT_DIR")
	require.Equal(t, doctor.OK, all["soft0 transfer"].Status)
	require.Contains(t, start(t, "sideway", "perf", "server", "-d", "soft0", "--bind", "127.0.0.1").wait().exits(t, exitFailure).stderr, "this process only")
}

func TestDoctorFollowsSysfsPath(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("only Linux has sysfs")
	}
	root := t.TempDir()
	require.NoError(t, os.MkdirAll(filepath.Join(root, "class/infiniband/moved0"), 0o700))
	t.Setenv("SYSFS_PATH", root)
	all := findings(t, start(t, "sideway", "doctor", "--json", "moved0").wait().exits(t, exitFailure))
	requireFinding(t, all[" kernel"], doctor.OK, "has moved0", "")
	requireFinding(t, all["moved0 node"], doctor.Fail, "to no program", "ib_uverbs")
}
