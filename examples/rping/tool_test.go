//go:build rxe || model

package main

import (
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// cRping starts the C program for 20 pings. With -V a client prints only those that came back unchanged.
func cRping(t *testing.T, args ...string) *testbed.Peer {
	return testbed.Start(t, "stdbuf", append([]string{"-oL", "rping", "-v", "-V", "-C", "20", "-a", host(t)}, args...)...)
}

// requirePings requires that the C program printed all of its pings, and ended with no failure of theirs.
//
// Before rdma-core 59, rping ends by closing its event channel under the thread that reads it. If
// that thread is between two reads, it exits with 255 in place of the result. The channel is closed
// only after the last ping and the disconnect, so the output has the result.
func requirePings(t *testing.T, rping *testbed.Peer) {
	t.Helper()
	code := rping.ExitCode()
	out := rping.Output()
	require.Equal(t, 20, strings.Count(out, "ping data: rdma-ping-"), out)
	require.NotContains(t, out, "failed")
	closedUnderItsThread := code == 255 && strings.Contains(out, "rdma_get_cm_event: Bad file descriptor")
	require.True(t, code == 0 || closedUnderItsThread, "rping exited with %d:\n%s", code, out)
}

func TestServerAnswersTheCClient(t *testing.T) {
	variants := [][]string{nil, {"-S", "65535"}}
	if sidewaytest.Has(t, sidewaytest.ManualConnect) {
		variants = append(variants, []string{"-q"}) // with which it moves its QP to RTR and RTS itself
	}
	for _, args := range variants {
		port, wait := startServerBy(t, t.Context(), testbed.AvoidAcceptRace(t))
		requirePings(t, cRping(t, append(args, "-c", "-p", port)...))
		_, err := wait()
		require.NoError(t, err)
	}
}

func TestClientPingsTheCServer(t *testing.T) {
	for i, size := range []string{"64", "65535"} {
		port := uint16(7174 + i)
		server := cRping(t, "-s", "-p", fmt.Sprint(port), "-S", size)
		server.AwaitCM(port)
		server.AvoidAcceptRace()
		err := execute(t.Context(), io.Discard, "-cV", "-C", "20", "-a", host(t), "-p", fmt.Sprint(port), "-S", size)
		require.NoError(t, err, "the server said: %s", server.Output())
		requirePings(t, server)
	}
}
