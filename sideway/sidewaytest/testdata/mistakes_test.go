// Package mistakes is copied into a module of its own. Each of its tests but the last has
// a mistake that would show on a NIC.
package mistakes

import (
	"os"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func pair(t *testing.T) (a, b *sidewaytest.End) {
	if os.Getenv("PLAIN") == "" {
		return sidewaytest.Pair(t)
	}
	dev, err := sideway.Open(sideway.SoftDevice)
	check(t, err)
	return sidewaytest.PairOn(t, dev, dev, sideway.ConnectOptions{})
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sendHello(t *testing.T, from, to *sidewaytest.End) {
	recvs := to.QP.RecvBatch()
	recvs.Recv(1, to.MR.Range(0, 5))
	check(t, recvs.Post())
	sends := from.QP.Batch()
	sends.Send(2, from.MR.Range(0, copy(from.MR.Bytes(), "hello")))
	check(t, sends.Post())
}

func expectHello(t *testing.T, at *sidewaytest.End) {
	if got := string(at.MR.Bytes()[:5]); got != "hello" {
		t.Errorf("received %q", got)
	}
}

func TestReusesABufferEarly(t *testing.T) {
	a, b := pair(t)
	sendHello(t, a, b)
	copy(a.MR.Bytes(), "again")
	check(t, a.Next(t).Err())
}

func TestReadsAReceiveEarly(t *testing.T) {
	a, b := pair(t)
	sendHello(t, a, b)
	check(t, a.Next(t).Err())
	expectHello(t, b)
}

func TestPollsAfterClose(t *testing.T) {
	a, b := pair(t)
	sendHello(t, a, b)
	check(t, a.QP.Close())
	n, err := a.CQ.Poll(make([]sideway.Completion, 1))
	check(t, err)
	if n == 0 {
		t.Error("the completion is gone")
	}
}

func TestNeverPolls(t *testing.T) {
	a, b := pair(t)
	for range 1000 {
		batch := a.QP.Batch()
		batch.Write(1, a.MR.Range(0, 5), b.MR.Remote())
		check(t, batch.Post())
	}
}

func TestIsRight(t *testing.T) {
	a, b := pair(t)
	sendHello(t, a, b)
	check(t, a.Next(t).Err())
	copy(a.MR.Bytes(), "again")
	check(t, b.Next(t).Err())
	expectHello(t, b)
}
