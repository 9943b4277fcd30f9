//go:build linux

package testbed_test

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
)

// infiniBandNIC is a device whose only GID holds no IP address.
type infiniBandNIC string

func (n infiniBandNIC) Name() string { return string(n) }

func (infiniBandNIC) QueryGIDs(uint8) (gid.Table, error) {
	return gid.Table{{GID: gid.GID{0: 0xfe, 1: 0x80, 15: 1}, Type: gid.IB}}, nil
}

func TestARealNICIsKnownFromSysfs(t *testing.T) {
	sysfs := t.TempDir()
	require.NoError(t, os.CopyFS(sysfs, fstest.MapFS{
		"class/infiniband/ibp1/device/vendor":         {Data: []byte("0x15b3\n")},
		"class/infiniband/ibp1/device/net/lo/ifindex": {},
		"class/infiniband/ibp2/device/vendor":         {Data: []byte("0x8086\n")},
	}))
	t.Setenv("SYSFS_PATH", sysfs)
	t.Setenv("MLX5MODEL", "")
	for device, want := range map[string][2]bool{"ibp1": {true, true}, "ibp2": {true, false}, "soft0": {}, "": {}} {
		t.Setenv("SIDEWAY_DEVICE", device)
		require.Equal(t, want, [2]bool{testbed.OnNIC(), testbed.ConnectX()}, device)
	}

	addr, err := testbed.Host(infiniBandNIC("ibp1"))
	require.NoError(t, err)
	require.Equal(t, "127.0.0.1", addr.String())
	_, err = testbed.Host(infiniBandNIC("ibp2"))
	require.ErrorContains(t, err, "ibp2 has no network interface")
}
