package cm_test

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// A server and a client on the software device. With a NIC, leave Device out and use its address.
func Example() {
	ctx := context.Background()
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	cfg := cm.Config{Device: dev}

	listener := must(cfg.Listen(ctx, "127.0.0.1:0"))
	defer listener.Close()
	go func() {
		id := must(listener.Next(ctx))
		defer id.Close()
		check(id.Accept(ctx, cm.Params{}))
		check(id.PostSend(1, must(id.RegisterMessages([]byte("hello"))).All()))
		must(id.WaitSend(ctx))
	}()

	id := must(cfg.Resolve(ctx, listener.Addr().String()))
	defer id.Close()
	must(id.CreateQP(cm.QPConfig{}))
	inbox := must(id.RegisterMessages(make([]byte, 64)))
	check(id.PostRecv(1, inbox.All())) // before the peer can send
	check(id.Connect(ctx, cm.Params{}))

	got := must(id.WaitRecv(ctx))
	fmt.Printf("%s\n", inbox.Bytes()[:got.Len()])
	<-id.Done()
	fmt.Println(errors.Is(id.Err(), cm.ErrDisconnected))
	// Output:
	// hello
	// true
}

// One goroutine drives both sides of a connection.
func ExampleChannel() {
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	ch := cm.NewChannel()
	defer ch.Close() // and with it every id

	listener := must(ch.NewID(cm.Config{Device: dev}))
	check(listener.Bind(netip.MustParseAddrPort("127.0.0.1:0")))
	check(listener.Listen(0))
	client := must(ch.NewID(cm.Config{Device: dev}))
	check(client.StartResolveAddr(netip.AddrPort{}, listener.LocalAddr()))

	for ends := 0; ends < 2; {
		event := must(ch.Next(context.Background()))
		fmt.Println(event.Type)
		check(event.Err)
		switch event.Type {
		case cm.AddrResolved:
			check(event.ID.StartResolveRoute())
		case cm.RouteResolved:
			check(event.ID.StartConnect(cm.Params{}))
		case cm.ConnectRequest:
			check(event.ID.StartAccept(cm.Params{}))
		case cm.Established:
			ends++
		}
	}
	// Output:
	// address resolved
	// route resolved
	// connect request
	// established
	// established
}
