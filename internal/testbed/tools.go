package testbed

import (
	"encoding/json"
	"net"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// networkTools change the machine's network, so they run only in the virtual machine.
var networkTools = []string{"ip", "tc", "rdma"}

func isNetworkTool(cmd *exec.Cmd) bool { return slices.Contains(networkTools, filepath.Base(cmd.Path)) }

// FreePort returns a TCP port for a C tool. On the model, tests share the host's ports.
func FreePort(t testing.TB) uint16 {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).AddrPort().Port()
}

// command also finds programs in the folders that only root has in its PATH.
func command(name string, args ...string) *exec.Cmd {
	for _, dir := range []string{"", "/usr/sbin", "/sbin"} {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return exec.Command(path, args...)
		}
	}
	return exec.Command(name, args...) // Start reports it
}

// batch runs the lines of script in one process of ip, tc or rdma.
func batch(t testing.TB, tool, script string) {
	t.Helper()
	cmd := command(tool, "-b", "-")
	cmd.Stdin = strings.NewReader(script)
	peer := launch(t, cmd)
	defer peer.abandon()
	require.Zero(t, peer.ExitCode(), "%s refused a line of:\n%s\n%s", tool, script, peer.Output())
}

// query returns the rows that ip, tc or rdma prints.
func query[Row any](t testing.TB, tool string, args ...string) (rows []Row) {
	t.Helper()
	out := Run(t, tool, append([]string{"-j"}, args...)...)
	require.NoError(t, json.Unmarshal([]byte(out), &rows), "%s printed: %s", tool, out)
	return rows
}
