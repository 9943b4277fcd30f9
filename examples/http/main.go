// Command http serves HTTP over RDMA, and fetches from such a server. All that differs from TCP
// is the listener and the transport's DialContext. With no RDMA device it uses the built-in
// software one.
//
//	go run ./examples/http serve 127.0.0.1:7471
//	go run ./examples/http get http://127.0.0.1:7471/hello
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"os/signal"
	"regexp"
	"strings"
	"time"

	"github.com/rdma/rdma/examples/internal/device"
	"github.com/rdma/rdma/sideway/rsocket"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, os.Args[1:], os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, "http:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string, out io.Writer) (err error) {
	if len(args) != 2 || args[0] != "serve" && args[0] != "get" {
		return errors.New("give either serve HOST:PORT or get URL")
	}
	var cfg rsocket.Config
	if device.None() {
		cfg.Device, err = device.Fallback(os.Stderr)
		if err != nil {
			return err
		}
		defer cfg.Device.Close()
	}
	if args[0] == "serve" {
		return serve(ctx, cfg, args[1], out)
	}
	return get(ctx, cfg, args[1], out)
}

func serve(ctx context.Context, cfg rsocket.Config, address string, out io.Writer) error {
	listener, err := cfg.Listen(ctx, address)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "Serving %v over RDMA\n", &url.URL{Scheme: "http", Host: listener.Addr().String(), Path: "/"})
	server := &http.Server{Handler: http.HandlerFunc(greet), ReadHeaderTimeout: 10 * time.Second}
	defer server.Close()
	failed := make(chan error, 1)
	go func() { failed <- server.Serve(listener) }()
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		return nil
	}
}

func greet(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	fmt.Fprintf(w, "Hello, %s. You asked for %q.\n", r.RemoteAddr, r.URL.Path)
}

// zone finds the start of the zone in http://[fe80::1%eth0]/, whose % a URL must write as %25.
var zone = regexp.MustCompile(`^(\w+://\[[^]%]*)%(25)?`)

func get(ctx context.Context, cfg rsocket.Config, target string, out io.Writer) error {
	client := &http.Client{Transport: &http.Transport{DialContext: cfg.DialContext}}
	defer client.CloseIdleConnections()
	target, _ = rsocket.CutPrefix(target)
	if !strings.Contains(target, "://") {
		target = "http://" + target
	}
	target = zone.ReplaceAllString(target, "${1}%25")
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target, nil)
	if err != nil {
		return err
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("the server answered %s", response.Status)
	}
	_, err = io.Copy(out, response.Body)
	return err
}
