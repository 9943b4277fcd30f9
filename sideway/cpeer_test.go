//go:build rxe || model

package sideway_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/rig/cpeer"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestImmediateDataIsHostOrderInGoAndNetworkOrderForACPeer(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ImmediateData)
	for name, extended := range map[string]bool{"classic": false, "extended": true} {
		t.Run(name, func(t *testing.T) {
			ours := (&setup{extended: extended}).prepared(t)
			peer := must(cpeer.Open(testbed.Device, testbed.GIDIndex))
			defer peer.Close()
			peerGID, peerLID, peerNum := peer.Address()
			require.NoError(t, peer.Connect(ours.addr.GID, uint16(ours.addr.LID), uint32(ours.addr.QPNum), uint32(ours.addr.PSN)))
			require.NoError(t, ours.qp.Connect(sideway.QPAddress{
				Transport: qpstate.RC, QPNum: qpstate.QPNum(peerNum), GID: peerGID, LID: ah.LID(peerLID), MTU: mtu.MTU1024,
			}))

			ours.mustPost(func(b *sideway.Batch) {
				b.Send(1, sideway.Buffer{}).Imm(0x01020304)
				b.Write(2, sideway.Buffer{}, sideway.RemoteBuffer{}).Imm(0xa1b2c3d4)
			})
			ours.sent(1, sideway.OpSend)
			ours.sent(2, sideway.OpWrite)
			require.Equal(t, cpeer.Message{Imm: [4]byte{1, 2, 3, 4}}, must(peer.Receive()))
			require.Equal(t, cpeer.Message{Write: true, Imm: [4]byte{0xa1, 0xb2, 0xc3, 0xd4}}, must(peer.Receive()))

			for _, op := range []sideway.Opcode{sideway.OpRecv, sideway.OpRecvWriteImm} {
				ours.recv(3, ours.mr.Range(0, 8))
				require.NoError(t, peer.Send(cpeer.Message{Write: op == sideway.OpRecvWriteImm, Imm: [4]byte{0xf5, 6, 7, 8}}))
				done := ours.succeeded(ours.recvCQ, 3, op)
				imm, ok := done.Imm()
				require.True(t, ok)
				require.Equal(t, uint32(0xf5060708), imm)
			}
		})
	}
}
