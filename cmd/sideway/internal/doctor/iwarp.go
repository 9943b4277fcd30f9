package doctor

import (
	"bytes"
	"net"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
)

const fixForIWARP = "iWARP runs over TCP: let TCP to the port's own address through the firewall, " +
	"check that iwpmd runs if the NIC's driver needs it, and " + readDmesg

func isIWARP(dev *sideway.Device) bool { return dev.Transport() == sideway.TransportIWARP }

// InterfaceOf returns the name of the network interface that a GID belongs to, or "" if it is not
// known. On iWARP the kernel gives no name, but the GID starts with the interface's MAC address.
func InterfaceOf(dev *sideway.Device, entry gid.Entry) string {
	if entry.Netdev != "" || !isIWARP(dev) || entry.IsEmpty() {
		return entry.Netdev
	}
	const macLen = 6
	bits := entry.GID.Addr().As16()
	links, _ := net.Interfaces() // if they cannot be read, the name is not known
	for _, link := range links {
		if bytes.Equal(link.HardwareAddr, bits[:macLen]) {
			return link.Name
		}
	}
	return ""
}
