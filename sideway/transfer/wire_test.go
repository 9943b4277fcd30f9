package transfer

import (
	"bytes"
	"encoding/json"
	"net/netip"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/endpoint"
)

func FuzzDescriptor(f *testing.F) {
	f.Add(Descriptor{agent: 1, region: 2, length: 3}.binary())
	f.Add([]byte(" 000000000000000100000000000000020000000000000003\n"))
	f.Add(bytes.Repeat([]byte{0xff}, DescriptorSize))
	f.Fuzz(func(t *testing.T, p []byte) {
		var d Descriptor
		if d.UnmarshalBinary(p) == nil {
			require.Equal(t, p, d.binary())
		}
		if d.UnmarshalText(p) == nil {
			require.Equal(t, strings.ToLower(strings.TrimSpace(string(p))), d.String())
		}
		require.GreaterOrEqual(t, d.Len(), 0)
	})
}

func FuzzHello(f *testing.F) {
	f.Add(hello{Agent: 1, Peer: 2, Link: 3}.encode())
	f.Add([]byte("STR"))
	f.Fuzz(func(t *testing.T, p []byte) {
		h, err := parseHello(p)
		if err != nil {
			require.ErrorIs(t, err, endpoint.ErrProtocol)
			return
		}
		require.True(t, bytes.HasPrefix(p, h.encode()))
	})
}

// FuzzMessage also holds the regions of a reply against the check that comes before their use.
func FuzzMessage(f *testing.F) {
	region := &remoteRegion{Buffers: []sideway.RemoteBuffer{sideway.NewRemoteBuffer(4096, 100, 7)}, Write: true}
	for _, m := range []message{
		{Call: 1, Request: &request{ListNICs: true, Fence: []id{1}, LookUp: []id{2}, Notice: &notice{ID: 3, Data: []byte("x")}, Revoke: 4}},
		{Call: 2, Reply: reply{NICs: []remoteNIC{{"a", netip.MustParseAddrPort("192.0.2.1:1"), 100}}, Regions: map[id]*remoteRegion{2: region, 3: nil}}},
	} {
		p, err := json.Marshal(m)
		require.NoError(f, err)
		f.Add(p)
	}
	f.Fuzz(func(t *testing.T, p []byte) {
		m, err := parseMessage(p)
		if err != nil {
			require.ErrorIs(t, err, endpoint.ErrProtocol)
			return
		}
		peer := &Peer{nics: make([]remoteNIC, 1)}
		for _, r := range m.Reply.Regions {
			if peer.checkRemote(endpoint.KindWrite, Descriptor{length: 100}, r) == nil {
				require.NoError(t, r.Buffers[0].Range(0, 100).Err())
			}
		}
		encoded, err := json.Marshal(m)
		require.NoError(t, err)
		again, err := parseMessage(encoded)
		require.NoError(t, err)
		require.Equal(t, m.Call, again.Call)
		require.Equal(t, m.Request == nil, again.Request == nil)
		require.Len(t, again.Reply.Regions, len(m.Reply.Regions))
	})
}
