package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/doctor"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

type gidsReport struct {
	GIDs   []gidEntry    `json:"gids"`
	Broken []deviceEntry `json:"broken"`
	outcome
}

type gidEntry struct {
	Device string `json:"device"`
	gid.Entry
	Transport string `json:"transport"`
	Address   string `json:"address"`
	Chosen    bool   `json:"chosen"`
}

func (a *app) gids() *cobra.Command {
	command := &cobra.Command{
		Use:   "gids [DEVICE...]",
		Short: "List GID tables and mark the entry to use, like show_gids",
		Long: `List the filled slots of each port's GID table. A star marks the one that the library
would send from: RoCE v2 before v1, and IPv4 before routable and then link-local IPv6.
On iWARP there is nothing to choose: the GID holds a MAC address, and ADDRESS is the one to dial.`,
		Example: `  sideway gids
  sideway gids mlx5_0 --peer 2001:db8::7
  sideway gids mlx5_0 --json | jq '.gids[] | select(.chosen).index'`,
	}
	var forPeer []gid.Filter
	command.Flags().Func("peer", "choose for a peer at this `address` or GID", func(text string) (err error) {
		forPeer, err = peerFilters(text)
		return err
	})
	return withDeviceArguments(command, func(_ *cobra.Command, names []string) error {
		r := &gidsReport{GIDs: []gidEntry{}, Broken: []deviceEntry{}}
		a.report = r
		err := a.eachDevice(names, func(dev *sideway.Device) (failure error) {
			for i := range dev.Attributes().Ports {
				entries, err := a.portGIDs(dev, i+1, forPeer)
				r.GIDs = append(r.GIDs, entries...)
				failure = cmp.Or(failure, err)
			}
			return failure
		}, func(name string, err error) {
			r.Broken = append(r.Broken, deviceEntry{Name: name, outcome: outcome{reason(err)}})
		})
		r.print(a.text())
		return err
	})
}

// portGIDs lists a port's GID table, and marks the entry that the filters select.
func (a *app) portGIDs(dev *sideway.Device, port uint8, filters []gid.Filter) ([]gidEntry, error) {
	table, err := dev.QueryGIDs(port)
	if err != nil {
		return nil, err
	}
	for i := range table {
		table[i].Netdev = doctor.InterfaceOf(dev, table[i])
	}
	chosen, selectErr := table.Select(filters...)
	if selectErr != nil {
		a.notef("%s port %d: %v", dev.Name(), port, selectErr)
	}
	var entries []gidEntry
	for _, e := range table {
		entries = append(entries, gidEntry{
			Device: dev.Name(), Entry: e, Transport: dev.Transport().String(),
			Address: addressOf(dev, e), Chosen: selectErr == nil && e == chosen,
		})
	}
	return entries, nil
}

// peerFilters returns the filters that choose a source for a peer. If the peer's address has a zone, the
// source must be on that interface.
func peerFilters(text string) ([]gid.Filter, error) {
	peer, err := gid.Parse(text)
	filters := []gid.Filter{gid.ForPeer(peer)}
	addr, _ := netip.ParseAddr(strings.Trim(text, "[] ")) // a GID in another form has no zone
	if addr.Zone() != "" {
		filters = append(filters, gid.OnInterface(addr.Zone()))
	}
	return filters, err
}

// addressOf returns an entry's IP address as it can be dialed, so a link-local one has its zone. On
// iWARP a GID holds a MAC address, so it returns the port's IP address instead, or "" if it has none.
func addressOf(dev *sideway.Device, e gid.Entry) string {
	switch {
	case dev.Transport() == sideway.TransportIWARP:
		addr, err := cm.PortAddr(dev, e.Port)
		if err != nil {
			return "" // doctor explains why
		}
		return addr.String()
	case e.GID.IsLinkLocal():
		return e.GID.Addr().WithZone(e.Netdev).String()
	}
	return e.GID.Addr().String()
}

func (r *gidsReport) print(w io.Writer) {
	t := newTable(w, "DEVICE", "PORT", "INDEX", "GID", "ADDRESS", "TYPE", "INTERFACE", "CHOSEN")
	for _, e := range r.GIDs {
		mark := ""
		if e.Chosen {
			mark = "*"
		}
		kind := e.Type.String()
		if e.Transport == sideway.TransportIWARP.String() {
			kind = e.Transport // the kernel calls these GIDs IB
		}
		t.row(e.Device, fmt.Sprint(e.Port), strconv.Itoa(e.Index), e.GID.String(), e.Address, kind, e.Netdev, mark)
	}
	t.flush()
}
