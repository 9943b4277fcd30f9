package doctor

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// These are the ports that Soft-RoCE cannot pose as; the command's own tests break a real one.
func TestPorts(t *testing.T) {
	v1 := gid.Table{{Port: 1, GID: gid.MustParse("127.0.0.9"), Type: gid.RoCEv1}}
	for name, c := range map[string]struct {
		ports      []sidewaytest.Port
		fault      sidewaytest.Call
		check, fix string
		status     Status
		works      bool
	}{
		"no GID":          {ports: []sidewaytest.Port{{GIDs: gid.Table{}}}, check: "gid", status: Fail, fix: "ip address add"},
		"RoCE v1":         {ports: []sidewaytest.Port{{GIDs: v1}}, check: "gid", status: Warn, fix: "RoCE v2", works: true},
		"InfiniBand down": {ports: []sidewaytest.Port{{InfiniBand: true, Down: true}}, check: "port", status: Fail, fix: "cable"},
		"one of two down": {ports: []sidewaytest.Port{{Down: true}, {}}, check: "port", status: Warn, fix: "ip link set", works: true},
		"no transfer":     {fault: sidewaytest.PostSend, check: "transfer", status: Fail, fix: "dmesg"},
	} {
		t.Run(name, func(t *testing.T) {
			dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: c.ports})
			if c.fault != "" {
				dev.FailNext(c.fault, syscall.EIO)
			}
			var e checker
			require.Equal(t, c.works, e.checkPorts(t.Context(), dev.Device), "%+v", e.findings)
			for _, f := range e.findings {
				if f.Status != OK {
					require.Equal(t, c.check, f.Check)
					require.Equal(t, c.status, f.Status)
					require.Contains(t, f.Fix, c.fix)
					return
				}
			}
			t.Fatalf("nothing was found: %+v", e.findings)
		})
	}
}

func TestEveryNICIsCheckedWithWhatItHas(t *testing.T) {
	for _, profile := range sidewaytest.Profiles() {
		t.Run(fmt.Sprint(profile), func(t *testing.T) {
			var e checker
			require.True(t, e.checkPorts(t.Context(), sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: profile}).Device), "%+v", e.findings)
			found := map[string]Finding{}
			for _, f := range e.findings {
				require.NotEqual(t, Fail, f.Status, "%+v", f)
				found[f.Check] = f
			}
			if profile == sidewaytest.EFA {
				require.Contains(t, found["transfer"].Detail, "UD send")
				require.Equal(t, Warn, found["rc"].Status)
				return
			}
			require.Contains(t, found["transfer"].Detail, "send, write and read")
			require.Contains(t, found[cmCheck].Detail, "connected to itself")
		})
	}
}
