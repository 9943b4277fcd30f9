//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/endpoint"
	"github.com/rdma/rdma/sideway/rsocket"
)

// A session connects, moves random data there and back, and closes. It returns how many
// bytes came back right. The context may end its connecting, and nothing later.
type session func(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (int, error)

var sessions = map[string]session{"stream": streamSession, "endpoint": endpointSession, "verbs": verbsSession, "transfer": transferSession}

// largest is the most that one transfer moves.
const largest = 256 << 10

var (
	errCorrupt = errors.New("WRONG DATA")
	// Plain verbs have few retries, and under loss Soft-RoCE now and then runs out of them, or fails a read.
	errGivenUp = errors.New("the device gave a request up")
)

func isCorruption(err error) bool { return errors.Is(err, errCorrupt) }

func compare(want, got []byte) error {
	if !bytes.Equal(want, got) {
		return fmt.Errorf("%w: the %d bytes that came back are not the %d that were sent", errCorrupt, len(got), len(want))
	}
	return nil
}

// size is as often tiny as it is large.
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
		want = want[:min(len(got), len(want))] // a broken stream may be short, but never an ended one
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
			if err = ep.Write(ctx, want, scratch); err == nil {
				err = ep.Read(ctx, got, scratch)
			}
		} else if err = ep.Send(ctx, want); err == nil {
			got, err = ep.RecvMessage(ctx)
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

func verbsSession(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (verified int, err error) {
	ctx := context.Background()
	tcp, err := net.Dial("tcp", to.Verbs) // connecter.Dial would go on knocking at a dead server's port
	if err != nil {
		return 0, err
	}
	conn := connecter.Client(tcp, connecter.Config{})
	defer conn.Close()
	side, err := connectVerbs(dialing, dev, conn)
	if err != nil {
		return 0, err
	}
	defer side.close()
	batch, done := side.qp.Batch(), make([]sideway.Completion, 1)
	for range random.IntN(30) {
		n := size(random)
		out, in := side.mr.Range(0, n), side.mr.Range(largest, n)
		fill(random, out.Bytes())
		batch.Write(1, out, side.remote).Unsignaled()
		batch.Read(2, in, side.remote)
		if err := batch.Post(); err != nil {
			return verified, err
		}
		if _, err := side.cq.Wait(ctx, done); err != nil {
			return verified, err
		}
		if err := done[0].Err(); err != nil {
			status := done[0].Status()
			if status == sideway.StatusRetryExceeded || status == sideway.StatusBadResponse {
				err = fmt.Errorf("%w: %w", errGivenUp, err)
			}
			return verified, errors.Join(err, side.qp.Drain(ctx))
		}
		if err := compare(out.Bytes(), in.Bytes()); err != nil {
			return verified, err
		}
		verified += n
	}
	return verified, side.qp.Drain(ctx)
}

type verbsSide struct {
	pd     *sideway.PD
	cq     *sideway.CQ
	mr     *sideway.MR
	qp     sideway.RCRTS
	remote sideway.RemoteBuffer
}

func connectVerbs(ctx context.Context, dev *sideway.Device, conn *connecter.Conn) (_ *verbsSide, err error) {
	const rights = sideway.RemoteRead | sideway.RemoteWrite
	s := &verbsSide{}
	defer func() {
		if err != nil {
			s.close()
		}
	}()
	if s.pd, err = dev.AllocPD(); err != nil {
		return nil, err
	}
	if s.cq, err = dev.CQBuilder().Build(); err != nil {
		return nil, err
	}
	if s.mr, err = s.pd.AllocMR(2*largest, rights); err != nil {
		return nil, err
	}
	reset, err := s.pd.QPBuilder().SendCQ(s.cq).RecvCQ(s.cq).BuildRC()
	if err != nil {
		return nil, err
	}
	opts := connecter.Options{ConnectOptions: sideway.ConnectOptions{Access: rights, Timeout: new(ackTimeout)}}
	if s.qp, err = conn.ConnectRC(ctx, reset, opts); err != nil {
		return nil, err
	}
	s.remote, err = conn.SwapBuffers(ctx, s.mr.Remote())
	return s, err
}

// close leaves its errors to the count of what is still held.
func (s *verbsSide) close() {
	if s.pd != nil {
		_ = s.pd.Close()
	}
	if s.cq != nil {
		_ = s.cq.Close()
	}
}
