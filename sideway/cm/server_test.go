package cm_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

func TestAgainstAServer(t *testing.T) {
	run := func(t *testing.T, server netip.AddrPort) {
		t.Run("messages, reads and writes work", func(t *testing.T) { testShortForms(t, server) })
		t.Run("a rejection carries its data", func(t *testing.T) { testRejection(t, server) })
		t.Run("closing a request rejects it", func(t *testing.T) { testClosedRequest(t, server) })
		t.Run("a deadline ends a dial", func(t *testing.T) { testDeadline(t, server) })
		t.Run("data comes before the disconnect", func(t *testing.T) { testBurst(t, server) })
	}
	t.Run("one process", func(t *testing.T) { run(t, serveHere(t, cm.Config{})) })
	t.Run("two processes", func(t *testing.T) { run(t, startChild(t, serveEnv, at(0)).addr) })
}

func ping(t testing.TB, id *cm.ID) {
	t.Helper()
	mr := must(id.RegisterMessages([]byte("ping....")))
	require.NoError(t, id.PostRecv(1, mr.Range(4, 4)))
	require.NoError(t, id.PostSend(2, mr.Range(0, 4)))
	must(id.WaitSend(patient(t)))
	must(id.WaitRecv(patient(t)))
	require.Equal(t, "pingping", string(mr.Bytes()))
}

func testShortForms(t *testing.T, server netip.AddrPort) {
	cm.SetLateAnswerLimit(t, patience) // so that the last status does not depend on the machine's speed
	ctx := patient(t)
	id := keep(cm.Dial(ctx, server.String()))(t)
	assert.Equal(t, server, id.RemoteAddr())
	ping(t, id)

	var writable, readOnly sideway.RemoteBuffer
	keys := id.Peer().PrivateData
	require.NoError(t, writable.UnmarshalBinary(keys[:sideway.RemoteBufferSize]))
	require.NoError(t, readOnly.UnmarshalBinary(keys[sideway.RemoteBufferSize:][:sideway.RemoteBufferSize]))
	mr := must(id.RegisterMessages([]byte("READ.......")))
	require.NoError(t, id.PostWrite(3, mr.Range(0, 4), writable.Range(0, 4)))
	require.NoError(t, id.PostRead(4, mr.Range(4, 7), readOnly.Range(0, 7)))
	assert.EqualValues(t, 3, must(id.WaitSend(ctx)).ID)
	assert.EqualValues(t, 4, must(id.WaitSend(ctx)).ID)
	assert.Equal(t, "READREAD me", string(mr.Bytes()))

	require.NoError(t, id.PostWrite(5, mr.Range(0, 4), readOnly.Range(0, 4)))
	if onIWARP(id) { // where a write completes before the peer has judged it
		require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
		return
	}
	done, err := id.WaitSend(ctx)
	require.Error(t, err)
	assert.Equal(t, sideway.StatusRemoteAccessError, done.Status(), err)
}

func testRejection(t *testing.T, server netip.AddrPort) {
	data := []byte{doReject, 'n', 'o'}
	_, err := cm.Config{}.Dial(patient(t), server.String(), cm.Params{}.PrivateData(data))
	var rejected *cm.RejectError
	require.ErrorAs(t, err, &rejected)
	assert.Equal(t, &cm.RejectError{Reason: cm.RejectByPeer, PrivateData: padded(data, cm.MaxRejectData)}, rejected)
	assert.NotErrorIs(t, err, syscall.ECONNREFUSED)
	assert.ErrorContains(t, err, "cm: connect to "+server.String()+": rejected")
}

func requireRejected(t testing.TB, err error, reason cm.RejectReason) {
	t.Helper()
	var rejected *cm.RejectError
	require.ErrorAs(t, err, &rejected)
	require.Equal(t, reason, rejected.Reason)
}

func testClosedRequest(t *testing.T, server netip.AddrPort) {
	_, err := cm.Config{}.Dial(patient(t), server.String(), command(doClose))
	requireRejected(t, err, cm.RejectByPeer)
}

func testDeadline(t *testing.T, server netip.AddrPort) {
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	_, err := cm.Config{}.Dial(ctx, server.String(), command(doIgnore))
	require.ErrorIs(t, err, context.DeadlineExceeded)
}

func postBurstReceives(t testing.TB, id *cm.ID) *sideway.MR {
	must(id.CreateQP(cm.QPConfig{}))
	mr := must(id.RegisterMessages(make([]byte, burstSize+1)))
	for i := range burstSize + 1 {
		require.NoError(t, id.PostRecv(uint64(i), mr.Range(i, 1)))
	}
	return mr
}

func requireBurstThenEnd(t testing.TB, id *cm.ID, mr *sideway.MR) {
	require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
	for i := range burstSize {
		done, err := id.WaitRecv(patient(t))
		require.NoError(t, err)
		require.Equal(t, []int{i, i}, []int{int(done.ID), int(mr.Bytes()[i])})
	}
	for range 2 { // the flushed receive, and then an empty CQ
		_, err := id.WaitRecv(patient(t))
		require.ErrorIs(t, err, cm.ErrDisconnected)
	}
}

func testBurst(t *testing.T, server netip.AddrPort) {
	id := resolve(t, cm.Config{}, server)
	mr := postBurstReceives(t, id)
	require.NoError(t, id.Connect(patient(t), command(doBurst)))
	requireBurstThenEnd(t, id, mr)
}

func TestKilledServerDisconnectsItsPeersAndFreesItsPort(t *testing.T) {
	ctx := patient(t)
	server := startChild(t, serveEnv, at(0))
	_, err := cm.Listen(server.addr.String())
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	waiting := resolve(t, cm.Config{}, server.addr)
	connected := inBackground(func() error { return waiting.Connect(ctx, command(doIgnore)) })
	id := keep(cm.Dial(ctx, server.addr.String()))(t)
	ping(t, id)

	server.kill(t)
	require.ErrorIs(t, awaitEnd(t, id), cm.ErrDisconnected)
	assert.Equal(t, qpstate.Err, must(id.QP().QueryState()))
	var rejected *cm.RejectError
	require.ErrorAs(t, connected(), &rejected)
	_, err = cm.Dial(ctx, server.addr.String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	again := startChild(t, serveEnv, server.addr)
	ping(t, keep(cm.Dial(ctx, again.addr.String()))(t))
}
