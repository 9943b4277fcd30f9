package connecter_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/connecter"
)

// mutualTLS gives a config for both sides, with a new certificate that each must show.
func mutualTLS(t testing.TB) connecter.Config {
	public, private, err := ed25519.GenerateKey(nil)
	require.NoError(t, err)
	template := &x509.Certificate{NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{{127, 0, 0, 1}, net.IPv6loopback}}
	der := must(x509.CreateCertificate(rand.Reader, template, template, public, private))
	pool := x509.NewCertPool()
	pool.AddCert(must(x509.ParseCertificate(der)))
	return connecter.Config{Timeout: patience, TLS: &tls.Config{
		Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: private}},
		RootCAs:      pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert,
	}}
}

func TestTLSKeepsStrangersOutAndLetsFriendsIn(t *testing.T) {
	cfg, ctx := mutualTLS(t), patient(t)
	l := listen(t, cfg)
	a, b := newEnds(t, qpstate.RC)
	var server *connecter.Conn
	serve := func() error {
		server = must(l.Accept(ctx))
		defer server.Close()
		return a.connect(ctx, server)
	}
	attempt := func(cfg connecter.Config) (serverErr, clientErr error) {
		wait := beside(serve)
		c, err := cfg.Dial(ctx, l.Addr().String())
		if err == nil {
			defer c.Close()
			err = b.connect(ctx, c)
		}
		return wait(), err
	}

	anonymous := connecter.Config{Timeout: patience, TLS: &tls.Config{RootCAs: cfg.TLS.RootCAs}}
	serverErr, clientErr := attempt(anonymous)
	requireWords(t, serverErr, "certificate")
	requireWords(t, clientErr, "certificate required")

	serverErr, clientErr = attempt(mutualTLS(t))
	require.Error(t, serverErr)
	require.ErrorAs(t, clientErr, new(x509.UnknownAuthorityError))

	// With so short a timeout, Dial could give an attempt up and leave a second connection to accept.
	wait := beside(serve)
	plain := connecter.Client(must(net.Dial("tcp", l.Addr().String())), connecter.Config{Timeout: 30 * time.Millisecond})
	requireWords(t, b.connect(ctx, plain), "TLS on both sides")
	require.Error(t, wait())

	_, _ = attempt(cfg)
	requireTalk(t, a, b)
	require.Len(t, server.NetConn().(*tls.Conn).ConnectionState().PeerCertificates, 1)
	require.Empty(t, cfg.TLS.ServerName, "the caller's config is not changed")
}

func TestAListenerWithoutTLSRecognisesIt(t *testing.T) {
	l, cfg, ctx := listen(t, calm), mutualTLS(t), patient(t)
	wait := beside(func() error { return errOf(cfg.Dial(ctx, l.Addr().String())) })
	requireWords(t, errOf(must(l.Accept(ctx)).RecvBuffer(ctx)), "the peer speaks TLS")
	requireWords(t, wait(), "TLS handshake")
}

func TestAZoneIsDialedAndKeptOutOfTheServerName(t *testing.T) {
	cfg, ctx := mutualTLS(t), patient(t)
	probe, err := net.Listen("tcp", "[::1]:0")
	if err != nil {
		t.Skip("this machine has no IPv6 loopback address:", err)
	}
	require.NoError(t, probe.Close())
	l, err := cfg.Listen(ctx, "[::1%1]:0")
	require.NoError(t, err)
	defer l.Close()
	wait := beside(func() error {
		server := must(l.Accept(ctx))
		defer server.Close()
		return server.NetConn().(*tls.Conn).HandshakeContext(ctx)
	})
	c, err := cfg.Dial(ctx, fmt.Sprintf("[::1%%1]:%d", l.Addr().(*net.TCPAddr).Port))
	require.NoError(t, err)
	defer c.Close()
	require.NoError(t, wait())
}

func TestAWrongZoneIsSaidAtOnce(t *testing.T) {
	for address, want := range map[string]string{
		"[fe80::5]:18515":       "needs its interface",
		"[fe80::5%nope0]:18515": `no interface "nope0"`,
		"fe80::5%lo:18515":      "write a zone and a port as in",
	} {
		ctx, cancel := context.WithCancel(t.Context())
		cancel() // so that nothing is dialed
		requireWords(t, errOf(connecter.Dial(ctx, address)), want)
	}
}
