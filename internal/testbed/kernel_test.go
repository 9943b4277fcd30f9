//go:build rxe

package testbed_test

import (
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// udPingpong starts both sides of an exchange that one lost packet stalls for ever.
func udPingpong(t *testing.T, link *testbed.Link) (server, client *testbed.Peer) {
	args := []string{"-g", strconv.Itoa(testbed.GIDIndex), "-e", "-n", "20", "-s", "64", "-p", "18515", "-d"}
	server = testbed.Start(t, "ibv_ud_pingpong", append(args, link.A.Device)...)
	server.AwaitTCP(18515)
	return server, testbed.Start(t, "ibv_ud_pingpong", append(args, link.B.Device, "127.0.0.1")...)
}

// rping makes that many verified exchanges over the link, of at least seven packets each.
func rping(t *testing.T, link *testbed.Link, count int) {
	args := []string{"-V", "-C", strconv.Itoa(count), "-a", link.B.Addr.String(), "-p", "7175"}
	server := testbed.Start(t, "rping", append(args, "-s")...)
	server.AwaitCM(7175)
	server.AvoidAcceptRace()
	client := testbed.Start(t, "stdbuf", append([]string{"-oL", "rping", "-c", "-v"}, args...)...)
	client.AwaitOutput("rdma-ping-" + strconv.Itoa(count-1) + ":")
}

func TestLossDropsPacketsThatRCSendsAgain(t *testing.T) {
	link := testbed.NewLink(t)
	link.SetLoss(5)

	// About 500 packets, so the chance that none is dropped is below 1e-11.
	if testbed.IWARP() {
		rping(t, link, 70)
	} else {
		// The exchange of addresses and results goes over loopback, which loses nothing.
		args := []string{"-x", "1", "-F", "-n", "30", "-s", "16384", "-u", "12", "-p", "18515", "-d"}
		server := testbed.Start(t, "ib_write_bw", append(args, link.A.Device)...)
		server.AwaitTCP(18515)
		assert.Regexp(t, `16384 +30 `, testbed.Run(t, "ib_write_bw", append(args, link.B.Device, "127.0.0.1")...))
		server.Wait()
	}

	dropped := link.Dropped()
	t.Logf("dropped %d packets", dropped)
	assert.Positive(t, dropped)
	link.SetLoss(0)
	assert.GreaterOrEqual(t, link.Dropped(), dropped, "the count survives a change of rate")
}

func TestLinkCarriesTrafficAgainAfterDownAndUp(t *testing.T) {
	link := testbed.NewLink(t)
	link.Down()
	assert.Contains(t, testbed.Run(t, "rdma", "link", "show", link.B.Device+"/1"), "state DOWN")
	link.Up()

	if testbed.IWARP() {
		rping(t, link, 3)
	} else {
		server, client := udPingpong(t, link)
		assert.Contains(t, client.Wait(), "GID ::ffff:"+link.A.Addr.String())
		server.Wait()
	}
	assert.Zero(t, link.Dropped())
}

func TestConnectionManagerCrossesTheLinkWithNoSourceBound(t *testing.T) {
	link := testbed.NewLink(t)
	server := testbed.Start(t, "rping", "-s", "-a", link.B.Addr.String(), "-p", "7174")
	server.AwaitCM(7174)
	server.AvoidAcceptRace()
	client := testbed.Start(t, "stdbuf", "-oL", "rping", "-c", "-v", "-a", link.B.Addr.String(), "-p", "7174")
	client.AwaitOutput("rdma-ping-2:")
	assert.Equal(t, 1, testbed.Resources(t, link.A.Device).CMIDs, "the client is on the other end")

	link.SetLoss(100)
	for deadline := time.Now().Add(time.Minute); link.Dropped() == 0; {
		require.True(t, time.Now().Before(deadline), "the pings bypass the link")
	}
	link.SetLoss(0)
}

func TestLinkIsRemovedWithItsTest(t *testing.T) {
	var end testbed.End
	t.Run("owner", func(t *testing.T) {
		end = testbed.NewLink(t).A
		require.FileExists(t, "/sys/class/infiniband/"+end.Device+"/node_guid")
	})
	assert.NoFileExists(t, "/sys/class/infiniband/"+end.Device+"/node_guid")
	assert.NoFileExists(t, "/sys/class/net/"+end.Interface+"/mtu")
	assert.NotContains(t, testbed.Run(t, "ip", "rule"), end.Addr.String())
}

func TestResourcesFollowAPeerUntilItsTestEnds(t *testing.T) {
	testbed.RequireRoCEOrInfiniBand(t)
	before := testbed.Resources(t, testbed.Device)
	t.Run("owner", func(t *testing.T) {
		testbed.Start(t, "ibv_srq_pingpong", "-d", testbed.Device, "-g", "1", "-q", "3", "-p", "18516").AwaitTCP(18516)
		want := before
		want.Contexts++
		want.PDs++
		want.MRs++
		want.CQs++
		want.SRQs++
		want.QPs += 3
		assert.Equal(t, want, testbed.Resources(t, testbed.Device))
	})
	testbed.AwaitResources(t, testbed.Device, before)
}

func TestAwaitCMSeesAWildcardListener(t *testing.T) {
	server := testbed.Start(t, "rdma_server", "-p", "7471")
	server.AwaitCM(7471)
	server.AvoidAcceptRace()
	assert.Contains(t, testbed.Run(t, "rdma_client", "-s", testbed.Addr.String(), "-p", "7471"), "end 0")
	server.Wait()
}

func TestAvoidAcceptRaceHoldsWhenTheRaceIsProvoked(t *testing.T) {
	testbed.ProvokeAcceptRace(t)
	server := testbed.Start(t, "nice", "-n", "19", "rdma_server", "-p", "7473")
	server.AwaitCM(7473)
	server.AvoidAcceptRace()
	assert.Contains(t, testbed.Run(t, "rdma_client", "-s", testbed.Addr.String(), "-p", "7473"), "end 0")
	server.Wait()
}

func TestAPeerThatFailsIsReportedWithItsOutput(t *testing.T) {
	for name, wait := range map[string]func(*testbed.Peer){
		"Wait":        func(p *testbed.Peer) { p.Wait() },
		"AwaitTCP":    func(p *testbed.Peer) { p.AwaitTCP(1) },
		"AwaitCM":     func(p *testbed.Peer) { p.AwaitCM(1) },
		"AwaitOutput": func(p *testbed.Peer) { p.AwaitOutput("ready") },
	} {
		failure := failureOf(t, func(t testing.TB) { wait(testbed.Start(t, "sh", "-c", "echo sorry >&2; exit 3")) })
		assert.Contains(t, failure, "exit status 3\nsorry", name)
	}
}

func TestAPeerTakesInputAndSignals(t *testing.T) {
	cmd := exec.Command("sh", "-c", "cat; exec sleep 600")
	cmd.Stdin = strings.NewReader("hello")
	peer := testbed.StartCommand(t, cmd)
	peer.AwaitOutput("hello")
	peer.Signal(syscall.SIGTERM)
	assert.Equal(t, -1, peer.ExitCode())
}

func TestKernelIsTheRunningOne(t *testing.T) {
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	require.NoError(t, err)
	assert.True(t, strings.HasPrefix(string(release), testbed.Kernel()+"."), "release %s", release)
}
