//go:build unix

package main

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestOneServerTakesAnyTestAndOutlivesAStranger(t *testing.T) {
	server, address := serve(t, "server", "--json")
	stranger := must(net.Dial("tcp", address))
	defer stranger.Close()
	must(io.WriteString(stranger, "GET / HTTP/1.1\r\n\r\n"))
	server.await(t, "does not speak")
	tests := []string{"send_bw", "write_lat", "read_bw", "stream_lat", "endpoint_bw"}
	if sidewaytest.Has(t, sidewaytest.Atomics) {
		tests = append(tests, "atomic_lat")
	}
	for _, test := range tests {
		command(t, "perf", test, address, "-n", "5").exits(t, 0)
	}
	require.NoError(t, server.cmd.Process.Signal(os.Interrupt))
	require.Len(t, decoded[perfReport](t, server.wait().exits(t, 0)).Runs, len(tests))
}

// underWay returns a server, and a client that has reported progress.
func underWay(t *testing.T) (server, client *process) {
	t.Parallel()
	server, address := serve(t, "send_lat", "-e")
	client = start(t, "sideway", "perf", "send_lat", address, "-D", "1h", "-e", "--json", "--timeout", "4", "-u", "0")
	require.Regexp(t, `^\d+% after \d+s, \d+ messages`, client.await(t, "2 bytes: "))
	return server, client
}

func TestInterruptEndsBothSides(t *testing.T) {
	server, client := underWay(t)
	require.NoError(t, client.cmd.Process.Signal(os.Interrupt))
	require.Equal(t, "interrupted", decoded[perfReport](t, client.wait().exits(t, exitInterrupted)).Error)
	require.Contains(t, server.wait().exits(t, exitFailure).stderr, "the client failed: interrupted")
}

func TestAKilledServerIsNoHang(t *testing.T) {
	server, client := underWay(t)
	require.NoError(t, server.cmd.Process.Kill())
	require.Contains(t, client.wait().exits(t, exitFailure).stderr, "the server hung up")
}

func TestAStoppedServerIsNoHang(t *testing.T) {
	server, client := underWay(t)
	require.NoError(t, server.cmd.Process.Signal(syscall.SIGSTOP))
	require.Regexp(t, "the server has been silent for 4s|nothing has completed for 4s", client.wait().exits(t, exitFailure).stderr)
}
