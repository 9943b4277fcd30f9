package device_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/examples/internal/device"
	"github.com/rdma/rdma/sideway"
)

func TestABlankNameIsNoName(t *testing.T) {
	_, unlisted := sideway.Devices()
	t.Setenv(sideway.DeviceEnv, " ")
	require.Equal(t, unlisted != nil, device.None())
	t.Setenv(sideway.DeviceEnv, "none9")
	require.False(t, device.None())
}

func TestFallsBackOnlyWhenNoDeviceIsThereOrNamed(t *testing.T) {
	var out strings.Builder
	t.Setenv(sideway.DeviceEnv, "none9")
	_, err := device.Open("", &out)
	require.ErrorContains(t, err, "none9")

	t.Setenv(sideway.DeviceEnv, "")
	_, err = device.Open("none9", &out)
	require.ErrorContains(t, err, "none9")
	require.Empty(t, out.String())

	dev, err := device.Open("", &out)
	require.NoError(t, err)
	defer dev.Close()
	if first, err := sideway.Open(""); err == nil {
		defer first.Close()
		require.Equal(t, first.Name(), dev.Name())
		require.Empty(t, out.String())
	} else {
		require.Equal(t, sideway.SoftDevice, dev.Name())
		require.Regexp(t, "^No RDMA device here.*soft0.*\n$", out.String())
	}
}
