package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

type server struct {
	table *sideway.MR

	mu         sync.Mutex
	used, keys int
}

func serve(ctx context.Context, dev *sideway.Device, address string, out, log io.Writer) error {
	// Every client may read the whole table, so they can share a PD, and it is registered once.
	pd, err := dev.AllocPD()
	if err != nil {
		return err
	}
	table, err := pd.AllocMR(tableSize, sideway.RemoteRead)
	if err != nil {
		return err
	}
	listener, err := endpoint.Config{PD: pd, MaxMessageSize: tableSize}.Listen(ctx, address)
	if err != nil {
		return err
	}
	var clients sync.WaitGroup
	defer clients.Wait()
	defer listener.Close()
	fmt.Fprintln(out, "listening on", listener.Addr())

	s := &server{table: table, used: indexSize}
	for {
		ep, err := listener.Next(ctx)
		switch {
		case err == nil:
		case ctx.Err() != nil:
			return nil // an interrupt is the way to stop the server
		case listener.Err() != nil:
			return err
		default:
			fmt.Fprintln(log, err) // only that request has failed
			continue
		}
		clients.Go(func() {
			defer ep.Close()
			if err := s.serveClient(ctx, ep); !errors.Is(err, io.EOF) && ctx.Err() == nil {
				fmt.Fprintf(log, "%v: %v\n", ep.RemoteAddr(), err)
			}
		})
	}
}

// serveClient tells a client where the table is, and answers each put with an error's text, or nothing.
func (s *server) serveClient(ctx context.Context, ep *endpoint.Endpoint) error {
	where, err := s.table.Remote().MarshalBinary()
	if err != nil {
		return err
	}
	if err := ep.Accept(ctx, where); err != nil {
		return err
	}
	for {
		entry, err := ep.RecvMessage(ctx)
		if err != nil {
			return err
		}
		var answer []byte
		if err := s.put(entry); err != nil {
			answer = []byte(err.Error())
		}
		if err := ep.Send(ctx, answer); err != nil {
			return err
		}
	}
}

func (s *server) put(entry []byte) error {
	key, _, err := parseEntry(entry)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	table := s.table.Bytes()
	local := reader(func(offset, length int) ([]byte, error) { return table[offset:][:length], nil })
	slot, _, err := local.find(key)
	isNew := errors.Is(err, errNotFound)
	switch {
	case err != nil && !isNew:
		return err
	case len(entry) > tableSize-s.used, isNew && s.keys == slots-1: // one slot stays empty, to end every search
		return errFull
	case isNew:
		s.keys++
	}
	// The entry comes first, so that a client that sees the slot finds it there.
	copy(table[s.used:], entry)
	binary.BigEndian.PutUint64(table[slot:], uint64(s.used)<<32|uint64(len(entry)))
	s.used += len(entry)
	return nil
}
