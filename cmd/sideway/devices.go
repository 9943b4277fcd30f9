package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
)

type devicesReport struct {
	Devices []deviceEntry `json:"devices"`
	outcome
}

// deviceEntry has only a name and an error if the device does not open.
type deviceEntry struct {
	Name string `json:"name"`
	*deviceFacts
	outcome
}

type deviceFacts struct {
	GUID       string            `json:"guid"`
	Transport  string            `json:"transport"`
	Firmware   string            `json:"firmware"`
	VendorID   uint32            `json:"vendor_id"`
	PartID     uint32            `json:"part_id"`
	PCIAddress string            `json:"pci_address"`
	NUMANode   int               `json:"numa_node"`
	Features   map[string]bool   `json:"features"`
	Limits     map[string]uint64 `json:"limits"`
	Ports      []portEntry       `json:"ports"`
}

type portEntry struct {
	Port           uint8      `json:"port"`
	State          string     `json:"state"`
	LinkLayer      string     `json:"link_layer"`
	RateMbps       int        `json:"rate_mbps"`
	ActiveMTU      int        `json:"active_mtu"`
	MaxMTU         int        `json:"max_mtu"`
	MaxMessageSize int64      `json:"max_message_size"`
	LID            uint16     `json:"lid"`
	SMLID          uint16     `json:"sm_lid"`
	ChosenGID      *gid.Entry `json:"chosen_gid"`
	// Netdev and Address are those of the chosen GID.
	Netdev  string `json:"netdev,omitempty"`
	Address string `json:"address,omitempty"`
}

func (a *app) devices() *cobra.Command {
	command := &cobra.Command{
		Use:   "devices [DEVICE...]",
		Short: "List devices and their ports, like ibv_devinfo",
		Long:  "List each device's ports, with the source GID that the library would choose on each.",
		Example: `  sideway devices
  sideway devices -v mlx5_0
  sideway devices --json | jq -r '.devices[].name'`,
	}
	verbose := command.Flags().BoolP("verbose", "v", false, "add firmware, PCI address, NUMA node, features and limits")
	return withDeviceArguments(command, func(_ *cobra.Command, names []string) error {
		r := &devicesReport{Devices: []deviceEntry{}}
		a.report = r
		err := a.eachDevice(names, func(dev *sideway.Device) error {
			entry, err := describeDevice(dev)
			r.Devices = append(r.Devices, entry)
			return err
		}, func(name string, err error) {
			if len(r.Devices) == 0 || r.Devices[len(r.Devices)-1].Name != name {
				r.Devices = append(r.Devices, deviceEntry{Name: name})
			}
			r.Devices[len(r.Devices)-1].fail(err)
		})
		r.print(a.text(), *verbose)
		return err
	})
}

// describeDevice returns all that it could learn of a device, and the first error.
func describeDevice(dev *sideway.Device) (entry deviceEntry, failure error) {
	info := dev.Info()
	attrs := dev.Attributes()
	l := attrs.Limits
	f := attrs.Features
	entry = deviceEntry{Name: info.Name, deviceFacts: &deviceFacts{
		GUID: info.GUID.String(), Transport: dev.Transport().String(), Firmware: attrs.Firmware, VendorID: attrs.VendorID, PartID: attrs.PartID,
		PCIAddress: info.PCIAddress, NUMANode: info.NUMANode, Ports: []portEntry{},
		Features: map[string]bool{
			"atomics": f.Atomics, "memory_windows": f.MemoryWindows, "on_demand_paging": f.OnDemandPaging, "timestamps": f.Timestamps,
			"atomic_write": f.AtomicWrite, "flush": f.Flush, "srq_resize": f.SRQResize, "chosen_address": f.ChosenAddress,
			"immediate_data": f.ImmediateData,
		},
		Limits: map[string]uint64{"max_mr_size": l.MaxMRSize},
	}}
	for name, limit := range map[string]int{
		"max_qp": l.MaxQP, "max_qp_wr": l.MaxWR, "max_sge": l.MaxSGE, "max_sge_rd": l.MaxReadSGE,
		"max_cq": l.MaxCQ, "max_cqe": l.MaxCQEntries, "max_mr": l.MaxMR, "max_pd": l.MaxPD, "max_mw": l.MaxMW, "max_ah": l.MaxAH,
		"max_srq": l.MaxSRQ, "max_srq_wr": l.MaxSRQWR, "max_srq_sge": l.MaxSRQSGE,
		"max_qp_init_rd_atom": l.MaxReadAtomic, "max_qp_rd_atom": l.MaxDestReadAtomic,
		"max_mcast_grp": l.MaxMulticastGroups, "num_comp_vectors": l.CompletionVectors,
	} {
		entry.Limits[name] = uint64(limit)
	}
	for i := range attrs.Ports {
		p, err := dev.QueryPort(i + 1)
		if err != nil {
			failure = cmp.Or(failure, err)
			continue
		}
		port := portEntry{
			Port: p.Num, State: p.State.String(), LinkLayer: p.LinkLayer.String(), RateMbps: p.RateMbps,
			ActiveMTU: p.ActiveMTU.Bytes(), MaxMTU: p.MaxMTU.Bytes(), MaxMessageSize: p.MaxMessageSize,
			LID: uint16(p.LID), SMLID: uint16(p.SMLID),
		}
		gids, err := dev.QueryGIDs(p.Num)
		failure = cmp.Or(failure, err)
		chosen, err := gids.Select()
		if err == nil {
			port.ChosenGID = &chosen
			port.Netdev = doctor.InterfaceOf(dev, chosen)
			port.Address = addressOf(dev, chosen)
		}
		entry.Ports = append(entry.Ports, port)
	}
	return entry, failure
}

func (r *devicesReport) print(w io.Writer, verbose bool) {
	t := newTable(w, "DEVICE", "PORT", "STATE", "LINK", "GBIT/S", "MTU", "LID", "INTERFACE", "GID INDEX", "ADDRESS", "GUID", "TRANSPORT")
	for _, d := range r.Devices {
		if d.deviceFacts == nil || len(d.Ports) == 0 {
			t.row(d.Name, "", "UNUSABLE", "", "", "", "", "", "", "", "", "")
			continue
		}
		for _, p := range d.Ports {
			index := ""
			if p.ChosenGID != nil {
				index = strconv.Itoa(p.ChosenGID.Index)
			}
			t.row(d.Name, fmt.Sprint(p.Port), p.State, p.LinkLayer, unlessZero(float64(p.RateMbps)/1000),
				strconv.Itoa(p.ActiveMTU), unlessZero(p.LID), p.Netdev, index, p.Address, d.GUID, d.Transport)
		}
	}
	t.flush()
	for _, d := range r.Devices {
		if verbose && d.deviceFacts != nil {
			fmt.Fprintf(w, "\n%s\n", d.Name)
			d.printDetails(w)
		}
	}
}

func (d *deviceFacts) printDetails(w io.Writer) {
	t := newTable(w)
	t.row("  firmware", d.Firmware)
	t.row("  vendor, part", fmt.Sprintf("%#04x, %d", d.VendorID, d.PartID))
	t.row("  PCI address", d.PCIAddress)
	if d.NUMANode >= 0 {
		t.row("  NUMA node", strconv.Itoa(d.NUMANode))
	}
	sortedRows(t, d.Features)
	sortedRows(t, d.Limits)
	for _, p := range d.Ports {
		t.row(fmt.Sprintf("  port %d", p.Port), fmt.Sprintf("max_mtu %d, max_msg_sz %d, sm_lid %d", p.MaxMTU, p.MaxMessageSize, p.SMLID))
	}
	t.flush()
}

func unlessZero[T uint16 | float64](v T) string {
	if v == 0 {
		return ""
	}
	return fmt.Sprint(v)
}

func sortedRows[T bool | uint64](t table, values map[string]T) {
	for _, name := range slices.Sorted(maps.Keys(values)) {
		t.row("  "+name, fmt.Sprint(values[name]))
	}
}
