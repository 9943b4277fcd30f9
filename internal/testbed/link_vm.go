package testbed

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
)

// veth is two devices of the guest's driver on the ends of a veth pair. Packets for one end's
// address leave through the other end, whether or not their source is bound. Only
// an end's traffic to itself, from its own address, stays off the link.
type veth struct {
	A, B End

	t testing.TB
}

var (
	linksMu sync.Mutex
	links   int // made by this process, so that a new link never has an old one's names
)

// newVeth removes the pair when the test ends. The kernel cannot remove a device that is open, and
// librdmacm keeps each that it has used open until the process ends, so such a pair is only taken down.
func newVeth(t testing.TB) *veth {
	t.Helper()
	linksMu.Lock()
	defer linksMu.Unlock()
	l := &veth{A: newEnd(links, 1), B: newEnd(links, 2), t: t}
	links++

	// The rule for local addresses comes first by default, and would keep all
	// packets off the link.
	if Run(t, "ip", "rule", "show", "pref", "0") != "" {
		batch(t, "ip", "rule add pref 100 lookup local\nrule del pref 0\n")
	}
	batch(t, "ip", fmt.Sprintf("link add %s address %s type veth peer name %s address %s\n",
		l.A.Interface, l.A.mac, l.B.Interface, l.B.mac)+l.script(rules("add")))
	fate := "link del $interface"
	t.Cleanup(func() {
		batch(t, "ip", l.script(rules("del"))+strings.ReplaceAll(fate, "$interface", l.A.Interface)+"\n")
	})

	for _, end := range []End{l.A, l.B} {
		for setting, value := range map[string]string{
			"ipv4/conf/%s/accept_local": "1",
			"ipv4/conf/%s/rp_filter":    "0",
			"ipv6/conf/%s/disable_ipv6": "1", // its chatter would count as dropped packets
		} {
			require.NoError(t, os.WriteFile("/proc/sys/net/"+fmt.Sprintf(setting, end.Interface), []byte(value), 0))
		}
		// Packets that two processors receive can pass each other, and Soft-RoCE takes that for loss.
		require.NoError(t, os.WriteFile("/sys/class/net/"+end.Interface+"/queues/rx-0/rps_cpus", []byte("1"), 0))
	}
	batch(t, "rdma", l.script("link add $device type "+guestDriver()+" netdev $interface"))
	t.Cleanup(func() {
		if Resources(t, l.A.Device).Contexts+Resources(t, l.B.Device).Contexts > 0 {
			fate = "link set $interface down"
			return
		}
		batch(t, "rdma", l.script("link delete $device"))
	})
	l.Up()
	l.SetLoss(0)
	return l
}

// guestDriver is the kernel's name for the driver of Device.
func guestDriver() string { return strings.TrimSuffix(Device, "0") }

func newEnd(link, side int) End {
	n := 2*link + side
	return End{
		Device:    fmt.Sprintf("%s%d", guestDriver(), n),
		Interface: fmt.Sprintf("veth%d", n),
		Addr:      netip.AddrFrom4([4]byte{198, 18, byte(link), byte(side)}), // the range for benchmarks
		mac:       fmt.Sprintf("02:00:00:01:%02x:%02x", byte(link), side),
		table:     1000 + n,
	}
}

// rules send what is addressed to the far end over the link, until it has arrived.
func rules(verb string) string {
	script := `
		rule VERB pref 10 to $addr iif $interface lookup local
		rule VERB pref 10 to $addr from $addr lookup local
		rule VERB pref 20 to $farAddr lookup $table`
	if IWARP() { // While the link is down, TCP would otherwise find the far address through loopback.
		script += "\nrule VERB pref 30 to $farAddr unreachable"
	}
	return strings.ReplaceAll(script, "VERB", verb)
}

// script fills in template once for each end.
func (l *veth) script(template string) string {
	var lines string
	for _, ends := range [][2]End{{l.A, l.B}, {l.B, l.A}} {
		near, far := ends[0], ends[1]
		lines += strings.NewReplacer(
			"$device", near.Device, "$interface", near.Interface, "$addr", near.Addr.String(),
			"$table", strconv.Itoa(near.table), "$farAddr", far.Addr.String(), "$farMAC", far.mac,
		).Replace(template) + "\n"
	}
	return lines
}

func (l *veth) SetLoss(percent float64) {
	l.t.Helper()
	// The limit is high so that a full queue adds no drops of its own.
	batch(l.t, "tc", l.script(fmt.Sprintf("qdisc replace dev $interface root netem limit 100000 loss %f%%", percent)))
}

func (l *veth) Dropped() int {
	l.t.Helper()
	type qdisc struct {
		Dev   string `json:"dev"`
		Drops int    `json:"drops"`
	}
	dropped := 0
	for _, q := range query[qdisc](l.t, "tc", "-s", "qdisc", "show") {
		if q.Dev == l.A.Interface || q.Dev == l.B.Interface {
			dropped += q.Drops
		}
	}
	return dropped
}

func (l *veth) Down() {
	l.t.Helper()
	batch(l.t, "ip", l.script("link set $interface down"))
	l.awaitPorts("state", "DOWN")
}

func (l *veth) Up() {
	l.t.Helper()
	// An interface that goes down loses its routes and neighbours.
	batch(l.t, "ip", l.script(`
		address replace $addr/24 dev $interface
		link set $interface up
		neighbour replace $farAddr lladdr $farMAC dev $interface nud permanent
		route replace $farAddr dev $interface src $addr table $table`))
	l.awaitPorts("state", "ACTIVE")
	if !IWARP() { // whose GID does not depend on the address
		l.awaitPorts(fmt.Sprintf("gids/%d", GIDIndex), ":ffff:")
	}
}

func (l *veth) awaitPorts(file, want string) {
	l.t.Helper()
	for _, end := range []End{l.A, l.B} {
		path := "/sys/class/infiniband/" + end.Device + "/ports/1/" + file
		require.True(l.t, eventually(func() bool {
			text, _ := os.ReadFile(path)
			return strings.Contains(string(text), want)
		}), "%s never showed %s", path, want)
	}
}
