package connecter_test

import (
	"context"
	"errors"
	"net"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestBadClientsNeitherDelayGoodOnesNorStopTheListener(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	dev, ctx := sidewaytest.Open(t), patient(t)
	l := listen(t, connecter.Config{Timeout: -1}) // so a silent client would block for ever
	const good, silent = 8, 3
	served := make(chan *end, good+silent+1)
	wait := beside(func() error {
		return l.Serve(ctx, func(ctx context.Context, c *connecter.Conn) {
			e := newEnd(dev, qpstate.RC)
			_ = e.connect(ctx, c)
			served <- e
		})
	})
	var raw net.Conn
	for range silent + 1 {
		raw = must(net.Dial("tcp", l.Addr().String()))
		defer raw.Close()
		readRaw(raw)
	}
	writeRaw(raw, "junk")
	require.ErrorIs(t, (<-served).err, connecter.ErrProtocol)

	clients := map[qpstate.QPNum]*end{}
	var group errgroup.Group
	for range good {
		e := newEnd(dev, qpstate.RC)
		clients[e.qp.Num()] = e
		group.Go(func() error {
			c := must(calm.Dial(ctx, l.Addr().String()))
			defer c.Close()
			return e.connect(ctx, c)
		})
	}
	require.NoError(t, group.Wait())
	for range good {
		e := <-served
		requireTalk(t, e, clients[e.link.Remote.QPNum])
	}

	require.NoError(t, l.Close())
	require.ErrorIs(t, wait(), net.ErrClosed)
	require.Len(t, served, silent, "Serve waits for its handlers")
	require.ErrorIs(t, (<-served).err, context.Canceled)
}

// failing is a listener whose first Accepts fail.
type failing struct {
	net.Listener
	errs []error
}

func (f *failing) Accept() (net.Conn, error) {
	if len(f.errs) == 0 {
		return f.Listener.Accept()
	}
	err := f.errs[0]
	f.errs = f.errs[1:]
	return nil, err
}

func TestTheListenerOutlastsALackOfDescriptorsAndReportsWorse(t *testing.T) {
	ctx := patient(t)
	full := &net.OpError{Op: "accept", Err: os.NewSyscallError("accept", syscall.EMFILE)}
	l := connecter.NewListener(&failing{must(net.Listen("tcp", loopback)), []error{full, full}}, calm)
	defer l.Close()
	defer must(calm.Dial(ctx, l.Addr().String())).Close()
	require.NoError(t, must(l.Accept(ctx)).Close())

	worse := errors.New("broken for good")
	broken := connecter.NewListener(&failing{must(net.Listen("tcp", loopback)), []error{worse}}, calm)
	defer broken.Close()
	require.ErrorIs(t, errOf(broken.Accept(ctx)), worse)
}

func TestACancelledAcceptLosesNoClient(t *testing.T) {
	l := listen(t, calm)
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	require.ErrorIs(t, errOf(l.Accept(brief)), context.DeadlineExceeded)
	defer must(calm.Dial(patient(t), l.Addr().String())).Close()
	require.ErrorIs(t, errOf(l.Accept(brief)), context.DeadlineExceeded)
	require.NoError(t, must(l.Accept(patient(t))).Close())
}

func TestAddressesAreReadAsPeopleTypeThem(t *testing.T) {
	l := listen(t, calm)
	port := strconv.Itoa(l.Addr().(*net.TCPAddr).Port)
	for _, address := range []string{" 127.0.0.1:" + port + "\n", "[::ffff:127.0.0.1]:" + port} {
		require.NoError(t, must(calm.Dial(patient(t), address)).Close())
	}
	for address, words := range map[string]string{
		"127.0.0.1:99999":         "invalid port",
		"127.0.0.1:0":             "port 0",
		"127.0.0.1:1:2":           "write host:port",
		strings.Repeat("a", 5000): "4096",
	} {
		ctx := patient(t)
		requireWords(t, errOf(calm.Dial(ctx, address)), "cannot dial", words)
		require.NoError(t, ctx.Err(), "a wrong address is not tried again")
	}
	requireWords(t, errOf(calm.Listen(t.Context(), l.Addr().String())), "cannot listen on", port)
}
