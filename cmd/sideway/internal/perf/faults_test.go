package perf

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// against runs a server, whose client is play.
func against(t *testing.T, s Side, play func(c *control)) error {
	near, far := net.Pipe()
	var playing sync.WaitGroup
	defer playing.Wait()
	playing.Go(func() {
		defer near.Close()
		play(&control{conn: near, peer: "server", timeout: time.Minute})
	})
	return s.Serve(bounded(t), far)
}

func TestAStrangerGetsAClearError(t *testing.T) {
	frame := func(body string) string {
		return string(binary.LittleEndian.AppendUint64(nil, uint64(len(body)))) + body
	}
	for sent, want := range map[string]string{
		"GET / HTTP/1.1\r\n\r\n":               "does not speak",
		"6.06\x00\x00\x00\x00\x00\x00\x00\x00": "not perftest",
		frame("[1]"):                           "does not speak",
		frame(`{"protocol":"sideway perf 0"}`): "does not speak",
		frame(`{"plan":{"test":"nap"}}`):       "unknown test",
		frame(`{"error":"a\u001b[2Jb"}`):       "the client failed: a [2Jb",
		"":                                     "silent for 1s",
	} {
		s := side(t)
		if sent == "" {
			s.Timeout = time.Second
		}
		err := against(t, s, func(c *control) {
			var writing sync.WaitGroup
			defer writing.Wait()
			writing.Go(func() { _, _ = io.WriteString(c.conn, sent) })
			_, _ = io.Copy(io.Discard, c.conn)
		})
		require.ErrorContains(t, err, want, "%q", sent)
	}
	require.ErrorContains(t, against(t, side(t), func(*control) {}), "hung up")
}

func TestAPeersPlanIsChecked(t *testing.T) {
	s := side(t)
	for want, change := range map[string]func(*message){
		"size (-s) is -1":        func(m *message) { m.Plan.Sizes = []int{-1} },
		"number of sizes":        func(m *message) { m.Plan.Sizes = nil },
		"need over 2 GiB":        func(m *message) { m.Plan.Sizes, m.Plan.QPs = []int{1 << 30}, 3 },
		"QPs (-q) is 0":          func(m *message) { m.Plan.QPs = 0 },
		"hold over":              func(m *message) { m.Plan.Sizes, m.Plan.QPs, m.Plan.TxDepth = []int{1}, 1000, 65536 },
		"post list (-l) is 0":    func(m *message) { m.Plan.PostList = 0 },
		"either a count":         func(m *message) { m.Plan.Iterations = 0 },
		"does not run on UD":     func(m *message) { m.Plan.Transport = qpstate.UD },
		"service level":          func(m *message) { m.Plan.ServiceLevel = 16 },
		"only one side is on":    func(m *message) { m.Soft = !m.Soft },
		"on an iWARP device":     func(m *message) { m.IWARP = !m.IWARP },
		"does not speak \"sidew": func(m *message) { m.Plan = nil },
	} {
		hello := message{Protocol: protocol, Soft: s.session(nil, true).soft(), IWARP: s.session(nil, true).onIWARP(), Host: must(os.Hostname()), Plan: new(planOf("write_bw", nil))}
		change(&hello)
		var told error
		err := against(t, s, func(c *control) {
			for told == nil {
				_, told = c.step(t.Context(), func(context.Context, *peerMessage) (message, error) { return hello, nil })
			}
		})
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, told, want)
	}
}

func TestTheSoftwareDeviceStaysOnItsMachine(t *testing.T) {
	err := new(session).checkPeer(message{Soft: true, Host: "here"}, message{Protocol: protocol, Soft: true, Host: "there", Plan: new(Plan)})
	require.ErrorContains(t, err, "never leaves its machine")
}

func TestCancelEndsBothSidesWithItsCause(t *testing.T) {
	enough := errors.New("enough")
	for _, test := range []string{"send_bw", "write_lat", "stream_bw", "endpoint_lat"} {
		t.Run(test, func(t *testing.T) {
			t.Parallel()
			ctx, cancel := context.WithCancelCause(bounded(t))
			defer cancel(nil)
			client, server := side(t), side(t)
			client.Events, server.Events = test != "write_lat", test != "write_lat"
			client.Progress = func(Progress) { cancel(enough) }
			near, far := net.Pipe()
			served := make(chan error)
			go func() { served <- server.Serve(t.Context(), far) }()
			plan := planOf(test, func(p *Plan) { p.Sizes, p.Iterations = []int{64}, maxIterations })
			require.ErrorIs(t, client.Run(ctx, near, plan), enough)
			require.ErrorContains(t, <-served, "enough")
		})
	}
}

func TestADeadPathIsNoHang(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	for transport, want := range map[qpstate.Transport]string{qpstate.RC: "retry counter exceeded", qpstate.UD: "nothing has completed"} {
		t.Run(transport.String(), func(t *testing.T) {
			t.Parallel()
			near, far := sidewaytest.NewDevice(t, sidewaytest.Shape{}), sidewaytest.NewDevice(t, sidewaytest.Shape{})
			far.SetSilent(true)
			client := Side{Device: near.Device, Events: true, Timeout: 1500 * time.Millisecond}
			client.Options.Timeout = new(qpstate.Timeout(8))
			clientErr, serverErr := pair(t, client, Side{Device: far.Device, Events: true}, planOf("send_lat", func(p *Plan) { p.Transport = transport }))
			require.ErrorContains(t, clientErr, want)
			require.ErrorContains(t, serverErr, want)
		})
	}
}

// corrupted changes one byte that arrived, as a faulty device would.
type corrupted struct{ workload }

func (s corrupted) verify(ctx context.Context, sent roundCounts) error {
	switch w := s.workload.(type) {
	case *verbsTest:
		w.slots[0].Bytes()[1]++
	case *transferTest:
		w.region.Bytes()[w.place(2)+1]++
	case *connectionTest:
		if w.in != nil {
			w.in[1]++
		}
	}
	return s.workload.verify(ctx, sent)
}

func TestWrongDataFailsBothSides(t *testing.T) {
	for _, test := range Tests() {
		t.Run(test.String(), func(t *testing.T) {
			needs(t, planOf(test.String(), nil))
			s, ctx := side(t), bounded(t)
			near, far := net.Pipe()
			failures := make(chan error, 2)
			for _, r := range []*session{s.session(near, true), s.session(far, false)} {
				go func() {
					r.plan, r.port, r.inProcess = planOf(test.String(), nil), must(r.choosePort()), true
					r.plan.CM = r.onIWARP()
					w := r.workload(8)
					err := r.setUp(ctx, w)
					if err == nil {
						_, err = r.round(ctx, corrupted{w}, 1, r.newMeter(8, 3, 0))
					}
					_ = w.Close()
					failures <- err
				}()
			}
			require.ErrorContains(t, <-failures, "wrong data arrived")
			require.ErrorContains(t, <-failures, "wrong data arrived")
		})
	}
}
