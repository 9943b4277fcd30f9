package sidewaytest

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"syscall"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// Address returns an IP address of a device, to listen on or to dial from. It is that of
// the first active port that has one.
func Address(t testing.TB, dev *sideway.Device) netip.Addr {
	t.Helper()
	addr, found := modelIPoIB(dev)
	if found {
		return addr
	}
	why := errors.New("no port is active")
	for i := range dev.Attributes().Ports {
		port, err := dev.QueryPort(i + 1)
		check(t, err)
		if port.State != sideway.PortActive {
			continue
		}
		addr, err := cm.PortAddr(dev, port.Num)
		if !errors.Is(err, syscall.EADDRNOTAVAIL) {
			check(t, err)
			return addr
		}
		why = err
	}
	t.Fatalf("sidewaytest: %s has no IP address: %v", dev.Name(), why)
	return netip.Addr{}
}

// modelIPoIB returns the address that the command mlx5model gives an InfiniBand port. No
// interface has it, so cm.PortAddr cannot find it.
func modelIPoIB(dev *sideway.Device) (addr netip.Addr, found bool) {
	var index byte
	_, err := fmt.Sscanf(dev.Name(), "mlx5_%d", &index)
	return netip.AddrFrom4([4]byte{127, 5, 0, index + 1}), err == nil && os.Getenv("MLX5MODEL") == "ib"
}

// HostPort returns Address with port 0, in the form that the Listen functions take.
func HostPort(t testing.TB, dev *sideway.Device) string {
	t.Helper()
	return netip.AddrPortFrom(Address(t, dev), 0).String()
}
