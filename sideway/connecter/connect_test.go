package connecter_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestQueuePairsOfEveryTransportShareOneConnectionAndOutliveIt(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	for name, pair := range map[string]func() (net.Conn, net.Conn){
		"TCP":             func() (net.Conn, net.Conn) { return tcpPair(t) },
		"unbuffered pipe": net.Pipe,
	} {
		t.Run(name, func(t *testing.T) {
			x, y := pair()
			server, client := connecter.Server(x, calm), connecter.Client(y, calm)
			var pairs [][2]*end
			for _, transport := range append(transports, qpstate.RC) {
				a, b := newEnds(t, transport)
				join(t, server, client, a, b)
				pairs = append(pairs, [2]*end{a, b})
			}
			require.NoError(t, errors.Join(server.Close(), client.Close(), client.Close()))
			for _, p := range pairs {
				requireTalk(t, p[0], p[1])
				require.Equal(t, p[0].link.Local, p[1].link.Remote)
				require.Equal(t, p[1].link.Local, p[0].link.Remote)
				require.False(t, p[0].link.Plain || p[1].link.Plain)
			}
		})
	}
}

func TestTypedHandlesComeBackInRTS(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	ctx := patient(t)
	for transport, typed := range map[qpstate.Transport]func(*connecter.Conn, *end){
		qpstate.RC: func(c *connecter.Conn, e *end) {
			e.qp = must(c.ConnectRC(ctx, must(e.builder.BuildRC()), e.opts)).QP()
		},
		qpstate.UC: func(c *connecter.Conn, e *end) {
			e.qp = must(c.ConnectUC(ctx, must(e.builder.BuildUC()), e.opts)).QP()
		},
		qpstate.UD: func(c *connecter.Conn, e *end) {
			qp, to, err := c.ConnectUD(ctx, must(e.builder.BuildUD()), e.opts)
			e.qp, e.link.Destination, e.err = qp.QP(), to, err
		},
	} {
		server, client := connPair(t)
		a, b := newEnds(t, transport)
		wait := beside(func() error { return a.connect(ctx, server) })
		typed(client, b)
		require.NoError(t, wait())
		requireTalk(t, a, b)
	}
}

// UC and UD never send again, and RC is told not to, so an early message would be lost.
func TestNeitherSideReturnsBeforeTheOtherHasPostedItsReceives(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		for _, slowListens := range []bool{true, false} {
			fast, slow := newEnds(t, transport)
			fastConn, slowConn := connPair(t)
			if slowListens {
				fastConn, slowConn = slowConn, fastConn
			}
			fast.opts.RNRRetry = new(qpstate.RNRRetry(0))
			returned := make(chan struct{})
			slow.opts.BeforeReady = func(qp *sideway.QP) error {
				select {
				case <-returned:
					return errors.New("the peer has returned already")
				case <-time.After(20 * time.Millisecond):
					return slow.postReceive(qp)
				}
			}
			ctx := patient(t)
			wait := beside(func() error { return slow.connect(ctx, slowConn) })
			require.NoError(t, fast.connect(ctx, fastConn))
			close(returned)
			fast.say(t, "at once")
			require.NoError(t, wait())
			slow.hear(t, "at once")
		}
	})
}

func TestReceivesPostedInINITStayPosted(t *testing.T) {
	a, b := newEnds(t, qpstate.RC)
	for _, e := range []*end{a, b} {
		must(e.qp.Prepare(sideway.ConnectOptions{}))
		require.NoError(t, e.postReceive(e.qp))
		e.opts.BeforeReady = nil
	}
	meet(t, a, b)
	requireTalk(t, a, b)
}

func TestSidesAgreeOnTheSmallerMTUAndReadDepth(t *testing.T) {
	a, b := newEnds(t, qpstate.RC)
	a.opts.MTU, b.opts.ReadDepth, b.opts.PSN = mtu.MTU512, 4, new(qpstate.PSN(0xabcdef))
	meet(t, a, b)
	for _, e := range []*end{a, b} {
		attrs := must(e.qp.Query())
		require.Equal(t, mtu.MTU512, attrs.PathMTU)
		require.Equal(t, mtu.MTU512, e.link.MTU())
		require.EqualValues(t, 4, attrs.MaxReadAtomic)
		require.EqualValues(t, 4, attrs.MaxDestReadAtomic)
	}
	require.EqualValues(t, 0xabcdef, must(a.qp.Query()).RQPSN)
	requireTalk(t, a, b)
}

func TestTrafficClassFlowLabelAndServiceLevelApply(t *testing.T) {
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		a, b := newEnds(t, transport)
		a.opts.TrafficClass, a.opts.FlowLabel, a.opts.ServiceLevel, a.opts.QKey = 104, 0x12345, 3, 77
		b.opts.TrafficClass, b.opts.FlowLabel, b.opts.ServiceLevel, b.opts.QKey = 96, 0x54321, 5, 88
		meet(t, a, b)
		requireTalk(t, a, b)
		for _, e := range []*end{a, b} {
			var path ah.Address
			if transport == qpstate.UD {
				path = e.link.Destination.AH.Address()
			} else {
				path = must(e.qp.Query()).AddressVector
			}
			require.Equal(t, e.opts.TrafficClass, path.TrafficClass)
			require.Equal(t, e.opts.FlowLabel, path.FlowLabel)
			// Soft-RoCE keeps no service level in a QP.
			if transport == qpstate.UD || !strings.HasPrefix(e.pd.Device().Name(), "rxe") {
				require.Equal(t, e.opts.ServiceLevel, path.ServiceLevel)
			}
		}
	})
}

func TestOneUDQueuePairServesManyPeers(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	dev, ctx := sidewaytest.Open(t), patient(t)
	hub := newEnd(dev, qpstate.UD)
	must(hub.qp.Prepare(sideway.ConnectOptions{QKey: 42}))
	for i := range 4 {
		ours, theirs := connPair(t)
		if i%2 == 1 {
			ours, theirs = theirs, ours
		}
		peer := newEnd(dev, qpstate.UD)
		require.NoError(t, hub.postReceive(hub.qp))
		wait := beside(func() error { return peer.connect(ctx, theirs) })
		hub.link = must(ours.Introduce(ctx, hub.qp))
		require.NoError(t, wait())
		requireTalk(t, hub, peer)

		theirs.Abort(errors.New("no more"))
		requireTold(t, errOf(ours.Introduce(ctx, hub.qp)), "no more")
		requireState(t, qpstate.RTS, hub)
	}
}

//sidewayvet:ignore badattribute The test wants the refusal.
func TestAFailureOnEitherSideReachesTheOtherAndBothCanTryAgain(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.QPReuse)
	for words, spoil := range map[string]func(*end){
		"no room for you": func(e *end) { e.opts.BeforeReady = func(*sideway.QP) error { return errors.New("no room for you") } },
		"port 9":          func(e *end) { e.opts.Port = 9 },
		"ServiceLevel 99": func(e *end) { e.opts.ServiceLevel = 99 },
	} {
		t.Run(words, func(t *testing.T) {
			eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
				a, b := newEnds(t, transport)
				for _, roles := range [][2]*end{{a, b}, {b, a}} {
					good := roles[0].opts
					spoil(roles[0])
					meet(t, a, b)
					requireWords(t, roles[0].err, words)
					requireTold(t, roles[1].err, words)
					requireState(t, qpstate.Reset, a, b)
					roles[0].opts = good
				}
				meet(t, a, b)
				requireTalk(t, a, b)
			})
		})
	}
}

func TestADriverErrorKeepsItsErrnoHereAndItsWordsThere(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	a, b := newEnd(dev.Device, qpstate.UD), newEnd(sidewaytest.NewDevice(t, sidewaytest.Shape{}).Device, qpstate.UD)
	sidewaytest.CheckLeaks(t, b.pd.Device()) // b's address handle
	dev.FailNext(sidewaytest.CreateAH, syscall.ETIMEDOUT)
	meet(t, a, b)
	require.ErrorIs(t, a.err, syscall.ETIMEDOUT)
	requireTold(t, b.err, "timed out")
}

func TestDifferentTransportsAreRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	dev := sidewaytest.Open(t)
	a, b := newEnd(dev, qpstate.RC), newEnd(dev, qpstate.UD)
	meet(t, a, b)
	requireTold(t, a.err, "RC", "UD", "same transport")
	requireWords(t, b.err, "RC", "UD", "same transport")
}

func TestAQueuePairInUseIsRefusedAndLeftAlone(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	eachTransport(t, func(t *testing.T, transport qpstate.Transport) {
		a, b := newEnds(t, transport)
		meet(t, a, b)
		server, _ := connPair(t)
		requireWords(t, errOf(server.Connect(patient(t), a.qp, a.opts)), "is in RTS", "RESET")
		requireTalk(t, a, b)
	})
}

func TestMisuseGetsAnErrorAndNoPanic(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	ctx := patient(t)
	rc, _ := newEnds(t, qpstate.RC)
	ud, _ := newEnds(t, qpstate.UD)
	next := qpstate.NewQueuePairAttribute()
	require.NoError(t, ud.qp.Modify(next.State(qpstate.Init).Port(1).PKeyIndex(0).QKey(1)))
	require.NoError(t, ud.qp.Modify(next.State(qpstate.RTR)))
	require.NoError(t, ud.qp.Modify(next.State(qpstate.RTS).SQPSN(0)))
	fresh := func() *connecter.Conn {
		server, _ := connPair(t)
		return server
	}
	require.Error(t, errOf(fresh().Connect(ctx, nil, connecter.Options{})))
	require.Error(t, errOf(fresh().ConnectRC(ctx, sideway.RCReset{}, connecter.Options{})))
	requireWords(t, errOf(fresh().Introduce(ctx, rc.qp)), "takes UD in RTS")
	requireWords(t, errOf(fresh().Introduce(ctx, ud.qp)), "call Prepare first")
	require.NoError(t, (*connecter.Listener)(nil).Close())
	requireWords(t, fresh().SendBuffer(ctx, rc.mr.Remote().Range(1, memorySize)), "outside the buffer")
	for _, c := range []*connecter.Conn{nil, {}, connecter.Client(nil, calm)} {
		requireWords(t, errOf(c.RecvBuffer(ctx)), "no connection")
		c.Abort(nil)
	}

	server, client := connPair(t)
	rc.opts.BeforeReady = func(*sideway.QP) error { return errOf(server.RecvBuffer(ctx)) }
	join(t, server, client, rc, newEnd(rc.pd.Device(), qpstate.RC))
	requireWords(t, rc.err, "one at a time")
	requireWords(t, errOf(server.RecvBuffer(ctx)), "an earlier failure closed the connection", "one at a time")

	x, y := tcpPair(t)
	a, b := newEnds(t, qpstate.RC)
	join(t, connecter.Server(x, calm), connecter.Server(y, calm), a, b)
	requireWords(t, a.err, "one side must be the Server")
}

func TestBuffersCrossAndTheirKeysWork(t *testing.T) {
	x, y := net.Pipe()
	server, client := connecter.Server(x, calm), connecter.Client(y, calm)
	a, b := newEnds(t, qpstate.RC)
	join(t, server, client, a, b)
	ctx := patient(t)
	var ofB sideway.RemoteBuffer
	wait := beside(func() (err error) {
		if ofB, err = server.SwapBuffers(ctx, a.mr.Remote()); err != nil {
			return err
		}
		return server.SendBuffer(ctx, a.mr.Remote().Range(board, 5))
	})
	require.Equal(t, a.mr.Remote(), must(client.SwapBuffers(ctx, b.mr.Remote())))
	part := must(client.RecvBuffer(ctx))
	require.NoError(t, wait())
	require.Equal(t, b.mr.Remote(), ofB)
	b.post(t, func(batch *sideway.Batch) { batch.Write(1, b.stage("hello"), part) })
	require.Equal(t, "hello", string(a.mr.Bytes()[board:][:5]))
}

// childVariable holds the address that the test binary dials when it is the second process.
const childVariable = "CONNECTER_TEST_LISTENER"

func TestTwoProcesses(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	ctx := patient(t)
	var c *connecter.Conn
	if address := os.Getenv(childVariable); address != "" {
		c = must(calm.Dial(ctx, address))
	} else {
		l := listen(t, calm)
		child := exec.CommandContext(ctx, must(os.Executable()), "-test.run=^TestTwoProcesses$")
		child.Env = append(os.Environ(), childVariable+"="+l.Addr().String(), "GORACE=atexit_sleep_ms=0")
		wait := beside(func() error {
			if out, err := child.CombinedOutput(); err != nil {
				return fmt.Errorf("%w: %s", err, out)
			}
			return nil
		})
		defer func() { require.NoError(t, wait()) }()
		c = must(l.Accept(ctx))
	}
	defer c.Close()

	dev := sidewaytest.Open(t)
	for _, transport := range transports {
		e := newEnd(dev, transport)
		copy(e.mr.Bytes()[board:], fmt.Sprintf("%08x", e.qp.Num()))
		require.NoError(t, e.connect(ctx, c))
		e.say(t, "across")
		e.hear(t, "across")
		remote := must(c.SwapBuffers(ctx, e.mr.Remote().Range(board, 8)))
		if transport == qpstate.RC {
			into := e.mr.Range(inbox, 8)
			e.post(t, func(b *sideway.Batch) { b.Read(3, into, remote) })
			require.Equal(t, fmt.Sprintf("%08x", e.link.Remote.QPNum), string(into.Bytes()))
		}
	}
}

// On a NIC each modify is a command to the firmware.
func TestAQueuePairComesUpInThreeModifies(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	for _, transport := range transports {
		dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
		a, b := newEnd(dev.Device, transport), newEnd(dev.Device, transport)
		meet(t, a, b)
		require.NoError(t, errors.Join(a.err, b.err))
		require.Equal(t, 2*3, dev.Calls(sidewaytest.ModifyQP), transport)
	}
}

// afterWrite runs f when the first frame has been sent.
type afterWrite struct {
	net.Conn
	f func()
}

func (c afterWrite) Write(p []byte) (int, error) {
	defer c.f()
	return c.Conn.Write(p)
}

func TestAnOfferedGIDMayChangeItsSlot(t *testing.T) {
	table := func(slot int) gid.Table {
		return gid.Table{{GID: gid.MustParse("10.9.0.1"), Type: gid.RoCEv2}, {Index: slot, GID: gid.MustParse("fd00::1"), Type: gid.RoCEv2}}
	}
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{GIDs: table(1)}}})
	accepted, dialed := tcpPair(t)
	move := sync.OnceFunc(func() { must(0, dev.SetGIDs(1, table(5))) })
	other := sidewaytest.NewDevice(t, sidewaytest.Shape{Ports: []sidewaytest.Port{{GIDs: gid.Table{{GID: gid.MustParse("fd00::2"), Type: gid.RoCEv2}}}}})
	a, b := newEnd(dev.Device, qpstate.RC), newEnd(other.Device, qpstate.RC)
	join(t, connecter.Server(afterWrite{accepted, move}, calm), connecter.Client(dialed, calm), a, b)
	require.NoError(t, errors.Join(a.err, b.err))
	requireTalk(t, a, b)
}

func TestAnE810ConnectsWithoutAReset(t *testing.T) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.E810})
	a, b := newEnd(dev.Device, qpstate.UD), newEnd(dev.Device, qpstate.UD)
	b.opts.GIDFilters = []gid.Filter{gid.InSubnet(netip.MustParsePrefix("fe80::/10"))} // which is not the listener's best
	meet(t, a, b)
	require.NoError(t, errors.Join(a.err, b.err))
	require.Equal(t, 2*3, dev.Calls(sidewaytest.ModifyQP))
	requireTalk(t, a, b)

	a, b = newEnd(dev.Device, qpstate.RC), newEnd(dev.Device, qpstate.RC)
	server, client := connPair(t)
	client.Abort(errors.New("not yet"))
	require.Error(t, a.connect(patient(t), server))
	meet(t, a, b)
	require.NoError(t, errors.Join(a.err, b.err))
	requireTalk(t, a, b)
}

func TestIWARPIsRefusedWithoutWaitingForThePeer(t *testing.T) {
	dev := sidewaytest.Open(t)
	if dev.Transport() != sideway.TransportIWARP {
		dev = sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP}).Device
	}
	bothRoles(t, func(t *testing.T, c *connecter.Conn, silent net.Conn, _ bool) {
		ctx := patient(t)
		e := newEnd(dev, qpstate.RC)
		require.ErrorIs(t, e.connect(ctx, c), errors.ErrUnsupported)
		require.NoError(t, ctx.Err())
		requireWords(t, e.err, "connects only through the connection manager", "use package cm")
		require.Contains(t, readRaw(silent), "iWARP")
		requireState(t, qpstate.Reset, e)
	})
}
