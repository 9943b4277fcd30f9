package rsocket_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/rsocket"
)

func Example() {
	// On a real device, use rsocket.Listen and rsocket.Dial with an address of its interface.
	dev, err := sideway.Open(sideway.SoftDevice)
	if err != nil {
		log.Fatal(err)
	}
	defer dev.Close()
	cfg, ctx := rsocket.Config{Device: dev}, context.Background()

	l, err := cfg.Listen(ctx, "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer l.Close()
	client, err := cfg.Dial(ctx, l.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Fprint(client, "hello over RDMA")
	if err := client.Close(); err != nil { // nil means that the bytes have arrived
		log.Fatal(err)
	}

	server, err := l.Accept()
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	text, err := io.ReadAll(server)
	fmt.Println(string(text), err)
	// Output: hello over RDMA <nil>
}

func ExampleDialContext() {
	client := &http.Client{Transport: &http.Transport{DialContext: rsocket.DialContext}}
	response, err := client.Get("http://192.0.2.1:7471/")
	if err != nil {
		log.Fatal(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
}
