package cm_test

import (
	"context"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestStepWithoutADeadlineDoesNotWaitForEver(t *testing.T) {
	l := listen(t, cm.Config{})
	client := resolve(t, cm.Config{}, l.Addr())
	cm.SetAnswerLimit(t, 20*time.Millisecond)
	err := client.Connect(t.Context(), cm.Params{})
	require.ErrorIs(t, err, syscall.ETIMEDOUT)
	require.NotErrorIs(t, err, context.DeadlineExceeded)
	require.ErrorContains(t, err, "no answer in 20ms")
	require.ErrorIs(t, awaitEnd(t, client), syscall.ETIMEDOUT)
}

func TestDeadlineTakesThePlaceOfTheLimitOnAStep(t *testing.T) {
	cm.SetAnswerLimit(t, time.Nanosecond)
	client, server := pair(t)
	carry(t, client, server, "in the caller's own time")
}

func TestEventStyleGivesUpOnASilentPeerToo(t *testing.T) {
	cm.SetAnswerLimit(t, 20*time.Millisecond)
	f, ch := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{}), newChannel(t)
	id := resolveOn(t, ch, cm.Config{Device: f.near.Device}, f.listener.Addr())
	f.far.SetSilent(true)
	require.NoError(t, id.StartConnect(cm.Params{}))
	require.ErrorContains(t, expect(t, ch, cm.Unreachable).Err, "no answer in 20ms")
	require.ErrorIs(t, awaitEnd(t, id), syscall.ETIMEDOUT)
}
