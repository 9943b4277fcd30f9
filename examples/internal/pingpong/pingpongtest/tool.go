//go:build rxe

package pingpongtest

import (
	"fmt"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// AgainstTool plays the example against a C tool, with a few usual flags and then with
// everyFlag. It needs the virtual machine, whose ports are all free.
func AgainstTool(t *testing.T, tool, everyFlag string) {
	require.NotEmpty(t, os.Getenv("RXEVM"), "run this test with go test -exec rxevm")
	inBothRoles(t, tool, "-c -n 20")
	inBothRoles(t, tool, "-c -e -r 10 -n 60 -s 1") // more than the receives posted at first
	inBothRoles(t, tool, everyFlag)
}

func inBothRoles(t *testing.T, tool, flags string) {
	toolFlags := "-g 1 " + flags // the C tools choose no GID; a later -g wins
	t.Run("server "+flags, func(t *testing.T) {
		target, wait := serve(t, flags)
		client := finish(command(t, tool, toolFlags+target))
		requireAlike(t, wait(), client)
	})
	t.Run("client "+flags, func(t *testing.T) {
		server := make(chan result, 1)
		cmd := command(t, tool, toolFlags)
		go func() { server <- finish(cmd) }()
		// The tool accepts once, so look for its socket rather than knock.
		listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A`, 18515))
		require.Eventually(t, func() bool {
			v4, _ := os.ReadFile("/proc/net/tcp")
			v6, _ := os.ReadFile("/proc/net/tcp6")
			return listening.Match(append(v4, v6...)) || len(server) > 0
		}, time.Minute, 20*time.Millisecond)
		client := run(t, flags+" 127.0.0.1")
		requireAlike(t, <-server, client)
	})
}

// requireAlike is requirePlayed, and checks that the outputs differ only in their numbers.
func requireAlike(t *testing.T, server, client result) {
	t.Helper()
	requirePlayed(t, server, client)
	numbers := regexp.MustCompile(`0x\w+|\d+`)
	require.Equal(t, numbers.ReplaceAllString(server.Output, "N"), numbers.ReplaceAllString(client.Output, "N"))
}
