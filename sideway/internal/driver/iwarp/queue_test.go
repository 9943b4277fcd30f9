package iwarp

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// Once a QP has failed, Chelsio's provider passes on a completion without waiting for an earlier read's.
func TestSignaledRequestThatTheDeviceSkipsIsFlushed(t *testing.T) {
	c := &cq{queues: map[uint64]*queue{}}
	var q queue
	q.init(&pd{}, c, 9, 4, true)
	q.add(request{id: 1})
	q.add(request{id: 2, signaled: true})
	var failed completion
	failed.ID = q.add(request{id: 3, signaled: true})
	failed.Status = driver.Flushed
	q.complete(failed)

	require.Len(t, c.ready, 2)
	require.Equal(t, uint64(2), c.ready[0].ID)
	require.Equal(t, driver.Outcome{Status: driver.Flushed, QPNum: 9}, c.ready[0].Outcome)
}
