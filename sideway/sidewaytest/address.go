package sidewaytest

import (
	"bytes"
	"fmt"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// Address returns an IP address of a device, to listen on or to dial from. It is that of
// the first active port that has one.
func Address(t testing.TB, dev *sideway.Device) netip.Addr {
	t.Helper()
	for i := range dev.Attributes().Ports {
		port, err := dev.QueryPort(i + 1)
		check(t, err)
		table, err := dev.QueryGIDs(port.Num)
		check(t, err)
		entry, err := table.Select()
		if err != nil || port.State != sideway.PortActive {
			continue
		}
		if addr := addressOf(t, dev, entry); addr.IsValid() {
			return addr
		}
	}
	t.Fatalf("sidewaytest: no active port of %s has an IP address; give its interface one (IPoIB on InfiniBand)", dev.Name())
	return netip.Addr{}
}

// HostPort returns Address with port 0, in the form that the Listen functions take.
func HostPort(t testing.TB, dev *sideway.Device) string {
	t.Helper()
	return netip.AddrPortFrom(Address(t, dev), 0).String()
}

func addressOf(t testing.TB, dev *sideway.Device, entry gid.Entry) netip.Addr {
	if entry.Type != gid.IB {
		addr := entry.GID.Addr()
		if addr.Is6() && addr.IsLinkLocalUnicast() {
			return addr.WithZone(entry.Netdev)
		}
		return addr
	}
	if software, ok := bridge.DriverOf(dev).(interface{ IPoIB(port uint8) netip.Addr }); ok {
		return software.IPoIB(entry.Port)
	}
	if addr, ok := modelAddress(dev); ok {
		return addr
	}
	return ipoibAddress(t, entry.GID)
}

// modelAddress returns the address that the command mlx5model gives a device. No interface has it.
func modelAddress(dev *sideway.Device) (addr netip.Addr, ok bool) {
	var index byte
	_, err := fmt.Sscanf(dev.Name(), "mlx5_%d", &index)
	return netip.AddrFrom4([4]byte{127, 5, 0, index + 1}), err == nil && os.Getenv("MLX5MODEL") != ""
}

// ipoibAddress finds the interface whose hardware address ends in a port's GUID.
func ipoibAddress(t testing.TB, portGID gid.GID) netip.Addr {
	interfaces, err := net.Interfaces()
	check(t, err)
	for _, netdev := range interfaces {
		if !bytes.HasSuffix(netdev.HardwareAddr, portGID[8:]) {
			continue
		}
		addrs, err := netdev.Addrs()
		check(t, err)
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			if err == nil && !prefix.Addr().IsLinkLocalUnicast() {
				return prefix.Addr()
			}
		}
	}
	return netip.Addr{}
}
