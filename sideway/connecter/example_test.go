package connecter_test

import (
	"context"
	"fmt"
	"log"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
)

// A server lends a buffer to each client, and a client reads it.
func Example() {
	ctx := context.Background()
	dev := must(sideway.Open(sideway.SoftDevice)) // must panics on an error
	defer dev.Close()
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	qps := pd.QPBuilder().SendCQ(cq).RecvCQ(cq)

	news := must(pd.RegisterMR([]byte("read from afar"), sideway.RemoteRead))
	listener := must(connecter.Listen("127.0.0.1:0"))
	defer listener.Close()
	go func() {
		_ = listener.Serve(ctx, func(ctx context.Context, c *connecter.Conn) {
			var opts connecter.Options
			opts.Access = sideway.RemoteRead
			_, err := c.ConnectRC(ctx, must(qps.BuildRC()), opts)
			if err == nil {
				err = c.SendBuffer(ctx, news.Remote())
			}
			if err != nil {
				log.Print(err)
			}
		})
	}()

	c := must(connecter.Dial(ctx, listener.Addr().String()))
	defer c.Close()
	qp := must(c.ConnectRC(ctx, must(qps.BuildRC()), connecter.Options{}))
	remote := must(c.RecvBuffer(ctx))

	local := must(pd.AllocMR(remote.Len(), sideway.LocalWrite))
	batch := qp.Batch()
	batch.Read(1, local.All(), remote)
	if err := batch.Post(); err != nil {
		log.Fatal(err)
	}
	done := make([]sideway.Completion, 1)
	must(cq.Wait(ctx, done))
	fmt.Println(string(local.Bytes()), done[0].Err())
	// Output: read from afar <nil>
}
