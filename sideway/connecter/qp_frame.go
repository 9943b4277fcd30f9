package connecter

import (
	"encoding/json"
	"fmt"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// version is that of our extension to rrddmma's frame.
// Later ones only add to it, and the dialer answers with
// the lower of the two.
const version = 1

// What a plain peer, one that sends none of our fields, takes for granted.
const (
	plainPSN       qpstate.PSN  = 0
	plainQKey      qpstate.QKey = 0x114514
	plainReadDepth              = 16
)

const (
	maxOffers         = 256 // a packet's source slot has 8 bits
	firstMulticastLID = 0xc000
)

// qpFrame describes a queue pair. Pointers tell a missing field from a zero.
type qpFrame struct {
	GID  *byteGID       `json:"gid"`
	LID  *ah.LID        `json:"lid"`
	Port *uint8         `json:"port_num"`
	Num  *qpstate.QPNum `json:"num"`
	extension
}

// extension is what we add to rrddmma's frame.
type extension struct {
	Version   *int               `json:"sideway,omitempty"`
	Transport *qpstate.Transport `json:"transport,omitempty"`
	PSN       *qpstate.PSN       `json:"psn,omitempty"`
	MTU       *mtu.MTU           `json:"mtu,omitempty"`
	GIDType   *gid.Type          `json:"gid_type,omitempty"`
	ReadDepth *uint8             `json:"read_depth,omitempty"`
	QKey      *qpstate.QKey      `json:"qkey,omitempty"`

	Offers []offer  `json:"gids,omitempty"`     // from the listener, best first
	Chosen *gid.GID `json:"peer_gid,omitempty"` // from the dialer: the offer that it took
}

// byteGID is a GID that is written as an array of 16 numbers.
type byteGID struct{ gid.GID }

func (g byteGID) MarshalJSON() ([]byte, error) { return json.Marshal([16]byte(g.GID)) }

func frameOf(addr sideway.QPAddress, port uint8) qpFrame {
	return qpFrame{GID: &byteGID{addr.GID}, LID: &addr.LID, Port: &port, Num: &addr.QPNum, extension: extension{
		Version: new(version), Transport: &addr.Transport, PSN: &addr.PSN, MTU: &addr.MTU,
		GIDType: &addr.GIDType, ReadDepth: &addr.ReadDepth, QKey: &addr.QKey,
	}}
}

// missing names the required fields that are absent. The frame is plain if it has no field of our extension.
func (f *qpFrame) missing() (names []string, plain bool) {
	need := func(name string, present bool) {
		if !present {
			names = append(names, name)
		}
	}
	need("lid", f.LID != nil)
	need("port_num", f.Port != nil)
	need("num", f.Num != nil)
	if f.Version == nil && f.Transport == nil && f.PSN == nil && f.MTU == nil && f.GIDType == nil && f.ReadDepth == nil && f.QKey == nil {
		return names, true
	}
	need("sideway", f.Version != nil)
	need("transport", f.Transport != nil)
	need("psn", f.PSN != nil)
	need("mtu", f.MTU != nil)
	need("gid_type", f.GIDType != nil)
	need("read_depth", f.ReadDepth != nil)
	need("qkey", f.QKey != nil)
	return names, false
}

// address checks the frame, and gives the peer's address. What a plain peer leaves unsaid
// is taken from the fixed values, and from local.
func (f *qpFrame) address(local sideway.QPAddress) (addr sideway.QPAddress, plain bool, err error) {
	missing, plain := f.missing()
	if len(missing) > 0 {
		return addr, plain, badFrame("the peer's queue pair lacks %s", strings.Join(missing, ", "))
	}
	addr = sideway.QPAddress{QPNum: *f.Num, LID: *f.LID, Transport: local.Transport, PSN: plainPSN, MTU: local.MTU}
	if f.GID != nil {
		addr.GID = f.GID.GID
	}
	switch {
	case !plain:
		addr.Transport = *f.Transport
		addr.PSN = *f.PSN
		addr.MTU = *f.MTU
		addr.GIDType = *f.GIDType
		addr.ReadDepth = *f.ReadDepth
		addr.QKey = *f.QKey
	case local.Transport == qpstate.RC:
		addr.ReadDepth = plainReadDepth
	case local.Transport == qpstate.UD:
		addr.QKey = plainQKey
	default:
		return addr, plain, errors.Errorf("the peer sends rrddmma's plain frames, and rrddmma has no %v; use RC or UD", local.Transport)
	}
	problem := f.problem(addr)
	if problem != "" {
		return addr, plain, badFrame("the peer's %s", problem)
	}
	if addr.Transport != local.Transport {
		return addr, plain, errors.Errorf("one side's QP is %v and the other's %v; both need the same transport", local.Transport, addr.Transport)
	}
	return addr, plain, nil
}

// problem describes a value that no queue pair can have, or returns "". Package sideway checks
// the values that depend on our port.
func (f *qpFrame) problem(addr sideway.QPAddress) string {
	switch {
	case f.Version != nil && *f.Version < 1:
		return fmt.Sprintf("version is %d, but they start at 1", *f.Version)
	case addr.QPNum < 2 || addr.QPNum >= sideway.MulticastQPNum: // 0 and 1 are the fabric's own
		return fmt.Sprintf("QP number is %d, but must be from 2 to 2^24-2", addr.QPNum)
	case addr.PSN > qpstate.MaxPSN:
		return fmt.Sprintf("PSN is %d, but must be below 2^24", addr.PSN)
	case !addr.MTU.Valid():
		return "MTU is 0, but must be from 256 to 4096"
	case addr.LID >= firstMulticastLID:
		return fmt.Sprintf("LID %#x is a multicast group, not a port", uint16(addr.LID))
	case addr.GID.IsMulticast():
		return fmt.Sprintf("GID %v is a multicast group, not a port", addr.GID)
	case len(f.Offers) > maxOffers:
		return fmt.Sprintf("list has %d GIDs, but the limit is %d", len(f.Offers), maxOffers)
	}
	for _, o := range f.Offers {
		if o.GID.IsMulticast() || o.GID.IsUnspecified() {
			return fmt.Sprintf("list has GID %v, which no port can have", o.GID)
		}
	}
	return ""
}
