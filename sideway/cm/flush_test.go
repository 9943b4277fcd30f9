package cm_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestEachSideOfAConnectionMayFlushMemoryThatAllowsIt(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Flush)
	client, server := pair(t)
	for from, to := range map[*sideway.QP]*sideway.QP{client.QP(): server.QP(), server.QP(): client.QP()} {
		mr := keep(to.PD().AllocMR(64, sideway.FlushGlobal))(t)
		batch := from.Batch()
		batch.Flush(1, mr.Remote(), sideway.FlushGlobal)
		require.NoError(t, batch.Post())
		require.NoError(t, sidewaytest.Next(t, from.SendCQ()).Err())
	}
}
