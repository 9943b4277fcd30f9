package endpoint_test

import (
	"context"
	"fmt"
	"log"
	"strings"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

// connectedPair returns the two ends of a connection on the software device, which needs no NIC.
// With one, leave Device unset and use its address.
func connectedPair(ctx context.Context, cfg endpoint.Config) (client, server *endpoint.Endpoint, closeAll func()) {
	dev := must(sideway.Open(sideway.SoftDevice))
	cfg.Device = dev
	listener := must(cfg.Listen(ctx, "127.0.0.1:0"))
	defer listener.Close()
	accepted := make(chan *endpoint.Endpoint)
	go func() { accepted <- must(listener.Accept(ctx)) }()
	client, server = must(cfg.Dial(ctx, listener.Addr().String(), nil)), <-accepted
	return client, server, func() {
		defer dev.Close()
		defer server.Close()
		defer client.Close()
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func Example() {
	ctx := context.Background()
	client, server, closeAll := connectedPair(ctx, endpoint.Config{})
	defer closeAll()

	check(client.Send(ctx, []byte("hello")))

	request := must(server.RecvMessage(ctx))
	check(server.Send(ctx, []byte(strings.ToUpper(string(request)))))
	check(server.Close())

	reply := make([]byte, 100)
	n := must(client.Recv(ctx, reply))
	fmt.Printf("%s\n", reply[:n])
	_, err := client.Recv(ctx, reply)
	fmt.Println(err)
	// Output:
	// HELLO
	// EOF
}

func ExampleWriteBlocks() {
	ctx := context.Background()
	client, server, closeAll := connectedPair(ctx, endpoint.Config{})
	defer closeAll()

	// The server exports its cache, and tells the client where that is.
	cache := []byte("............")
	exported := must(server.Export(cache, sideway.RemoteWrite))
	check(server.Send(ctx, must(exported.Remote().MarshalBinary())))

	var remote sideway.RemoteBuffer
	check(remote.UnmarshalBinary(must(client.RecvMessage(ctx))))
	pages := must(client.Register([]byte("aaabbb")))
	blocks := []endpoint.Block{
		{Local: pages.Range(0, 3), Remote: remote.Range(9, 3)},
		{Local: pages.Range(3, 3), Remote: remote.Range(3, 3)},
	}
	must(client.Do(ctx, endpoint.WriteBlocks(blocks).Notify(42)))

	fmt.Println(must(server.RecvNotice(ctx)), string(cache))
	// Output: 42 ...bbb...aaa
}

func ExampleEndpoint_Post() {
	ctx := context.Background()
	var received endpoint.CompletionQueue
	client, server, closeAll := connectedPair(ctx, endpoint.Config{Bindings: endpoint.Bindings{Receive: &received}})
	defer closeAll()

	buffers := [][]byte{make([]byte, 16), make([]byte, 16)}
	for id, p := range buffers {
		check(server.Post(uint64(id), endpoint.Recv(p)))
	}
	check(client.Send(ctx, []byte("one")))
	done := must(received.Next(ctx))
	fmt.Printf("%d: %s\n", done.ID, buffers[done.ID][:done.Len])

	server.Cancel(1)
	done = must(received.Next(ctx))
	fmt.Printf("%d: %v\n", done.ID, done.Err)
	// Output:
	// 0: one
	// 1: context canceled
}

func ExampleEndpoint_Grant() {
	ctx := context.Background()
	client, server, closeAll := connectedPair(ctx, endpoint.Config{})
	defer closeAll()

	// The server registers its pool once, and opens one block of it for each request.
	pool := must(server.Register([]byte("aaaabbbbcccc")))
	grant := must(server.Grant(ctx, pool.Range(4, 4), sideway.RemoteRead))
	check(server.Send(ctx, must(grant.Remote().MarshalBinary())))

	var remote sideway.RemoteBuffer
	check(remote.UnmarshalBinary(must(client.RecvMessage(ctx))))
	block := make([]byte, remote.Len())
	check(client.Read(ctx, block, remote))
	check(client.Send(ctx, []byte("done")))

	must(server.RecvMessage(ctx))
	check(grant.Revoke())
	fmt.Printf("%s\n", block)
	// Output: bbbb
}

func ExampleEndpoint_CloseSend() {
	ctx := context.Background()
	client, server, closeAll := connectedPair(ctx, endpoint.Config{})
	defer closeAll()

	check(client.SendParts(ctx, []byte("header,"), []byte("body")))
	check(client.CloseSend())

	request := must(server.RecvMessage(ctx))
	_, err := server.RecvMessage(ctx)
	check(server.Send(ctx, fmt.Appendf(nil, "%s and then %v", request, err)))

	fmt.Printf("%s\n", must(client.RecvMessage(ctx)))
	// Output: header,body and then EOF
}
