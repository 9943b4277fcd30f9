package soft

import (
	"encoding/binary"
	"io"
	"net/netip"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// cmVersion starts every message. Programs that were built from different versions thus disconnect at the
// first one.
const cmVersion = 0x434d0003

var errCMMalformed = errors.New("malformed connection message")

// cmKind is one of the messages of InfiniBand's connection protocol.
type cmKind uint8

const (
	cmRequest cmKind = iota + 1
	cmReply
	cmReady
	cmReject
	cmDisconnect
	cmDisconnectReply
)

// cmMessage is the only frame between connection managers. Its size is fixed, so no length from a peer has to
// be trusted.
type cmMessage struct {
	Version  uint32
	Conn     uint64 // chosen by the side that connects
	Kind     cmKind
	Datagram bool
	IBSpace  bool // of a request: it is for the IB port space, not the TCP one
	IWARP    bool
	Reason   uint8
	Process  uint64 // the sender's cmProcessToken
	Shared   bool   // whether the sender's device reaches other processes
	Source   cmAddress
	Dest     cmAddress
	Path     cmPath
	Side     cmSide
	DataLen  uint8 // counts only on iWARP, which does not pad private data
	Data     [iwarpDataSize]byte
}

// cmPath is what the side that connects chooses for both.
type cmPath struct {
	MTU          mtu.MTU
	TrafficClass uint8
	AckTimeout   uint8
	RetryCount   uint8
	FlowLabel    uint32
}

// cmSide is what each side says of itself.
type cmSide struct {
	GID                gid.GID
	GIDType            gid.Type
	LID                ah.LID
	QPNum              qpstate.QPNum
	PSN                qpstate.PSN // the first that this side expects
	ResponderResources uint8
	InitiatorDepth     uint8
	RNRRetry           uint8
	FlowControl        bool
	SRQ                bool
	ECE                driver.ECE
}

type cmAddress struct {
	IP   [16]byte
	Port uint16
}

func cmAddressOf(a netip.AddrPort) cmAddress {
	return cmAddress{IP: a.Addr().As16(), Port: a.Port()}
}

func (a cmAddress) addrPort() netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16(a.IP).Unmap(), a.Port)
}

func (m *cmMessage) write(w io.Writer) error {
	m.Version = cmVersion
	return binary.Write(w, binary.LittleEndian, m)
}

func readCMMessage(r io.Reader) (*cmMessage, error) {
	m := new(cmMessage)
	if err := binary.Read(r, binary.LittleEndian, m); err != nil {
		return nil, err
	}
	if !m.valid() {
		return nil, errCMMalformed
	}
	return m, nil
}

// valid checks that each field fits the width that it has on a real wire.
func (m *cmMessage) valid() bool {
	switch {
	case m.Version != cmVersion, m.Kind < cmRequest, m.Kind > cmDisconnectReply:
		return false
	case m.Side.QPNum > qpstate.MaxQPNum, m.Side.PSN > qpstate.MaxPSN, m.Side.RNRRetry > uint8(qpstate.RNRRetryForever), !m.Side.GIDType.Valid():
		return false
	case m.Path.AckTimeout > uint8(qpstate.MaxTimeout), m.Path.RetryCount > uint8(qpstate.MaxRetryCount), m.Path.FlowLabel > uint32(ah.MaxFlowLabel):
		return false
	}
	return m.Kind != cmRequest || m.Path.MTU.Valid()
}

// dataSize returns how much private data the message has room for.
func (m *cmMessage) dataSize() int {
	switch {
	case m.IWARP:
		return iwarpDataSize
	case m.Datagram && m.Kind == cmRequest:
		return driver.DatagramRequestDataSize
	case m.Datagram:
		return driver.DatagramReplyDataSize
	case m.Kind == cmRequest:
		return driver.ConnectDataSize
	case m.Kind == cmReply:
		return driver.AcceptDataSize
	}
	return driver.RejectDataSize
}

// setData stores private data, and reports whether the message has room for it.
func (m *cmMessage) setData(data []byte) bool {
	m.DataLen = uint8(copy(m.Data[:], data))
	return len(data) <= m.dataSize()
}

// params returns the sender's parameters as the receiver sees them.
func (m *cmMessage) params() driver.CMParams {
	if m.IWARP {
		return driver.CMParams{
			PrivateData:        m.Data[:m.DataLen:m.DataLen],
			ResponderResources: m.Side.InitiatorDepth,
			InitiatorDepth:     m.Side.ResponderResources,
		}
	}
	p := driver.CMParams{PrivateData: m.Data[:m.dataSize():m.dataSize()]}
	if m.Kind != cmRequest || !m.Datagram {
		p.QPNum = m.Side.QPNum
	}
	if !m.Datagram {
		p.ResponderResources = m.Side.InitiatorDepth
		p.InitiatorDepth = m.Side.ResponderResources
		p.FlowControl = m.Side.FlowControl
		p.SRQ = m.Side.SRQ
		p.RetryCount = m.Path.RetryCount
		p.RNRRetry = m.Side.RNRRetry
	}
	return p
}

// rejection returns the message that rejects m. Datagram ids have reasons of their own.
func (m *cmMessage) rejection(reason uint8) *cmMessage {
	switch {
	case m.Datagram && reason == driver.RejectNoListener:
		reason = driver.DatagramNoListener
	case m.Datagram:
		reason = driver.DatagramRejected
	}
	return &cmMessage{Conn: m.Conn, Kind: cmReject, Datagram: m.Datagram, IWARP: m.IWARP, Reason: reason}
}
