package transfer

// This file finds an agent's NICs, and pairs them with a peer's.

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// maxNICs is the number of bits in a nicSet.
const maxNICs = 64

// nicSet is a set of one agent's NICs, by their index.
type nicSet uint64

const allNICs = ^nicSet(0)

func (s nicSet) has(index int) bool { return s>>index&1 != 0 }

// nic is a port of a device.
type nic struct {
	name     string // of the device
	pd       *sideway.PD
	addr     netip.Addr
	subnet   netip.Prefix // zero if unknown
	numaNode int
	rateMbps int
}

func (n *nic) isIWARP() bool { return n.pd.Device().Transport() == sideway.TransportIWARP }

// remoteNIC is what an agent tells its peers of a NIC.
type remoteNIC struct {
	Name     string         `json:"name"`
	Addr     netip.AddrPort `json:"addr"`
	RateMbps int            `json:"mbps"`
}

// findNICs adds the NICs of Config.Devices, all of which must be usable, or else those of the default devices
// that are.
func (a *Agent) findNICs() error {
	for _, dev := range a.cfg.Devices {
		if err := a.addDevice(dev); err != nil {
			return err
		}
	}
	if len(a.nics) > 0 {
		return nil
	}
	names, err := defaultDevices()
	for _, name := range names {
		dev, devErr := sideway.Open(name)
		if devErr == nil {
			a.opened = append(a.opened, dev)
			devErr = a.addDevice(dev)
		}
		if devErr != nil {
			a.cfg.Logger.Warn("RDMA device left out", "device", name, "error", devErr.Error())
			err = errors.Join(err, devErr)
		}
	}
	if len(a.nics) == 0 {
		return err
	}
	return nil
}

func defaultDevices() ([]string, error) {
	named := strings.TrimSpace(os.Getenv(sideway.DeviceEnv))
	if named != "" {
		return []string{named}, nil
	}
	infos, err := sideway.Devices()
	var names []string
	for _, info := range infos {
		names = append(names, info.Name)
	}
	slices.Sort(names)
	return names, err
}

// addDevice adds the ports of a device that can be used, and fails if there is none.
func (a *Agent) addDevice(dev *sideway.Device) error {
	if dev == nil {
		return errors.New("one of the devices is nil")
	}
	var reasons []error
	for i := range dev.Attributes().Ports {
		if err := a.addPort(dev, i+1); err != nil {
			reasons = append(reasons, err)
		}
	}
	if len(reasons) == int(dev.Attributes().Ports) {
		return fmt.Errorf("%s has no port to use: %w", dev.Name(), errors.Join(reasons...))
	}
	return nil
}

func (a *Agent) addPort(dev *sideway.Device, number uint8) error {
	port, err := dev.QueryPort(number)
	switch {
	case err != nil:
		return err
	case port.State != sideway.PortActive && port.State != sideway.PortActiveDefer:
		return fmt.Errorf("port %d is %v; bring it up, or leave the device out", number, port.State)
	case len(a.nics) == maxNICs:
		return fmt.Errorf("an agent has at most %d NICs; choose them in Config.Devices", maxNICs)
	}
	var addr netip.Addr
	if a.cfg.Address != nil {
		addr, err = a.cfg.Address(dev, number)
	}
	if err == nil && !addr.IsValid() {
		addr, err = cm.PortAddr(dev, number)
	}
	if err != nil {
		return err
	}
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	a.nics = append(a.nics, &nic{
		name: dev.Name(), pd: pd, addr: addr, subnet: subnetOf(addr), numaNode: dev.Info().NUMANode, rateMbps: port.RateMbps,
	})
	return nil
}

func subnetOf(addr netip.Addr) netip.Prefix {
	addrs, _ := net.InterfaceAddrs() // without a subnet, NICs are paired by name and order
	for _, a := range addrs {
		prefix, err := netip.ParsePrefix(a.String())
		if err == nil && prefix.Addr() == addr {
			return prefix.Masked()
		}
	}
	return netip.Prefix{}
}

// pair is a NIC of ours and one of the peer's, by their index.
type pair struct{ local, remote int }

// pairNICs gives every NIC of both sides a partner. Many fabrics connect only the NICs of one rail,
// so a partner on the same subnet comes first. Next come one that has few partners, one of the same
// name, and one at the same place in the list.
func pairNICs(local []*nic, remote []remoteNIC) (pairs []pair) {
	localUses, remoteUses := make([]int, len(local)), make([]int, len(remote))
	cost := func(p pair) []int {
		ours, theirs := local[p.local], remote[p.remote]
		return []int{
			oneIf(!ours.subnet.Contains(theirs.Addr.Addr())),
			localUses[p.local] + remoteUses[p.remote],
			oneIf(ours.name != theirs.Name),
			oneIf(p.local != p.remote),
		}
	}
	for {
		var candidates []pair
		for i := range local {
			for j := range remote {
				if localUses[i] == 0 || remoteUses[j] == 0 {
					candidates = append(candidates, pair{i, j})
				}
			}
		}
		if len(candidates) == 0 {
			slices.SortStableFunc(pairs, func(a, b pair) int { return cmp.Compare(a.local, b.local) })
			return pairs
		}
		best := slices.MinFunc(candidates, func(a, b pair) int { return slices.Compare(cost(a), cost(b)) })
		localUses[best.local]++
		remoteUses[best.remote]++
		pairs = append(pairs, best)
	}
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

// nicsWhere returns the NICs that match, or all if none does.
func (a *Agent) nicsWhere(matches func(*nic) bool) (set nicSet) {
	for i, n := range a.nics {
		if matches(n) {
			set |= 1 << i
		}
	}
	return cmp.Or(set, allNICs)
}
