//go:build model

package endpoint_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

func TestMediumMessagesAndGrantsMakeNoCommandOnMLX5(t *testing.T) {
	mlx5test.Require(t)
	endpoint.SetShrinkAfter(t, time.Hour)
	a, b := pair(t)
	warmUp(t, a, b, large)
	block := registered(t, b, []byte{1})
	require.NoError(t, grant(t, b, block, sideway.RemoteRead).Revoke())

	before := mlx5test.Count(t, "verbs")
	for seed, size := range []int{eager + 1, large, pulled, endpoint.CopyLimit} {
		pass(t, a, b, seed, size)
		require.NoError(t, grant(t, b, block, sideway.RemoteRead).Revoke())
	}
	require.Equal(t, before, mlx5test.Count(t, "verbs"))
}
