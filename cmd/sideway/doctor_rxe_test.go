//go:build rxe

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

const node = "/dev/infiniband/uverbs0"

// breaks runs a script that damages the virtual machine, and another when the test ends.
func breaks(t *testing.T, damage, repair string) {
	require.NotEmpty(t, os.Getenv("RXEVM"), "this test changes the machine, so run it under rxevm")
	sh := func(script string) {
		out, err := exec.Command("sh", "-ec", script).CombinedOutput()
		require.NoError(t, err, "%s: %s", script, out)
	}
	t.Setenv(sideway.DeviceEnv, "")
	sh(damage)
	t.Cleanup(func() { sh(repair) })
}

func examine(t *testing.T, status int, args ...string) map[string]doctor.Finding {
	t.Helper()
	return findings(t, start(t, append([]string{"sideway", "doctor", "--json"}, args...)...).wait().exits(t, status))
}

// examineAsNobody has so many bytes of locked memory.
func examineAsNobody(t *testing.T, status int, memlock uint64) map[string]doctor.Finding {
	t.Helper()
	var before syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(unix.RLIMIT_MEMLOCK, &before))
	require.NoError(t, syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &syscall.Rlimit{Cur: memlock, Max: before.Max}))
	defer func() { require.NoError(t, syscall.Setrlimit(unix.RLIMIT_MEMLOCK, &before)) }()
	cmd := exec.CommandContext(bounded(t), "/proc/self/exe", "doctor", "--json", testbed.Device)
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	return findings(t, startCmd(t, cmd).wait().exits(t, status))
}

func TestAMissingNodeIsFoundAndTheFallBackIsSaid(t *testing.T) {
	breaks(t, "mv "+node+" /dev/away", "mv /dev/away "+node)
	all := examine(t, exitFailure)
	requireFinding(t, all[testbed.Device+" node"], doctor.Fail, node+" is missing", "--device "+node)
	require.Equal(t, doctor.OK, all["soft0 transfer"].Status)

	listed := start(t, "sideway", "devices").wait().exits(t, exitFailure)
	require.Regexp(t, testbed.Device+` +- +UNUSABLE.*\nsoft0 +1 +ACTIVE`, listed.stdout)
	require.Contains(t, listed.stderr, "no device node")

	measured := start(t, "sideway", "perf", "write_bw", "--loopback", "-n", "5", "--json").wait().exits(t, 0)
	require.Equal(t, sideway.SoftDevice, decoded[perfReport](t, measured).Device)
	require.Regexp(t, "^[^\n]*using the software device soft0[^\n]*\n$", measured.stderr)
}

func TestDoctorFindsAMissingPermission(t *testing.T) {
	breaks(t, "chmod 600 "+node, "chmod 666 "+node)
	requireFinding(t, examineAsNobody(t, exitFailure, 1<<30)[testbed.Device+" permission"], doctor.Fail, "user 65534 may not open", "chmod a+rw "+node)
}

func TestDoctorOnlyWarnsOfAConnectionManagerThatIsNotNeeded(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	breaks(t, "chmod 666 "+node+"; chmod 600 /dev/infiniband/rdma_cm", "chmod 666 /dev/infiniband/rdma_cm")
	requireFinding(t, examineAsNobody(t, 0, 1<<30)[testbed.Device+" cm"], doctor.Warn, "rsocket", "/dev/infiniband/rdma_cm")
}

func TestDoctorFindsALowLimitOnLockedMemory(t *testing.T) {
	breaks(t, "chmod 666 "+node+" /dev/infiniband/rdma_cm", "true")
	all := examineAsNobody(t, 0, 1<<20)
	requireFinding(t, all[testbed.Device+" memlock"], doctor.Warn, "only 1024 KiB", "ulimit -l")
	requireFinding(t, examineAsNobody(t, exitFailure, 4096)[testbed.Device+" transfer"], doctor.Fail, "4096 bytes", "LimitMEMLOCK")

	root := findings(t, start(t, "sh", "-c", `ulimit -l 64; exec "$0" doctor --json`, "sideway").wait().exits(t, 0))
	requireFinding(t, root[testbed.Device+" memlock"], doctor.OK, "a capability lifts", "")
}

func TestDoctorFindsAMissingProviderOrLibrary(t *testing.T) {
	const providers = "/usr/lib/x86_64-linux-gnu/libibverbs"
	breaks(t, "mount -t tmpfs none "+providers, "umount "+providers)
	requireFinding(t, examine(t, exitFailure, testbed.Device)[testbed.Device+" provider"], doctor.Fail, "has none", "ibverbs-providers")

	library := must(filepath.EvalSymlinks("/usr/lib/x86_64-linux-gnu/libibverbs.so.1"))
	breaks(t, "mount --bind /dev/null "+library, "umount "+library)
	requireFinding(t, examine(t, exitFailure, testbed.Device)[" library"], doctor.Fail, "libibverbs.so.1", "libibverbs1")
}

// addDevice makes rxe1, whose link is up and has no address.
func addDevice(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE)
	breaks(t, `ip link add spare type dummy
		ip link set spare addrgenmode none up
		rdma link add rxe1 type rxe netdev spare`, "rdma link delete rxe1; ip link delete spare")
}

func TestDoctorFindsAMissingAddressAndADeadLink(t *testing.T) {
	addDevice(t)
	bare := findings(t, start(t, "sideway", "doctor", "--json", "rxe1").wait())
	requireFinding(t, bare["rxe1 gid"], doctor.Warn, "link-local", "ip address add ADDRESS/PREFIX dev spare")

	breaks(t, "ip link set spare down", "true")
	require.Eventually(t, func() bool {
		return strings.Contains(string(must(os.ReadFile("/sys/class/infiniband/rxe1/ports/1/state"))), "DOWN")
	}, time.Minute, 10*time.Millisecond)
	requireFinding(t, examine(t, exitFailure, "rxe1")["rxe1 port"], doctor.Fail, "DOWN", "ip link set")
	all := examine(t, 0)
	require.Equal(t, doctor.Warn, all["rxe1 port"].Status, "beside a port that works")
	require.Equal(t, doctor.OK, all["rxe0 transfer"].Status)
}

func TestAHiddenDeviceIsListedBesideAnother(t *testing.T) {
	addDevice(t)
	breaks(t, "mv "+node+" /dev/away", "mv /dev/away "+node)
	require.Regexp(t, `rxe0 +- +UNUSABLE.*\nrxe1 +1 +ACTIVE`, start(t, "sideway", "devices").wait().exits(t, exitFailure).stdout)
}

func TestGIDsAgreeWithSysfs(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE)
	entries := decoded[gidsReport](t, command(t, "gids", "rxe0", "--json").exits(t, 0)).GIDs
	require.Len(t, entries, 2)
	for i, e := range entries {
		want := must(os.ReadFile("/sys/class/infiniband/rxe0/ports/1/gids/" + "01"[i:i+1]))
		require.Equal(t, gid.MustParse(string(want)), e.GID)
		require.Equal(t, i == 1, e.Chosen)
	}
}

func TestDoctorFindsThatNoConnectionCanBeMadeAfterALinkWasDown(t *testing.T) {
	addDevice(t)
	awaitPort := func(file, want string) {
		require.Eventually(t, func() bool {
			text, _ := os.ReadFile("/sys/class/infiniband/rxe1/ports/1/" + file)
			return strings.Contains(string(text), want)
		}, time.Minute, 10*time.Millisecond)
	}
	breaks(t, "ip address add 198.51.100.1/24 dev spare", "true")
	awaitPort("gids/1", ":ffff:")
	require.Equal(t, doctor.OK, examine(t, 0, "rxe1")["rxe1 cm"].Status)

	breaks(t, "ip link set spare down", "true")
	awaitPort("state", "DOWN")
	breaks(t, "ip link set spare up", "true")
	awaitPort("state", "ACTIVE")
	awaitPort("gids/1", ":ffff:")
	if os.Getenv("RXEVM") == "6.1" { // which stops only at a connection message on the dead link
		require.Equal(t, doctor.OK, examine(t, 0, "rxe1")["rxe1 cm"].Status)
		return
	}
	all := examine(t, exitFailure, "rxe1")
	require.Equal(t, doctor.OK, all["rxe1 transfer"].Status)
	requireFinding(t, all["rxe1 cm"], doctor.Fail, "no answer", "`rdma link delete rxe1` and `rdma link add rxe1 type rxe netdev spare`")

	breaks(t, "rdma link delete rxe1; rdma link add rxe1 type rxe netdev spare", "true")
	awaitPort("gids/1", ":ffff:")
	require.Equal(t, doctor.OK, examine(t, 0, "rxe1")["rxe1 cm"].Status, "the fix works")
}

func TestDoctorFindsThatTheInterfaceIsInAnotherNamespace(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE)
	cmd := exec.CommandContext(bounded(t), "/proc/self/exe", "doctor", "--json", "rxe0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	all := findings(t, startCmd(t, cmd).wait())
	requireFinding(t, all["rxe0 gid"], doctor.Warn, "another network namespace", "--network host")
	requireFinding(t, all["rxe0 cm"], doctor.Warn, "in this network namespace", "--network host")
}

func TestAZoneGoesInAndComesOut(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE)
	entries := decoded[gidsReport](t, command(t, "gids", "rxe0", "--json", "--peer", "fe80::5%eth0").exits(t, 0)).GIDs
	linkLocal := entries[0].GID.Addr().String() + "%eth0"
	require.Equal(t, linkLocal, entries[0].Address)
	require.True(t, entries[0].Chosen)
	require.Contains(t, command(t, "gids", "rxe0", "--peer", "fe80::5%lo").exits(t, 0).stderr, "lo")

	for _, test := range [][]string{{"stream_lat"}, {"write_bw", "-R"}} {
		server := start(t, "sideway", "perf", "server", "--bind", linkLocal, "-p", "0")
		address, _, _ := strings.Cut(server.await(t, "waiting for a client on "), ",")
		require.Contains(t, address, "%eth0]:")
		command(t, append([]string{"perf", "-n", "2", "-s", "64"}, append(test, address)...)...).exits(t, 0)
	}
}

func TestOnIWARPAMissingAddressOrConnectionManagerIsAFailure(t *testing.T) {
	if !testbed.IWARP() {
		t.Skip("this kernel has no iWARP driver")
	}
	breaks(t, `ip link add spare type dummy
		ip link set spare addrgenmode none
		ip link set spare up
		rdma link add siw1 type siw netdev spare`, "rdma link delete siw1; ip link delete spare")
	requireFinding(t, examine(t, exitFailure, "siw1")["siw1 cm"], doctor.Fail, "no address", "ip address add ADDRESS/PREFIX dev spare")
	require.Regexp(t, `siw0 .* eth0 +0 +192.0.2.1 .* iWARP\nsiw1 .* spare +0 +- .* iWARP`, start(t, "sideway", "devices").wait().exits(t, 0).stdout)

	breaks(t, "ip address add fe80::7/64 dev spare", "true")
	linkLocal := findings(t, start(t, "sideway", "doctor", "--json", "siw1").wait())
	requireFinding(t, linkLocal["siw1 address"], doctor.Warn, "link-local", "ip address add ADDRESS/PREFIX dev spare")

	breaks(t, "ip address add 198.51.100.1/24 dev spare", "true")
	require.Equal(t, doctor.OK, examine(t, 0, "siw1")["siw1 transfer"].Status, "the fix works")

	breaks(t, "chmod 666 "+node+"; chmod 600 /dev/infiniband/rdma_cm", "chmod 666 /dev/infiniband/rdma_cm")
	requireFinding(t, examineAsNobody(t, exitFailure, 1<<30)["siw0 cm"], doctor.Fail, "will not work", "/dev/infiniband/rdma_cm")
}
