package sideway_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// Two queue pairs exchange addresses and connect, and one writes into the other's memory.
// The function must stands for the handling of each error.
func Example() {
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close() // closes everything made on it
	pd := must(dev.AllocPD())
	cq := must(dev.CQBuilder().Build())
	qps := pd.QPBuilder().SendCQ(cq).RecvCQ(cq)

	client, server := must(qps.Build()), must(qps.Build())
	clientAddr := must(client.Prepare(sideway.ConnectOptions{}))
	serverAddr := must(server.Prepare(sideway.ConnectOptions{Access: sideway.RemoteWrite}))
	if err := errors.Join(client.Connect(serverAddr), server.Connect(clientAddr)); err != nil {
		panic(err)
	}

	source := must(pd.RegisterMR([]byte("hello, fabric"), 0))
	target := must(pd.AllocMR(source.Len(), sideway.RemoteWrite))
	batch := client.Batch()
	batch.Write(42, source.All(), target.Remote())
	if err := batch.Post(); err != nil {
		panic(err)
	}

	done := make([]sideway.Completion, 16)
	for _, c := range done[:must(cq.Wait(context.Background(), done))] {
		fmt.Println(c.ID, c.Status(), string(target.Bytes()))
	}
	// Output: 42 success hello, fabric
}

// The typed handles bring a queue pair up step by step, here towards itself.
func ExampleRCReset() {
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	source, target := must(pd.RegisterMR([]byte("hello"), 0)), must(pd.AllocMR(5, sideway.RemoteWrite))
	path := must(ah.NewAddressHandleAttribute().DestGID(must(must(dev.QueryGIDs(1)).Select()).GID).Build())

	reset := must(pd.QPBuilder().SendCQ(cq).RecvCQ(cq).BuildRC())
	initial := must(reset.ToInit(qpstate.RCToInit().Port(1).PKeyIndex(0).Access(sideway.RemoteWrite)))
	rtr := must(initial.ToRTR(qpstate.RCToRTR().AddressVector(path).PathMTU(mtu.MTU1024).
		DestQPNum(initial.Num()).RQPSN(1).MaxDestReadAtomic(1).MinRNRTimer(12)))
	rts := must(rtr.ToRTS(qpstate.RCToRTS().SQPSN(1).Timeout(14).RetryCount(6).RNRRetry(7).MaxReadAtomic(1)))

	batch := rts.Batch() // only a QP in RTS has one
	batch.Write(42, source.All(), target.Remote())
	if err := batch.Post(); err != nil {
		panic(err)
	}
	must(cq.Wait(context.Background(), make([]sideway.Completion, 1)))
	fmt.Println(string(target.Bytes()))
	// Output: hello
}

// A UD queue pair sends a datagram to itself.
func ExampleCompletion_Datagram() {
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	pd := must(dev.AllocPD())
	sendCQ, recvCQ := must(dev.CQBuilder().Build()), must(dev.CQBuilder().Build())
	qp, addr, err := must(pd.QPBuilder().SendCQ(sendCQ).RecvCQ(recvCQ).BuildUD()).Prepare(sideway.ConnectOptions{})
	if err != nil {
		panic(err)
	}

	in := must(pd.AllocMR(ah.GRHLen+addr.MTU.Bytes(), sideway.LocalWrite))
	recvs, sends := qp.RecvBatch(), qp.Batch()
	recvs.Recv(1, in.All())
	sends.Send(2, must(pd.RegisterMR([]byte("ping"), 0)).All(), must(qp.DestinationOf(addr)))
	if err := errors.Join(recvs.Post(), sends.Post()); err != nil {
		panic(err)
	}

	done := make([]sideway.Completion, 1)
	must(recvCQ.Wait(context.Background(), done))
	datagram := must(done[0].Datagram(in.Bytes()))
	fmt.Printf("%s from %v\n", datagram.Payload, datagram.Header.SourceGID.Addr())
	// Output: ping from 127.0.0.1
}

// A dynamic transition is checked before the device sees it, and its error can be opened.
//
//sidewayvet:ignore badattribute It shows the refusal.
func ExampleQP_Modify() {
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	cq := must(dev.CQBuilder().Build())
	qp := must(must(dev.AllocPD()).QPBuilder().SendCQ(cq).RecvCQ(cq).Build())

	toInit := qpstate.NewQueuePairAttribute().State(qpstate.Init).Port(1)
	if wrong, ok := errors.AsType[*qpstate.Error](qp.Modify(toInit)); ok {
		fmt.Println("missing:", wrong.Missing)
	}
	fmt.Println(qp.Modify(toInit.Access(0).PKeyIndex(0)), must(qp.QueryState()))
	// Output:
	// missing: Access|PKeyIndex
	// <nil> INIT
}
