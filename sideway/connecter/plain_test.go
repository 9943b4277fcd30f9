package connecter_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// plainPeer does what rrddmma 0.7.3 does, with its fixed values, and uses nothing of this package.
type plainPeer struct {
	*end
	t      *testing.T
	conn   net.Conn
	listen bool
	global bool
}

type plainEndpoint struct {
	GID  *[16]byte `json:"gid"`
	LID  uint16    `json:"lid"`
	Port uint8     `json:"port_num"`
	Num  uint32    `json:"num"`
}

func (p plainPeer) modify(attr qpstate.QueuePairAttribute) { require.NoError(p.t, p.qp.Modify(attr)) }

func (p plainPeer) connect() {
	to := qpstate.NewQueuePairAttribute().State
	port := must(p.pd.Device().QueryPort(1))
	source := must(must(p.pd.Device().QueryGIDs(1)).Select())
	if p.qp.Transport() == qpstate.UD {
		p.modify(to(qpstate.Init).Port(1).PKeyIndex(0).QKey(0x114514))
		p.modify(to(qpstate.RTR))
		p.modify(to(qpstate.RTS).SQPSN(0))
	} else {
		p.modify(to(qpstate.Init).Port(1).PKeyIndex(0).Access(rights))
	}
	require.NoError(p.t, p.postReceive(p.qp))

	mine := plainEndpoint{LID: uint16(port.LID), Port: 1, Num: uint32(p.qp.Num())}
	if p.global {
		mine.GID = (*[16]byte)(&source.GID)
	}
	if p.listen {
		writeRaw(p.conn, string(must(json.Marshal(mine))))
	}
	var peer plainEndpoint
	require.NoError(p.t, json.Unmarshal([]byte(readRaw(p.conn)), &peer))
	if !p.listen {
		writeRaw(p.conn, string(must(json.Marshal(mine))))
	}

	require.NotNil(p.t, peer.GID)
	path := ah.NewAddressHandleAttribute().Port(peer.Port).DestLID(ah.LID(peer.LID))
	if p.global {
		path = path.DestGID(gid.GID(*peer.GID)).SourceGID(source).HopLimit(255)
	}
	p.link.Destination = sideway.Destination{AH: must(p.pd.CreateAH(must(path.Build()))), QPNum: qpstate.QPNum(peer.Num), QKey: 0x114514}
	if p.qp.Transport() == qpstate.RC {
		p.modify(to(qpstate.RTR).AddressVector(must(path.Build())).PathMTU(port.ActiveMTU).
			DestQPNum(qpstate.QPNum(peer.Num)).RQPSN(0).MaxDestReadAtomic(16).MinRNRTimer(12))
		p.modify(to(qpstate.RTS).SQPSN(0).MaxReadAtomic(16).Timeout(14).RetryCount(6).RNRRetry(6))
	}
}

func meetPlain(t *testing.T, c *connecter.Conn, ours *end, peer plainPeer) {
	ctx := patient(t)
	wait := beside(func() error { return ours.connect(ctx, c) })
	peer.connect()
	require.NoError(t, wait())
	require.True(t, ours.link.Plain)
}

func TestAPlainPeerGetsItsFixedValuesAndNoReadyFrame(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD, sidewaytest.RoCE)
	bothRoles(t, func(t *testing.T, c *connecter.Conn, raw net.Conn, listening bool) {
		for _, transport := range []qpstate.Transport{qpstate.UD, qpstate.RC} {
			ours, theirs := newEnds(t, transport)
			meetPlain(t, c, ours, plainPeer{theirs, t, raw, !listening, true})
			if attrs := must(ours.qp.Query()); transport == qpstate.RC {
				require.Zero(t, attrs.SQPSN)
				require.Zero(t, attrs.RQPSN)
				require.EqualValues(t, 16, attrs.MaxDestReadAtomic)
			}
			requireTalk(t, ours, theirs)
		}
		writeRaw(raw, `{"addr":18446744073709551000,"len":64,"rkey":4294967295}`)
		require.Equal(t, sideway.NewRemoteBuffer(18446744073709551000, 64, 4294967295), must(c.RecvBuffer(patient(t))))
		require.NoError(t, c.SendBuffer(patient(t), sideway.NewRemoteBuffer(4096, 64, 7)))
		require.NoError(t, c.Close())
		require.Equal(t, framed(`{"addr":4096,"len":64,"rkey":7}`), must(io.ReadAll(raw)))
	})
}

func TestAPlainPeerWithNoGIDWorksOnInfiniBandOnly(t *testing.T) {
	bothRoles(t, func(t *testing.T, c *connecter.Conn, raw net.Conn, listening bool) {
		ours, theirs := newEnd(infiniBand(t, 5), qpstate.RC), newEnd(infiniBand(t, 6), qpstate.RC)
		meetPlain(t, c, ours, plainPeer{theirs, t, raw, !listening, false})
		requireTalk(t, ours, theirs)

		roce := newEnd(withGIDs(t, "v2 10.0.0.1/24"), qpstate.RC)
		writeRaw(raw, `{"gid":null,"lid":6,"port_num":1,"num":17}`)
		requireWords(t, roce.connect(patient(t), c), "GID")
	})
}

func TestTheDialerFollowsAPlainListenersFamilyAndPortNumber(t *testing.T) {
	raw, conn := tcpPair(t)
	e := newEnd(withGIDs(t, "v2 10.0.0.1/24, v2 fd00::1/64"), qpstate.RC)
	writeRaw(raw, `{"gid":[253,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1],"lid":0,"port_num":2,"num":17}`)
	require.NoError(t, e.connect(patient(t), connecter.Client(conn, calm)))
	require.Equal(t, fmt.Sprintf(`{"gid":[253,0,0,0,0,0,0,0,0,0,0,0,0,0,0,1],"lid":0,"port_num":2,"num":%d}`, e.qp.Num()), readRaw(raw))
}

func plainFrame(e *end) string {
	source := must(must(e.pd.Device().QueryGIDs(1)).Select())
	return string(must(json.Marshal(plainEndpoint{GID: (*[16]byte)(&source.GID), Port: 1, Num: 17})))
}

func TestWhatAPlainPeerCannotDoIsRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UC, sidewaytest.UD)
	for words, c := range map[string]struct {
		transport qpstate.Transport
		opts      sideway.ConnectOptions
	}{
		"rrddmma has no UC":          {qpstate.UC, sideway.ConnectOptions{}},
		"Q_Key is 0x5|0x114514":      {qpstate.UD, sideway.ConnectOptions{QKey: 5}},
		"read depth is 4|have 16 re": {qpstate.RC, sideway.ConnectOptions{ReadDepth: 4, Access: rights}},
	} {
		bothRoles(t, func(t *testing.T, conn *connecter.Conn, raw net.Conn, _ bool) {
			e, _ := newEnds(t, c.transport)
			e.opts.ConnectOptions = c.opts
			writeRaw(raw, plainFrame(e))
			requireWords(t, e.connect(patient(t), conn), strings.Split(words, "|")...)
		})
	}
}
