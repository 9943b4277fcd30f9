//go:build linux

package soak

// A session of plain verbs writes to the server's memory and reads the bytes back. It connects
// through the connecter, or on iWARP through the connection manager.
//
// It must survive packet loss on Soft-RoCE too, which takes two precautions:
//
//   - It sets the retry count to 7, which there means for ever, and keeps a deadline of its own.
//     A lower count runs out even while data gets through; retries_test.go shows why.
//   - It posts the read only when the write has completed. Otherwise the ACK of a repeated packet
//     of the write can arrive in the middle of the read's response, and Soft-RoCE then fails the
//     read (the quirk CutsReads).

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/connecter"
)

const (
	verbsAccess = sideway.RemoteRead | sideway.RemoteWrite
	// requestTimeout is how long one write or read may take.
	requestTimeout = 20 * time.Second
)

// verbsSide is one end of such a session.
type verbsSide struct {
	pd     *sideway.PD
	cq     *sideway.CQ
	mr     *sideway.MR
	qp     *sideway.QP
	remote sideway.RemoteBuffer
}

func newVerbsSide(dev *sideway.Device) (s *verbsSide, err error) {
	s = &verbsSide{}
	s.pd, err = dev.AllocPD()
	if err == nil {
		s.cq, err = dev.CQBuilder().Build()
	}
	if err == nil {
		s.mr, err = s.pd.AllocMR(2*largest, verbsAccess)
	}
	if err != nil {
		s.close()
	}
	return s, err
}

// close ignores errors, since what it fails to free shows in the round's counts.
func (s *verbsSide) close() {
	if s.pd != nil {
		_ = s.pd.Close()
	}
	if s.cq != nil {
		_ = s.cq.Close()
	}
}

// connect is the same for both ends of a connecter's connection.
func (s *verbsSide) connect(ctx context.Context, conn *connecter.Conn) error {
	reset, err := s.pd.QPBuilder().SendCQ(s.cq).RecvCQ(s.cq).BuildRC()
	if err != nil {
		return err
	}
	opts := sideway.ConnectOptions{Access: verbsAccess, Timeout: new(ackTimeout), RetryCount: new(qpstate.RetryCount(7))}
	rts, err := conn.ConnectRC(ctx, reset, connecter.Options{ConnectOptions: opts})
	if err != nil {
		return err
	}
	s.qp = rts.QP()
	s.remote, err = conn.SwapBuffers(ctx, s.mr.Remote())
	return err
}

func (s *verbsSide) qpConfig() cm.QPConfig { return cm.QPConfig{PD: s.pd, SendCQ: s.cq, RecvCQ: s.cq} }

// serveVerbs returns the address at which it serves until the context ends.
func serveVerbs(ctx context.Context, dev *sideway.Device, cmAddress string, running *sync.WaitGroup) (string, error) {
	if dev.Transport() == sideway.TransportIWARP {
		return serveVerbsByCM(ctx, dev, cmAddress, running)
	}
	listener, err := connecter.Config{}.Listen(ctx, "127.0.0.1:0")
	if err != nil {
		return "", err
	}
	running.Go(func() {
		defer listener.Close()
		_ = listener.Serve(ctx, func(ctx context.Context, conn *connecter.Conn) {
			side, err := newVerbsSide(dev)
			if err != nil {
				return
			}
			defer side.close()
			if side.connect(ctx, conn) == nil {
				_, _ = io.Copy(io.Discard, conn.NetConn()) // until the client hangs up
			}
		})
	})
	return listener.Addr().String(), nil
}

func serveVerbsByCM(ctx context.Context, dev *sideway.Device, address string, running *sync.WaitGroup) (string, error) {
	listener, err := cm.Config{Device: dev}.Listen(ctx, address)
	if err != nil {
		return "", err
	}
	running.Go(func() {
		defer listener.Close()
		for ctx.Err() == nil {
			id, err := listener.Next(ctx)
			if err == nil {
				running.Go(func() { _ = acceptVerbs(ctx, id) })
			}
		}
	})
	return listener.Addr().String(), nil
}

// acceptVerbs tells the dialer of its memory in the private data, and waits for the disconnect.
func acceptVerbs(ctx context.Context, id *cm.ID) error {
	side, err := newVerbsSide(id.Device())
	if err != nil {
		return errors.Join(err, id.Close())
	}
	defer side.close()
	defer id.Close()
	if _, err := id.CreateQP(side.qpConfig()); err != nil {
		return err
	}
	memory, err := side.mr.Remote().MarshalBinary()
	if err != nil {
		return err
	}
	if err := id.Accept(ctx, cm.Params{}.PrivateData(memory)); err != nil {
		return err
	}
	select {
	case <-id.Done():
	case <-ctx.Done():
	}
	return nil
}

func verbsSession(dialing context.Context, dev *sideway.Device, to ports, random *rand.Rand) (int, error) {
	side, err := newVerbsSide(dev)
	if err != nil {
		return 0, err
	}
	defer side.close()
	if dev.Transport() == sideway.TransportIWARP {
		from, err := testbed.Host(dev)
		if err != nil {
			return 0, err
		}
		id, err := cm.Config{Source: from.String(), QP: side.qpConfig()}.Dial(dialing, to.Verbs, cm.Params{})
		if err != nil {
			return 0, err
		}
		defer id.Close()
		side.qp = id.QP()
		if err := side.remote.UnmarshalBinary(id.Peer().PrivateData[:sideway.RemoteBufferSize]); err != nil {
			return 0, fmt.Errorf("%w: %w", errCorrupt, err)
		}
		return side.writeAndReadBack(id.Context(), random)
	}

	tcp, err := net.Dial("tcp", to.Verbs) // connecter.Dial would keep trying a dead server's port
	if err != nil {
		return 0, err
	}
	conn := connecter.Client(tcp, connecter.Config{})
	defer conn.Close()
	if err := side.connect(dialing, conn); err != nil {
		return 0, err
	}
	// A QP that retries for ever does not notice a dead server, but the TCP connection does.
	connected, hungUp := context.WithCancelCause(context.Background())
	go func() {
		_, _ = io.Copy(io.Discard, conn.NetConn())
		hungUp(io.ErrUnexpectedEOF)
	}()
	return side.writeAndReadBack(connected, random)
}

func (s *verbsSide) writeAndReadBack(ctx context.Context, random *rand.Rand) (verified int, err error) {
	defer func() { err = errors.Join(err, s.qp.Drain(context.Background())) }()
	batch := s.qp.Batch()
	for range random.IntN(30) {
		n := size(random)
		out, in := s.mr.Range(0, n), s.mr.Range(largest, n)
		fill(random, out.Bytes())
		batch.Write(1, out, s.remote)
		if err := s.postAndWait(ctx, batch); err != nil {
			return verified, err
		}
		batch.Read(2, in, s.remote)
		if err := s.postAndWait(ctx, batch); err != nil {
			return verified, err
		}
		if err := compare(out.Bytes(), in.Bytes()); err != nil {
			return verified, err
		}
		verified += n
	}
	return verified, nil
}

func (s *verbsSide) postAndWait(ctx context.Context, batch *sideway.Batch) error {
	if err := batch.Post(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	done := make([]sideway.Completion, 1)
	if _, err := s.cq.Wait(ctx, done); err != nil {
		return errors.Join(err, context.Cause(ctx))
	}
	return done[0].Err()
}
