//go:build model

package rsocket_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

// On a NIC, most of these are firmware commands.
func TestConnectionSendsNoCommandThatItDoesNotNeed(t *testing.T) {
	want := map[string]int{
		"alloc_pd": 1, "create_cq": 1, "create_qp": 1, "reg_mr": 2,
		"modify_qp":  4, // to INIT, RTR, RTS and ERR
		"dealloc_pd": 1, "destroy_cq": 1, "destroy_qp": 1,
		"verbs": 14, // in all, with two that give the registrations up
	}
	server := startChild(t, job{Role: "echo"}).line
	dial(t, calm, server)                             // which opens the device, and keeps it open
	require.NoError(t, dial(t, calm, server).Close()) // which makes what the device needs only once
	got := map[string]int{}
	for command := range want {
		got[command] -= mlx5test.Count(t, command)
	}
	managerCommands := mlx5test.Count(t, "rdma_cm")
	client := dial(t, calm, server)
	require.NoError(t, exchange(client, []byte{1}, 1, write, io.ReadFull))
	require.NoError(t, client.Close())
	for command := range want {
		got[command] += mlx5test.Count(t, command)
	}
	t.Logf("and %d commands to the connection manager", mlx5test.Count(t, "rdma_cm")-managerCommands)
	require.Equal(t, want, got)
}
