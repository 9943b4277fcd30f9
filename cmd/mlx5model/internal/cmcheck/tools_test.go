//go:build model

package cmcheck

import (
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// Both sides are C programs, so these tests judge the model and none of the library. NEAR and FAR
// stand for the addresses of two devices, and the server is on the far one.
// perftest -R is left out. It makes a second connection without waiting for the server to listen
// again, so on a busy machine its client is rejected.
func TestCToolsConnectToEachOther(t *testing.T) {
	link := testbed.NewLink(t)
	for _, c := range []struct{ server, client, success string }{
		{"rping -s -a FAR -V -C 20", "rping -c -a FAR -I NEAR -vV -C 20", "rdma-ping-19:"},
		{"rping -s -a FAR -V -C 20 -q", "rping -c -a FAR -vV -C 20 -q", "rdma-ping-19:"},
		{"rdma_server -s FAR", "rdma_client -s FAR", "rdma_client: end 0"},
		{"rstream -b FAR -T v -T b -S 70001 -C 5 -I 2", "rstream -s FAR -b NEAR -T v -T b -S 70001 -C 5 -I 2", "custom"},
		{"rstream -T v -T b -S 61 -C 500 -I 1", "rstream -s FAR -T v -T b -S 61 -C 500 -I 1", "custom"},
		{"ucmatose -b FAR -c 8 -m", "ucmatose -s FAR -b NEAR -c 8 -m -t 96", "return status 0"},
		{"ucmatose -b FAR -P ib", "ucmatose -s FAR -P ib", "return status 0"},
	} {
		t.Run(c.client, func(t *testing.T) {
			port := testbed.FreePort(t)
			server := start(t, link, c.server, port)
			server.AwaitCM(port)
			require.Contains(t, start(t, link, c.client, port).Wait(), c.success)
			server.Wait()
		})
	}
}

func TestUdaddyLooksUpItsPeer(t *testing.T) {
	const fixedPort = 7174
	link := testbed.NewLink(t)
	server := testbed.Start(t, "udaddy", "-b", link.B.Addr.String(), "-c", "3")
	server.AwaitCM(fixedPort)
	require.Contains(t, testbed.Run(t, "udaddy", "-s", link.B.Addr.String(), "-b", link.A.Addr.String(), "-c", "3"), "return status 0")
	server.Wait()
}

// The server of rdma-core 44 never exits. Later versions meet over TCP first.
func TestCmtimeMakesManyConnections(t *testing.T) {
	link := testbed.NewLink(t)
	port := testbed.FreePort(t)
	usage := testbed.Start(t, "cmtime", "-h")
	usage.ExitCode()
	client := "cmtime -s FAR -c 100"
	if strings.Contains(usage.Output(), "controller_address") {
		start(t, link, "cmtime -L -b FAR -C FAR -c 100", port).AwaitTCP(port)
		client = "cmtime -b NEAR -C FAR -c 100"
	} else {
		start(t, link, "cmtime -b FAR -c 100", port).AwaitCM(port)
	}
	output := start(t, link, client, port).Wait()
	require.Regexp(t, `(?m)^disconnect[ :]+\d`, output)
	require.NotRegexp(t, `(?i)error|fail`, output)
}

func TestDeathOfAProgramDisconnectsItsPeer(t *testing.T) {
	link := testbed.NewLink(t)
	before := testbed.Resources(t, link.B.Device)
	port := testbed.FreePort(t)
	server := start(t, link, "rping -s -a FAR", port)
	server.AwaitCM(port)
	client := start(t, link, "stdbuf -oL rping -c -v -a FAR -I NEAR", port)
	client.AwaitOutput("rdma-ping-2:")
	client.Kill()
	server.AwaitOutput("server DISCONNECT EVENT")
	server.Kill()
	testbed.AwaitResources(t, link.B.Device, before)
}

func start(t *testing.T, link *testbed.Link, command string, port uint16) *testbed.Peer {
	fill := strings.NewReplacer("NEAR", link.A.Addr.String(), "FAR", link.B.Addr.String())
	words := strings.Fields(fill.Replace(command))
	return testbed.Start(t, words[0], append(words[1:], "-p", strconv.Itoa(int(port)))...)
}
