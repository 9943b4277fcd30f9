//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
)

// tree makes files from entries of the forms "folder/", "file=text" and "link->target".
func tree(t *testing.T, entries ...string) string {
	t.Helper()
	root := t.TempDir()
	for _, entry := range entries {
		entry, target, isLink := strings.Cut(entry, "->")
		name, text, isFile := strings.Cut(entry, "=")
		path := filepath.Join(root, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
		switch {
		case isLink:
			require.NoError(t, os.Symlink(target, path))
		case isFile:
			require.NoError(t, os.WriteFile(path, []byte(text+"\n"), 0o600))
		default:
			require.NoError(t, os.MkdirAll(path, 0o700))
		}
	}
	return root
}

// fakeHost is a machine with those files, whose providers are in the folder "providers".
func fakeHost(t *testing.T, entries ...string) host {
	t.Helper()
	root := tree(t, entries...)
	return host{
		sys:       filepath.Join(root, "sys"),
		dev:       filepath.Join(root, "dev"),
		providers: func() (providers, error) { return loadProvidersIn(filepath.Join(root, "providers")) },
		noNetlink: func() bool { return false },
	}
}

const (
	fakeDevice = "sys/class/infiniband/mlx5_0/device/driver->../../bus/pci/drivers/mlx5_core"
	fakeUverbs = "sys/class/infiniband_verbs/uverbs3/ibdev=mlx5_0"
	fakeNode   = "dev/infiniband/uverbs3="
)

func TestEmptyListNamesTheMissingPiece(t *testing.T) {
	for want, entries := range map[string][]string{
		"no RDMA support loaded: load":                              nil,
		"the kernel has no RDMA device: load":                       {"sys/class/infiniband/"},
		"offers mlx5_0 to no program: run `modprobe ib_uverbs`":     {fakeDevice},
		"offers mlx5_0 to no program: check `rdma link`":            {fakeDevice, "sys/class/infiniband_verbs/"},
		"mlx5_0 has no device node /dev/infiniband/uverbs3: in a":   {fakeDevice, fakeUverbs},
		"no provider for mlx5_0 (driver mlx5_core): install ibverb": {fakeDevice, fakeUverbs, fakeNode},
		"(the first of 2 unusable devices)":                         {fakeDevice, fakeUverbs, "sys/class/infiniband/mlx5_1/"},
	} {
		err := fakeHost(t, entries...).whyNone(nil)
		require.ErrorContains(t, err, want)
		require.ErrorIs(t, err, syscall.ENODEV)
	}
}

func TestInstalledProviderIsNotCalledMissing(t *testing.T) {
	broken := fakeHost(t, fakeDevice, fakeUverbs, fakeNode, "providers/libmlx5-rdmav34.so=junk").whyNone(nil)
	require.ErrorContains(t, broken, "1 installed ones do not load (")
	require.ErrorContains(t, broken, "libmlx5-rdmav34.so")

	unwilling := fakeHost(t, fakeDevice, fakeUverbs, fakeNode)
	unwilling.providers = func() (providers, error) { return providers{loaded: []string{"mlx4", "mlx5"}}, nil }
	require.ErrorContains(t, unwilling.whyNone(nil), "none of the installed providers (mlx4, mlx5) accepts mlx5_0")

	unwilling.providers = func() (providers, error) { return providers{}, syscall.EMFILE }
	require.ErrorIs(t, unwilling.whyNone(nil), syscall.EMFILE)
}

func TestMissingLibraryIsNamedWithWhatElseIsMissing(t *testing.T) {
	_, absent := openLibrary("libabsent.so.1")
	const want = "libabsent.so.1 is not installed: install libabsent1 (Debian, Ubuntu) or libabsent (RHEL, Fedora)"
	require.EqualError(t, fakeHost(t, fakeDevice).whyNone(absent), want)
	require.ErrorContains(t, fakeHost(t).whyNone(absent), want+"; also, the kernel has no RDMA support")

	_, damaged := openLibrary(filepath.Join(tree(t, "lib=junk"), "lib"))
	require.ErrorContains(t, damaged, "does not load (")
}

func TestOnlyARequiredSymbolFailsALibrary(t *testing.T) {
	lib, err := openLibrary("libc.so.6")
	require.NoError(t, err)
	var slot *[0]byte
	require.NoError(t, lib.resolve([]symbol{{&slot, "absent", "V1", true}}))
	require.Nil(t, slot)
	require.ErrorContains(t, lib.resolve([]symbol{{&slot, "absent", "V1", false}}), "libc.so.6 lacks absent@V1")
}

func TestFailedOpenIsDiagnosed(t *testing.T) {
	noNode, whole := fakeHost(t, fakeDevice, fakeUverbs), fakeHost(t, fakeDevice, fakeUverbs, fakeNode)
	require.ErrorContains(t, noNode.whyUnlisted("mlx5_0", 1), "no device node")
	require.ErrorContains(t, whole.whyUnlisted("mlx5_0", 1), "no provider")
	require.Equal(t, syscall.ENODEV, whole.whyUnlisted("../infiniband/mlx5_0", 1))
	require.ErrorContains(t, fakeHost(t).whyUnlisted("mlx5_0", 0), "no RDMA support")

	require.ErrorContains(t, noNode.whyNotOpened("mlx5_0", syscall.ENOENT), "no device node")
	require.Equal(t, syscall.EMFILE, noNode.whyNotOpened("mlx5_0", syscall.EMFILE))
	require.Equal(t, syscall.EIO, whole.whyNotOpened("mlx5_0", syscall.EIO))
}

func TestPlaceIsThatOfTheNearestPCIFunction(t *testing.T) {
	root := tree(t, "pci0000:00/0000:00:02.0/0000:3b:00.1/numa_node=1", "pci0000:00/0000:00:02.0/0000:3b:00.1/sf.2/",
		"nic/device->../pci0000:00/0000:00:02.0/0000:3b:00.1", "part/device->../pci0000:00/0000:00:02.0/0000:3b:00.1/sf.2",
		"flat/device->../pci0000:00/0000:00:02.0", "platform/device->..", "virtual/")
	for name, want := range map[string][]any{
		"nic": {"0000:3b:00.1", 1}, "part": {"0000:3b:00.1", 1}, "flat": {"0000:00:02.0", -1}, "platform": {"", -1}, "virtual": {"", -1},
	} {
		address, node := sysfs(filepath.Join(root, name)).pciAddressAndNode()
		require.Equal(t, want, []any{address, node}, name)
	}
}

func TestCountersComeFromBothFolders(t *testing.T) {
	s := sysfs(tree(t, "ports/1/counters/port_xmit_data=18446744073709551615", "ports/1/counters/symbol_error=N/A (no PMA)",
		"ports/1/hw_counters/out_of_buffer=3", "ports/1/hw_counters/lifespan=10"))
	counters, err := s.counters(1)
	require.NoError(t, err)
	require.Equal(t, map[string]uint64{"port_xmit_data": 1<<64 - 1, "out_of_buffer": 3}, counters)
	_, err = s.counters(2)
	require.Equal(t, syscall.ENODEV, err)
}

func TestSysfsGivesTheFilledSlotsInOrder(t *testing.T) {
	const ipv4 = "=0000:0000:0000:0000:0000:ffff:c000:0201"
	s := sysfs(tree(t, "ports/1/gids/0=0000:0000:0000:0000:0000:0000:0000:0000", "ports/1/gids/1=fe80:0000:0000:0000:0000:0000:0000:0000",
		"ports/1/gids/2"+ipv4, "ports/1/gid_attrs/types/2=IB/RoCE v1", "ports/1/gid_attrs/ndevs/2=elsewhere0",
		"ports/1/gids/10"+ipv4, "ports/1/gid_attrs/types/10=RoCE v2", "ports/1/gid_attrs/ndevs/10=lo"))
	value := gid.MustParse("192.0.2.1")
	table, err := s.gids(1, true)
	require.NoError(t, err)
	require.Equal(t, gid.Table{{Port: 1, Index: 2, GID: value, Type: gid.RoCEv1}, {Port: 1, Index: 10, GID: value, Type: gid.RoCEv2, Netdev: "lo"}}, table)
	table, err = s.gids(1, false)
	require.NoError(t, err)
	require.Equal(t, gid.IB, table[0].Type)
}
