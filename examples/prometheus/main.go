// Command prometheus is an echo service that an operator can see into. It serves rsocket streams
// and endpoint messages, exports their statistics and the ports' counters at /metrics, and logs the
// failures that no call returns. It is a module of its own, so that the library does not depend on Prometheus.
//
//	cd examples/prometheus
//	SIDEWAY_DEVICE=soft0 go run . -stream 127.0.0.1:7471 -messages 127.0.0.1:7472
//	curl http://127.0.0.1:9464/metrics
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"os/signal"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
)

type addresses struct{ stream, messages, metrics string }

func main() {
	var at addresses
	flag.StringVar(&at.stream, "stream", ":7471", "the `address` of the rsocket listener")
	flag.StringVar(&at.messages, "messages", ":7472", "the `address` of the endpoint listener")
	flag.StringVar(&at.metrics, "metrics", "127.0.0.1:9464", "the TCP `address` of /metrics")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, at, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "prometheus:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, at addresses, out io.Writer) error {
	dev, err := sideway.Open("")
	if err != nil {
		return err
	}
	defer dev.Close()
	streams, err := rsocket.Config{Device: dev, Logger: slog.Default()}.Listen(ctx, at.stream)
	if err != nil {
		return err
	}
	defer streams.Close()
	messages, err := endpoint.Config{Device: dev, Logger: slog.Default()}.Listen(ctx, at.messages)
	if err != nil {
		return err
	}
	defer messages.Close()
	go echoStreams(streams)
	go echoMessages(ctx, messages)

	registry := prometheus.NewRegistry()
	registry.MustRegister(
		listenerCollector{"rsocket": streams.Stats, "endpoint": messages.Stats},
		portCollector{dev},
	)
	web, err := net.Listen("tcp", at.metrics)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "Streams on %v messages on %v metrics on http://%v/metrics\n", streams.Addr(), messages.Addr(), web.Addr())
	server := &http.Server{Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}), ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() }) // Serve reports what matters
	if err := server.Serve(web); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// echoStreams does not report failures, since the listener's logger has done so.
func echoStreams(l *rsocket.Listener) {
	for {
		conn, err := l.Accept()
		failure, _ := errors.AsType[*net.OpError](err)
		switch {
		case err == nil:
			go func() {
				defer conn.Close()
				_, _ = io.Copy(conn, conn)
			}()
		case failure == nil || !failure.Temporary():
			return
		}
	}
}

func echoMessages(ctx context.Context, l *endpoint.Listener) {
	for l.Err() == nil && ctx.Err() == nil {
		e, err := l.Accept(ctx)
		if err != nil {
			continue
		}
		go func() {
			defer e.Close()
			for {
				message, err := e.RecvMessage(ctx)
				if err != nil || e.Send(ctx, message) != nil {
					return
				}
			}
		}()
	}
}
