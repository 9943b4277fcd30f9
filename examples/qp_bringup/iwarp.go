package main

import (
	"cmp"
	"context"
	"net/netip"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// connectThroughCM connects two queue pairs over the device's own IP address, and calls use with
// them. This is the only way on iWARP, where the device moves a QP to RTS once TCP has connected.
func connectThroughCM(ctx context.Context, dev *sideway.Device, qps sideway.QPBuilder, use func(sender, receiver sideway.RCRTS) error) error {
	port, err := activePort(dev)
	if err != nil {
		return err
	}
	addr, err := cm.PortAddr(dev, port.Num)
	if err != nil {
		return err
	}
	cfg := cm.Config{Device: dev}
	listener, err := cfg.Listen(ctx, netip.AddrPortFrom(addr, 0).String())
	if err != nil {
		return err
	}
	defer listener.Close()
	say("listening", "on %v, since iWARP connects only through the connection manager", listener.Addr())

	client, err := cfg.Resolve(ctx, listener.Addr().String())
	if err != nil {
		return err
	}
	defer client.Close()
	if err := attachNewQP(client, qps); err != nil {
		return err
	}
	connected := make(chan error, 1)
	go func() { connected <- client.Connect(ctx, cm.Params{}) }()

	server, err := listener.Next(ctx)
	if err != nil {
		return cmp.Or(client.Err(), err) // the client's failure is why no request came
	}
	defer server.Close()
	if err := attachNewQP(server, qps); err != nil {
		return err
	}
	if err := server.Accept(ctx, cm.Params{}); err != nil {
		return err
	}
	if err := <-connected; err != nil {
		return err
	}
	say("to RTS", "by the device, connected from %v to %v", client.LocalAddr(), client.RemoteAddr())

	sender, err := sideway.As[sideway.RCRTS](client.QP())
	if err != nil {
		return err
	}
	receiver, err := sideway.As[sideway.RCRTS](server.QP())
	if err != nil {
		return err
	}
	return use(sender, receiver)
}

// attachNewQP gives the id a queue pair, which the id moves from then on.
func attachNewQP(id *cm.ID, qps sideway.QPBuilder) error {
	reset, err := build(qps)
	if err != nil {
		return err
	}
	if err := id.AttachQP(reset.QP()); err != nil {
		return err
	}
	say("to INIT", "by the connection manager")
	return nil
}
