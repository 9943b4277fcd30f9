package testbed

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
)

// OnModel reports whether the test runs under mlx5model.
func OnModel() bool { return os.Getenv("MLX5MODEL") != "" }

// InfiniBand reports whether the devices' ports are InfiniBand ones, which only the model has.
func InfiniBand() bool { return os.Getenv("MLX5MODEL") == "ib" }

func modelEnd(index int) End {
	return End{
		Device:    fmt.Sprintf("mlx5_%d", index),
		Interface: "lo",
		Addr:      netip.AddrFrom4([4]byte{127, 5, 0, byte(index + 1)}),
	}
}

// modelAddr returns the address of a device, if that is one of the model's.
func modelAddr(device string) (addr netip.Addr, found bool) {
	var index int
	_, err := fmt.Sscanf(device, "mlx5_%d", &index)
	return modelEnd(index).Addr, err == nil && OnModel()
}

func modelResources(t testing.TB, _ string) Counts {
	t.Fatal("the model cannot count its objects yet")
	return Counts{}
}

func modelListens(t testing.TB, _ uint16) bool {
	t.Fatal("the model has no connection manager yet")
	return false
}

func newModelLink(t testing.TB) *Link {
	t.Fatal("the model cannot spoil a link yet")
	return nil
}
