package sideway

import (
	"context"
	"errors"
	"fmt"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Transport is the protocol by which a device reaches its peers. That of a queue pair, such as
// RC, is a qpstate.Transport.
type Transport uint8

// The transports of a device.
const (
	TransportInfiniBand Transport = iota + 1
	TransportRoCE
	// TransportIWARP runs over TCP. It has only RC queue pairs, and only package cm can
	// connect them; see docs/iwarp.md.
	TransportIWARP
	// TransportOther is a vendor's own, such as that of EFA.
	TransportOther
)

func (t Transport) String() string {
	return nameOf(t, map[Transport]string{
		TransportInfiniBand: "InfiniBand", TransportRoCE: "RoCE", TransportIWARP: "iWARP", TransportOther: "other",
	})
}

// MarshalText gives the transport's name.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// Transport returns the device's transport. The rare device that has both InfiniBand and
// Ethernet ports gives that of port 1.
func (d *Device) Transport() Transport { return d.transport }

func transportOf(drv driver.Device, attrs *driver.DeviceAttributes) Transport {
	if attrs.IWARP {
		return TransportIWARP
	}
	port, err := drv.QueryPort(1)
	switch {
	case err != nil || port.OtherLink:
		return TransportOther
	case port.Ethernet:
		return TransportRoCE
	}
	return TransportInfiniBand
}

// checkConnectsByHand refuses a device on which QPs cannot be connected by exchanging addresses.
func (d *Device) checkConnectsByHand() error {
	if d.transport != TransportIWARP {
		return nil
	}
	return fmt.Errorf("%w: %s is an iWARP device, which connects only through the connection manager; "+
		"use package cm, or rsocket or endpoint", errors.ErrUnsupported, d.Name())
}

// checkTransportRules holds a transition against the rules that only some devices have.
func (d *Device) checkTransportRules(t qpstate.Transition) error {
	switch {
	case t.To() == qpstate.Reset && d.quirks.IgnoresReset:
		return fmt.Errorf("%w: %s cannot reset a QP; close it and build another", errors.ErrUnsupported, d.Name())
	case d.transport == TransportIWARP:
		return qpstate.CheckIWARP(t.From(), t.To(), t.Mask())
	}
	return nil
}

// writeUnseen is bridge.WriteUnseen, with which package cm sends iWARP's first message. It posts a write
// whose completion no caller sees, and waits until that has come or the QP has left RTS.
func (qp *QP) writeUnseen(ctx context.Context, buf Buffer, to RemoteBuffer) error {
	cq := qp.sendCQ
	marker := cq.expectMarker(qp)
	batch := qp.Batch()
	batch.Write(marker, buf, to)
	if err := batch.Post(); err != nil {
		cq.forgetMarker(marker)
		return err
	}
	return pollUntil(ctx, func() (bool, error) {
		if err := cq.pollIntoBacklog(); err != nil {
			return true, err
		}
		if !cq.awaitsMarker(marker) {
			return true, nil
		}
		state, err := qp.QueryState()
		return state != qpstate.RTS, err
	})
}
