package rsocket_test

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

// mappedOutsideTheHeap returns the bytes of address space that the Go runtime does not account for.
func mappedOutsideTheHeap() int {
	var pages int
	must(fmt.Sscan(string(must(os.ReadFile("/proc/self/statm"))), &pages))
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return pages*os.Getpagesize() - int(stats.Sys)
}

func TestClosedConnectionsGiveTheirAddressSpaceBack(t *testing.T) {
	const size, connections = 16 << 20, 12
	l := listen(t, withBuffers(0, size))
	use := func() {
		client, server := dial(t, calm, l.Addr().String()), accept(t, l)
		require.NoError(t, errors.Join(client.Close(), server.Close()))
	}
	// The runtime and the C library reserve much for a new thread or arena, so count the steps, not their sum.
	grew := 0
	for range connections {
		before := mappedOutsideTheHeap()
		use()
		if mappedOutsideTheHeap()-before >= size {
			grew++
		}
	}
	require.Less(t, grew, connections*2/3)
}
