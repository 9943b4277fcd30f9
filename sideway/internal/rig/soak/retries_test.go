//go:build linux && rxe

package soak

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// A retry count should limit the retries in a row that make no progress. Soft-RoCE restores the
// count only at an ACK, and asks for one only at the end of a message and every 66 packets
// (rxe_comp.c, rxe_req.c). A NAK that reports a later packet as missing proves progress too, but
// restores nothing. So a long write fails when seven tries in a row each lose a packet before the
// next ACK is due, however far they have got.
//
// The port's counters show it: rcvd_seq_err counts only the NAKs that report progress. If those
// restored the count, a write that had several would have been retried more than six times in all.
func TestSoftRoCERunsOutOfRetriesWhileDataGetsThrough(t *testing.T) {
	if !bridge.QuirksOf(sidewaytest.Open(t)).RetriesForever {
		t.Skip("this device does not count retries as Soft-RoCE does")
	}
	link := testbed.NewLink(t)
	near, far := openDevice(t, link.A.Device), openDevice(t, link.B.Device)
	link.SetLoss(20)
	write := func(count qpstate.RetryCount) (status sideway.Status, retries, progress uint64) {
		a, b := sidewaytest.PairOn(t, near, far, sideway.ConnectOptions{Timeout: new(qpstate.Timeout(14)), RetryCount: &count})
		before, err := near.QueryCounters(1)
		require.NoError(t, err)
		batch := a.QP.Batch()
		batch.Write(1, a.MR.Range(0, 64<<10), b.MR.Remote())
		require.NoError(t, batch.Post())
		done := sidewaytest.Next(t, a.CQ)
		after, err := near.QueryCounters(1)
		require.NoError(t, err)
		retries = after["completer_retry_err"] - before["completer_retry_err"]
		progress = after["rcvd_seq_err"] - before["rcvd_seq_err"]
		t.Logf("retry count %d: %v, after %d retries and %d NAKs that reported progress", count, done.Status(), retries, progress)
		return done.Status(), retries, progress
	}

	shown := false
	for tries := 0; tries < 30 && !shown; tries++ { // now and then an ACK gets through, by chance
		status, retries, progress := write(6)
		shown = status == sideway.StatusRetryExceeded && retries == 6 && progress >= 3
	}
	require.True(t, shown)
	status, _, _ := write(7)
	require.Equal(t, sideway.StatusSuccess, status)
}
