package transfer_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/transfer"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// A prefill worker writes the pages of a KV cache to the places that a decode worker has chosen.
func Example() {
	ctx := context.Background()
	dev := must(sideway.Open(sideway.SoftDevice))
	defer dev.Close()
	cfg := transfer.Config{Devices: []*sideway.Device{dev}} // the zero Config takes all NICs

	decode := must(transfer.NewAgent(cfg))
	defer decode.Close()
	if err := decode.Listen(0); err != nil {
		log.Fatal(err)
	}
	cache := must(decode.Register([]byte("................"), sideway.RemoteWrite))
	// These two reach the other worker with the request, by any means.
	address, descriptor := decode.Addrs()[0].String(), cache.Descriptor()

	prefill := must(transfer.NewAgent(cfg))
	defer prefill.Close()
	pages := must(prefill.Register([]byte("AAAABBBB"), 0))
	peer := must(prefill.Open(ctx, address))
	blocks := []transfer.Block{
		{Local: pages, LocalOffset: 0, Remote: descriptor, RemoteOffset: 12, Len: 4},
		{Local: pages, LocalOffset: 4, Remote: descriptor, RemoteOffset: 4, Len: 4},
	}
	if err := peer.WriteNotify(ctx, blocks, []byte("request 7")); err != nil {
		log.Fatal(err)
	}

	notice := must(decode.NextNotice(ctx))
	fmt.Printf("%s: %s\n", notice.Data, cache.Bytes())
	// Output: request 7: ....BBBB....AAAA
}
