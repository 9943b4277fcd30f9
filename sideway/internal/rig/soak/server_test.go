//go:build linux

package soak

import (
	"context"
	"encoding/json"
	"io"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/transfer"
)

const (
	victimVariable = "SIDEWAY_SOAK_VICTIM"
	ackTimeout     = qpstate.Timeout(16)
)

// ports are the addresses of a server.
type ports struct {
	Stream, Endpoint, Verbs, Transfer string
	Region                            transfer.Descriptor
}

// serve echoes on every layer until stop is called. Its errors show at the clients.
func serve(dev *sideway.Device) (_ ports, stop func(), err error) {
	host, err := testbed.Host(dev)
	if err != nil {
		return ports{}, nil, err
	}
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	stop = func() {
		cancel()
		running.Wait()
	}
	address := netip.AddrPortFrom(host, 0).String()

	streams, err := rsocket.Config{Device: dev, AckTimeout: ackTimeout}.Listen(ctx, address)
	if err != nil {
		return ports{}, stop, err
	}
	running.Go(func() {
		defer streams.Close()
		for ctx.Err() == nil {
			conn, err := streams.AcceptContext(ctx)
			if err == nil {
				running.Go(func() { echoStream(conn) })
			}
		}
	})

	endpoints, err := endpoint.Config{Device: dev, AckTimeout: ackTimeout}.Listen(ctx, address)
	if err != nil {
		return ports{}, stop, err
	}
	running.Go(func() {
		defer endpoints.Close()
		for ctx.Err() == nil {
			ep, err := endpoints.Next(ctx)
			if err == nil {
				running.Go(func() { _ = echoMessages(ctx, ep) })
			}
		}
	})

	verbs, err := serveVerbs(ctx, dev, address, &running)
	if err != nil {
		return ports{}, stop, err
	}
	transfers, region, err := serveTransfers(ctx, dev, &running)
	return ports{streams.Addr().String(), endpoints.Addr().String(), verbs, transfers, region}, stop, err
}

func echoStream(conn *rsocket.Conn) {
	defer conn.Close()
	if _, err := io.Copy(conn, conn); err != nil {
		_ = conn.SetLinger(0) // a reset, so that the client sees no clean end
	}
}

func echoMessages(ctx context.Context, ep *endpoint.Endpoint) error {
	defer ep.Close()
	if err := ep.Accept(ctx, nil); err != nil {
		return err
	}
	scratch, err := ep.Export(make([]byte, largest), sideway.RemoteRead|sideway.RemoteWrite)
	if err != nil {
		return err
	}
	message, err := scratch.Remote().MarshalBinary()
	for err == nil {
		err = ep.Send(ctx, message)
		if err == nil {
			message, err = ep.RecvMessage(ctx)
		}
	}
	return err
}

// runVictim serves until it is killed, or its parent is.
func runVictim() {
	dev, err := sideway.Open("")
	if err != nil {
		log.Fatal(err)
	}
	served, _, err := serve(dev)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(served)
	}
	if err == nil {
		_, err = io.Copy(io.Discard, os.Stdin)
	}
	log.Fatal("victim: ", err)
}

func startVictim(t *testing.T, victim *target) (kill func()) {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), victimVariable+"=1")
	cmd.Stderr = os.Stderr
	_, err := cmd.StdinPipe()
	require.NoError(t, err)
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	var served ports
	require.NoError(t, json.NewDecoder(out).Decode(&served))
	victim.ports.Store(&served)
	return func() {
		require.NoError(t, cmd.Process.Kill())
		require.EqualError(t, cmd.Wait(), "signal: killed", "the victim had died by itself")
	}
}
