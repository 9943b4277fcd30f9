//go:build rxe

package cm_test

import (
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/cm"
)

func TestAPortThatIsChosenOnIWARPIsFreeInTCPToo(t *testing.T) {
	if !testbed.IWARP() {
		t.Skip("only iWARP uses TCP's ports")
	}
	l := listen(t, cm.Config{})
	const portRange = "/proc/sys/net/ipv4/ip_local_port_range"
	before := must(os.ReadFile(portRange))
	require.NoError(t, os.WriteFile(portRange, []byte("20000 21999"), 0))
	t.Cleanup(func() { require.NoError(t, os.WriteFile(portRange, before, 0)) })
	for port := uint16(20000); port < 22000; port += 10 {
		keep(net.Listen("tcp", at(port).String()))(t)
	}

	const rounds = 50
	for name, cfg := range map[string]cm.Config{"a dial": {}, "a dial from a source": {Source: host.String()}} {
		t.Run(name, func(t *testing.T) {
			for range rounds {
				client := resolve(t, cfg, l.Addr())
				accepted := inBackground(func() error {
					server, err := l.Next(t.Context())
					if err != nil {
						return err
					}
					t.Cleanup(func() { require.NoError(t, server.Close()) })
					return server.Accept(t.Context(), cm.Params{})
				})
				require.NoError(t, client.Connect(patient(t), cm.Params{}))
				require.NoError(t, accepted())
			}
		})
	}
	t.Run("a listener", func(t *testing.T) {
		ch := newChannel(t)
		for range rounds {
			id := keep(ch.NewID(cm.Config{}))(t)
			require.NoError(t, id.Bind(at(0)))
			require.NoError(t, id.Listen(0))
		}
	})
}
