//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"

	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
)

// A session connects, moves random data there and back, and closes. It returns how many
// bytes came back right. The context may end its connecting, and nothing later.
type session func(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (int, error)

var sessions = map[string]session{"stream": streamSession, "endpoint": endpointSession, "verbs": verbsSession, "transfer": transferSession}

// largest is the most that one transfer moves.
const largest = 256 << 10

var errCorrupt = errors.New("WRONG DATA")

func isCorruption(err error) bool { return errors.Is(err, errCorrupt) }

func compare(want, got []byte) error {
	if !bytes.Equal(want, got) {
		return fmt.Errorf("%w: the %d bytes that came back are not the %d that were sent", errCorrupt, len(got), len(want))
	}
	return nil
}

// size returns a random size up to largest, with each order of magnitude equally likely.
func size(random *rand.Rand) int { return random.IntN(largest>>random.IntN(18) + 1) }

func fill(random *rand.Rand, p []byte) []byte {
	var key [32]byte
	for i := range key {
		key[i] = byte(random.Uint32())
	}
	_, _ = rand.NewChaCha8(key).Read(p) // never fails
	return p
}

func streamSession(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (int, error) {
	from, err := testbed.Host(dev)
	if err != nil {
		return 0, err
	}
	conn, err := rsocket.Config{Device: dev, Source: from.String(), AckTimeout: ackTimeout}.Dial(dialing, to.Stream)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	var (
		chunks [][]byte
		writer errgroup.Group
	)
	for range random.IntN(30) {
		chunks = append(chunks, fill(random, make([]byte, size(random))))
	}
	writer.Go(func() error {
		for _, chunk := range chunks {
			if _, err := conn.Write(chunk); err != nil {
				return err
			}
		}
		return conn.CloseWrite()
	})
	want := bytes.Join(chunks, nil)
	got, err := io.ReadAll(conn)
	if err != nil {
		want = want[:min(len(got), len(want))] // a stream may be short only if it has broken
	}
	return len(got), errors.Join(compare(want, got), err, writer.Wait(), conn.Close())
}

func endpointSession(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (verified int, err error) {
	ctx := context.Background()
	from, err := testbed.Host(dev)
	if err != nil {
		return 0, err
	}
	ep, err := endpoint.Config{Device: dev, Source: from.String(), AckTimeout: ackTimeout}.Dial(dialing, to.Endpoint, nil)
	if err != nil {
		return 0, err
	}
	defer ep.Close()
	greeting, err := ep.RecvMessage(ctx)
	if err != nil {
		return 0, err
	}
	var scratch sideway.RemoteBuffer
	if err := scratch.UnmarshalBinary(greeting); err != nil {
		return 0, fmt.Errorf("%w: %w", errCorrupt, err)
	}
	for range random.IntN(30) {
		want := fill(random, make([]byte, size(random)))
		got := make([]byte, len(want))
		if random.IntN(3) == 0 {
			err = ep.Write(ctx, want, scratch)
			if err == nil {
				err = ep.Read(ctx, got, scratch)
			}
		} else {
			err = ep.Send(ctx, want)
			if err == nil {
				got, err = ep.RecvMessage(ctx)
			}
		}
		if err == nil {
			err = compare(want, got)
		}
		if err != nil {
			return verified, err
		}
		verified += len(want)
	}
	return verified, ep.Close()
}
