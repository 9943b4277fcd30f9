//go:build rxe || model

package pingpongtest

import (
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// AgainstTool plays the example against a C tool, with a few usual flags and then with
// everyFlag.
func AgainstTool(t *testing.T, tool, everyFlag string) {
	testbed.Require(t)
	inBothRoles(t, tool, "-c -n 20")
	inBothRoles(t, tool, "-c -e -r 10 -n 60 -s 1") // more than the receives posted at first
	inBothRoles(t, tool, everyFlag)
}

func inBothRoles(t *testing.T, tool, flags string) {
	toolFlags := flags
	if !testbed.InfiniBand() {
		toolFlags = fmt.Sprint("-g ", testbed.GIDIndex, " ", flags) // the C tools choose no GID; a later -g wins
	}
	t.Run("server "+flags, func(t *testing.T) {
		target, wait := serve(t, flags)
		client := finish(command(t, tool, toolFlags+target))
		requireAlike(t, wait(), client)
	})
	t.Run("client "+flags, func(t *testing.T) {
		port := testbed.FreePort(t)
		portFlag := fmt.Sprint(" -p ", port)
		server := testbed.StartCommand(t, command(t, tool, toolFlags+portFlag))
		server.AwaitTCP(port)
		client := run(t, flags+portFlag+" 127.0.0.1")
		requireAlike(t, result{Output: server.Wait()}, client)
	})
}

// requireAlike is requirePlayed, and checks that the outputs differ only in their numbers.
func requireAlike(t *testing.T, server, client result) {
	t.Helper()
	requirePlayed(t, server, client)
	numbers := regexp.MustCompile(`0x\w+|\d+`)
	require.Equal(t, numbers.ReplaceAllString(server.Output, "N"), numbers.ReplaceAllString(client.Output, "N"))
}
