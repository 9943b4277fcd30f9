package connecter

import (
	"bytes"
	"encoding/binary"
	"strings"
	"testing"
	"unicode"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

var sample = sideway.QPAddress{
	Transport: qpstate.RC, QPNum: 17, PSN: 8410, GID: gid.MustParse("192.0.2.1"), GIDType: gid.RoCEv2, MTU: mtu.MTU1024, ReadDepth: 16,
}

const sampleFrame = `{"gid":[0,0,0,0,0,0,0,0,0,0,255,255,192,0,2,1],"lid":0,"port_num":1,"num":17,` +
	`"sideway":1,"transport":"RC","psn":8410,"mtu":1024,"gid_type":"RoCE v2","read_depth":16,"qkey":0,` +
	`"gids":[{"gid":"::ffff:192.0.2.1","gid_type":"RoCE v2"}]}`

func withHeader(body []byte) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...)
}

func TestVersion1OfTheFrame(t *testing.T) {
	f := frameOf(sample, 1)
	f.Offers = []offer{{sample.GID, sample.GIDType}}
	got, err := encodeFrame(f)
	require.NoError(t, err)
	require.Equal(t, string(withHeader([]byte(sampleFrame))), string(got))
}

func TestAnAddressWithNoPortGetsTheDefault(t *testing.T) {
	for address, want := range map[string]struct {
		host string
		port int
	}{
		"": {"", 13337}, "node1": {"node1", 13337}, "node1:": {"node1", 13337}, "192.0.2.1": {"192.0.2.1", 13337},
		"::1": {"::1", 13337}, "[::1]": {"::1", 13337}, "fe80::1%eth0": {"fe80::1%eth0", 13337},
		"[fe80::5%eth0]:18515": {"fe80::5%eth0", 18515}, "[fe80::5%eth0]": {"fe80::5%eth0", 13337},
		"[::1]:7": {"::1", 7}, ":7": {"", 7}, " 7 ": {"", 7},
	} {
		host, port, err := splitAddress(t.Context(), address)
		require.NoError(t, err, address)
		require.Equal(t, want.host, host, address)
		require.Equal(t, want.port, port, address)
	}
}

func FuzzFrameReader(f *testing.F) {
	for _, body := range []string{
		sampleFrame, `{"gid":null,"lid":3,"port_num":1,"num":17}`, `{"addr":4096,"len":64,"rkey":7}`, `{"ready":true}`, `{"error":"a\u001b"}`,
	} {
		f.Add([]byte(body), true)
		f.Add(withHeader([]byte(body)), false)
	}
	f.Fuzz(func(t *testing.T, stream []byte, addHeader bool) {
		if addHeader { // random bytes seldom get past it
			stream = withHeader(stream)
		}
		ok := func(err error) bool {
			if err != nil {
				require.Less(t, len(err.Error()), 2*maxReason)
				require.False(t, strings.ContainsFunc(err.Error(), func(r rune) bool { return !unicode.IsPrint(r) }), "%q", err)
			}
			return err == nil
		}
		r := bytes.NewReader(stream)
		body, err := readFrame(r)
		if !ok(err) {
			return
		}
		require.LessOrEqual(t, len(body), maxFrame)
		require.Equal(t, withHeader(body), stream[:len(stream)-r.Len()])

		_, err = decodeFrame[statusFrame](body, kindReady)
		ok(err)
		if buf, err := decodeFrame[sideway.RemoteBuffer](body, kindBuffer); ok(err) {
			require.NoError(t, buf.Err())
		}
		frame, err := decodeFrame[qpFrame](body, kindQP)
		if !ok(err) {
			return
		}
		addr, _, err := frame.address(sample)
		if !ok(err) {
			return
		}
		_, _, err = matchOffer(gid.Table{{Port: 1, GID: sample.GID, Type: sample.GIDType}}, frame.Offers)
		ok(err)
		// What was accepted survives being sent on.
		encoded, err := encodeFrame(frameOf(addr, 1))
		require.NoError(t, err)
		frame, err = decodeFrame[qpFrame](encoded[headerLen:], kindQP)
		require.NoError(t, err)
		again, _, err := frame.address(sample)
		require.NoError(t, err)
		require.Equal(t, addr, again)
	})
}
