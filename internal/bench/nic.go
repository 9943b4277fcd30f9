package main

import (
	"fmt"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway"
)

// nic is a real device of this machine.
type nic struct {
	name        string
	description string
	hasDirect   bool // it can have the direct path
}

// openNIC checks that a device can be measured, and learns what it is.
func openNIC(name string) (*nic, error) {
	dev, err := sideway.Open(name)
	if err != nil {
		return nil, err
	}
	defer dev.Close()
	port, err := dev.QueryPort(1)
	if err != nil {
		return nil, err
	}
	if port.State != sideway.PortActive {
		return nil, errors.Errorf("port 1 of %s is %v; `sideway doctor` tells why", dev.Name(), port.State)
	}
	_, directErr := dev.CQBuilder().Direct(true).Build() // closed with the device
	attrs := dev.Attributes()
	return &nic{
		name: dev.Name(),
		description: fmt.Sprintf("%v at %g Gbit/s, MTU %v, vendor %#04x, part %d, firmware %s",
			dev.Transport(), float64(port.RateMbps)/1000, port.ActiveMTU, attrs.VendorID, attrs.PartID, attrs.Firmware),
		hasDirect: directErr == nil,
	}, nil
}

// rows returns the benchmarks that run on any real device. They have no targets, since ours are set
// on the model and soft0.
func (n *nic) rows() (rows []row) {
	on := device{name: n.name, repeats: 5}
	paths := []string{"provider"}
	if n.hasDirect {
		paths = append(paths, "direct")
	}
	for _, path := range paths {
		perf := func(test string, size, list int, count string, show target) row {
			text := fmt.Sprintf("%s: `sideway perf %s`, %d B", path, test, size)
			if list > 1 {
				text += fmt.Sprint(", post list ", list)
			}
			name := fmt.Sprintf("Perf/%s/size=%d/list=%d", test, size, list)
			return row{text, "`ib_" + test + "`", show, suite{"cmd/sideway", on}, []pair{versus("perftest", name, path, count)}}
		}
		rows = append(rows,
			perf("write_bw", 64, 1, "1000000x", showRate),
			perf("write_bw", 64, 16, "1000000x", showRate),
			perf("write_bw", 65536, 1, "20000x", showRate),
			perf("read_bw", 64, 16, "1000000x", showRate),
			perf("read_bw", 65536, 1, "20000x", showRate),
			perf("send_bw", 64, 1, "1000000x", showRate),
			perf("write_lat", 64, 1, "50000x", showTime),
			perf("read_lat", 64, 1, "50000x", showTime),
			perf("send_lat", 64, 1, "50000x", showTime),
		)
	}
	for _, r := range rowsAgainstTCP() {
		r.suite.device = on
		r.target = showRate
		rows = append(rows, r)
	}
	return rows
}
