package main

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway"
)

type gidsReport struct {
	GIDs   []gidEntry    `json:"gids"`
	Broken []deviceEntry `json:"broken"`
	outcome
}

type gidEntry struct {
	Device string `json:"device"`
	gid.Entry
	Address string `json:"address"`
	Chosen  bool   `json:"chosen"`
}

func (a *app) gids() *cobra.Command {
	command := &cobra.Command{
		Use:   "gids [DEVICE...]",
		Short: "List GID tables and mark the entry to use, like show_gids",
		Long: `List the filled slots of each port's GID table. A star marks the one that the library
would send from: RoCE v2 before v1, and IPv4 before routable and then link-local IPv6.`,
		Example: `  sideway gids
  sideway gids mlx5_0 --peer 2001:db8::7
  sideway gids mlx5_0 --json | jq '.gids[] | select(.chosen).index'`,
	}
	var forPeer []gid.Filter
	command.Flags().Func("peer", "choose for a peer at this `address` or GID", func(text string) (err error) {
		forPeer, err = peerFilters(text)
		return err
	})
	return takesDevices(command, func(_ *cobra.Command, names []string) error {
		r := &gidsReport{GIDs: []gidEntry{}, Broken: []deviceEntry{}}
		a.report = r
		err := a.eachDevice(names, func(dev *sideway.Device) (failure error) {
			for i := range dev.Attributes().Ports {
				table, err := dev.QueryGIDs(i + 1)
				if failure = cmp.Or(failure, err); err != nil {
					continue
				}
				chosen, err := table.Select(forPeer...)
				if err != nil {
					a.notef("%s port %d: %v", dev.Name(), i+1, err)
				}
				for _, e := range table {
					r.GIDs = append(r.GIDs, gidEntry{dev.Name(), e, addressOf(e), err == nil && e == chosen})
				}
			}
			return failure
		}, func(name string, err error) {
			r.Broken = append(r.Broken, deviceEntry{Name: name, outcome: outcome{reason(err)}})
		})
		r.print(a.text())
		return err
	})
}

// peerFilters choose the source for a peer, on the interface that its zone names if it has one.
func peerFilters(text string) ([]gid.Filter, error) {
	peer, err := gid.Parse(text)
	filters := []gid.Filter{gid.ForPeer(peer)}
	addr, _ := netip.ParseAddr(strings.Trim(text, "[] ")) // a GID in another form has no zone
	if addr.Zone() != "" {
		filters = append(filters, gid.OnInterface(addr.Zone()))
	}
	return filters, err
}

// addressOf gives an entry's IP address as it can be dialed, so a link-local one has its zone.
func addressOf(e gid.Entry) string {
	if e.GID.IsLinkLocal() {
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
		t.row(e.Device, fmt.Sprint(e.Port), strconv.Itoa(e.Index), e.GID.String(), e.Address, e.Type.String(), e.Netdev, mark)
	}
	t.flush()
}
