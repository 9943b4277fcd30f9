package iwarp

// A send or write completes on iWARP as soon as TCP has it. Only the answer to a later read shows
// that the peer has it too, and an empty read is the usual way to ask. But Soft-iWARP, when it is
// busy, answers an empty read with the buffer of its previous request, which ends the connection.
//
// So package cm has each side register a few bytes that hold nothing, and tells the QP where both
// are. An empty read then goes to the device as a read of one of those bytes.

import "github.com/rdma/rdma/sideway/internal/driver"

// Probe is the read that stands in for an empty one.
type Probe struct {
	Local      driver.SGE // one byte that the peer may write
	RemoteAddr uint64
	RemoteKey  uint32
}

// Prober is a QP of an iWARP device.
type Prober interface {
	// SetProbe gives the QP the read to use in place of each empty one.
	SetProbe(Probe)
	// HasProbe reports whether SetProbe has been called for the present connection.
	HasProbe() bool
}

func (q *qp) SetProbe(probe Probe) { q.probe.Store(&probe) }

func (q *qp) HasProbe() bool { return q.probe.Load() != nil }

const errNoProbe Refusal = "on this device an empty read needs a peer that also uses package cm; read at least one byte"

// replaceEmptyRead turns the latest request, an empty read, into the probe if the QP has one.
func (q *qp) replaceEmptyRead(wr *driver.SendWR) error {
	probe := q.probe.Load()
	switch {
	case probe != nil:
		wr.NumSGE = 1
		wr.SetRemote(probe.RemoteAddr, probe.RemoteKey)
		q.sendList.SGEs = append(q.sendList.SGEs, probe.Local)
	case q.pd.quirks.BreaksEmptyReads:
		return errNoProbe
	}
	return nil
}
