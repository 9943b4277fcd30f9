package sideway

import (
	"errors"

	"github.com/rdma/rdma/qpstate"
)

// needsPort are the attributes whose values depend on the port.
const needsPort = qpstate.MaskPort | qpstate.MaskPKeyIndex | qpstate.MaskAddressVector | qpstate.MaskPathMTU

// checkAgainstDevice holds the values of a transition against the device and the port, and
// completes its addresses. It returns what sends must keep to afterwards.
func (qp *QP) checkAgainstDevice(attrs *qpstate.Attributes, mask qpstate.Mask) (sendLimits, error) {
	dev, path := qp.pd.dev, qp.send.limits
	var bad problems
	if mask&qpstate.MaskMaxReadAtomic != 0 {
		bad = bad.atMost("MaxReadAtomic", int(attrs.MaxReadAtomic), dev.attrs.Limits.MaxReadAtomic, dev)
		path.noReads = attrs.MaxReadAtomic == 0
	}
	if mask&qpstate.MaskMaxDestReadAtomic != 0 {
		bad = bad.atMost("MaxDestReadAtomic", int(attrs.MaxDestReadAtomic), dev.attrs.Limits.MaxDestReadAtomic, dev)
	}
	if mask&qpstate.MaskAltPath != 0 {
		bad = bad.with(dev.checkAltPath(&attrs.AltPath))
	}
	if mask&needsPort != 0 {
		path.port = qp.epoch.port
		if mask&qpstate.MaskPort != 0 {
			path.port = attrs.Port
		}
		bad = bad.with(dev.withPort(path.port, func(p *portFacts) error {
			path.maxLen = p.MaxMessageSize
			if qp.transport == qpstate.UD {
				path.maxLen = int64(p.ActiveMTU.Bytes())
			}
			return dev.checkOnPort(p, attrs, mask)
		}))
	}
	if len(bad) > 0 {
		return path, bad
	}
	return path, nil
}

// checkOnPort changes attrs only if it finds nothing wrong, as it may run twice.
func (d *Device) checkOnPort(p *portFacts, attrs *qpstate.Attributes, mask qpstate.Mask) error {
	var bad problems
	if mask&qpstate.MaskPKeyIndex != 0 {
		bad = bad.with(p.checkPKeyIndex(attrs.PKeyIndex))
	}
	if mask&qpstate.MaskPathMTU != 0 && attrs.PathMTU > p.ActiveMTU {
		bad = bad.withf("PathMTU is %d bytes, but the active MTU of port %d is %d; use the smaller of the two sides' active MTUs",
			attrs.PathMTU.Bytes(), p.Num, p.ActiveMTU.Bytes())
	}
	addr := attrs.AddressVector
	if mask&qpstate.MaskAddressVector != 0 {
		err := p.checkActive(d.Name())
		if err == nil {
			addr, err = p.resolve(addr)
		}
		bad = bad.with(err)
	}
	if len(bad) > 0 {
		return bad
	}
	attrs.AddressVector = addr
	return nil
}

func (p *portFacts) checkPKeyIndex(index uint16) error {
	if int(index) < max(p.PKeyTableLen, 1) { // iWARP has no table, and ignores index 0
		return nil
	}
	return problems{}.withf("PKeyIndex is %d, but the P_Key table of port %d has a length of %d; 0 is the default partition", index, p.Num, p.PKeyTableLen)
}

// checkAltPath does not ask for an active port: the alternate one may be needed only later.
func (d *Device) checkAltPath(alt *qpstate.AltPath) error {
	return d.withPort(alt.Port, func(p *portFacts) error {
		if p.LinkLayer == Ethernet {
			return errors.New("AltPath is set, but RoCE has no alternate paths; leave it out, and bond the interfaces instead")
		}
		if err := p.checkPKeyIndex(alt.PKeyIndex); err != nil {
			return err
		}
		addr, err := p.resolve(alt.Address)
		if err == nil {
			alt.Address = addr
		}
		return err
	})
}
