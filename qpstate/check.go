package qpstate

import (
	"fmt"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/ah"
)

// Check reports whether a queue pair of transport t may go from one state to another with exactly
// the attributes in mask. The error wraps an [*Error]. [QueuePairAttribute.Build] checks values too.
func Check(t Transport, from, to State, mask Mask) error { return check(t, from, to, mask, nil) }

// check looks the transition up in the table. Its error also reports the invalid values that the caller
// has found.
func check(t Transport, from, to State, mask Mask, invalid []InvalidValue) error {
	e := Error{Transport: t, From: from, To: to, Invalid: invalid}
	if rule, ok := Lookup(t, from, to); ok {
		e.Missing = rule.Required &^ mask
		e.Surplus = mask &^ rule.Allowed()
	} else {
		e.IllegalEdge = true
		e.Route = Route(t, from, to)
	}
	if !e.IllegalEdge && e.Missing == 0 && e.Surplus == 0 && len(invalid) == 0 {
		return nil
	}
	return errors.WithStack(new(e))
}

// valueCheck collects the bad values among the attributes in mask.
type valueCheck struct {
	mask    Mask
	invalid []InvalidValue
}

func (c *valueCheck) refuse(attr Mask, format string, args ...any) {
	c.invalid = append(c.invalid, InvalidValue{Attribute: attr, Reason: fmt.Sprintf(format, args...)})
}

func (c *valueCheck) atMost(attr Mask, value, limit uint32) {
	if c.mask.Has(attr) && value > limit {
		c.refuse(attr, "%d is out of range: use 0 to %d", value, limit)
	}
}

// port checks a port number, which is part of attr.
func (c *valueCheck) port(attr Mask, label string, port uint8) {
	if c.mask.Has(attr) && port == 0 {
		c.refuse(attr, "%s0 is out of range: ports are numbered from 1", label)
	}
}

// address checks an address, and that it is for the given port unless that is 0.
func (c *valueCheck) address(attr Mask, address ah.Address, port uint8) {
	if !c.mask.Has(attr) {
		return
	}
	if err := address.Validate(); err != nil {
		c.refuse(attr, "is not valid: %s", strings.TrimPrefix(err.Error(), "ah: "))
	}
	if port != 0 && address.Port != 0 && address.Port != port {
		c.refuse(attr, "has an address for port %d, but Port is %d: leave the address's port unset", address.Port, port)
	}
}

// invalidValues checks the attributes that are set; the others are zero.
func (b *QueuePairAttribute) invalidValues(from State) []InvalidValue {
	a := &b.attr
	c := valueCheck{mask: b.mask}
	if b.mask.Has(MaskCurrentState) && a.CurrentState != from {
		c.refuse(MaskCurrentState, "%v is not the state that the transition starts from: use %v, or leave it unset", a.CurrentState, from)
	}
	other := a.Access &^ queuePairAccess
	if other != 0 {
		c.refuse(MaskAccess, "%v does not apply to a queue pair: remove it", other)
	}
	c.port(MaskPort, "", a.Port)
	c.address(MaskAddressVector, a.AddressVector, a.Port)
	if b.mask.Has(MaskPathMTU) && !a.PathMTU.Valid() {
		c.refuse(MaskPathMTU, "code %d is out of range: use mtu.MTU256 to mtu.MTU4096", uint8(a.PathMTU))
	}
	c.atMost(MaskTimeout, uint32(a.Timeout), uint32(MaxTimeout))
	c.atMost(MaskRetryCount, uint32(a.RetryCount), uint32(MaxRetryCount))
	c.atMost(MaskRNRRetry, uint32(a.RNRRetry), uint32(RNRRetryForever))
	c.atMost(MaskRQPSN, uint32(a.RQPSN), uint32(MaxPSN))
	c.address(MaskAltPath, a.AltPath.Address, a.AltPath.Port)
	c.port(MaskAltPath, "Port ", a.AltPath.Port)
	if a.AltPath.Timeout > MaxTimeout {
		c.refuse(MaskAltPath, "Timeout %d is out of range: use 0 to %d", a.AltPath.Timeout, MaxTimeout)
	}
	c.atMost(MaskMinRNRTimer, uint32(a.MinRNRTimer), uint32(MaxRNRTimer))
	c.atMost(MaskSQPSN, uint32(a.SQPSN), uint32(MaxPSN))
	c.atMost(MaskPathMigrationState, uint32(a.PathMigrationState), uint32(Armed))
	c.atMost(MaskDestQPNum, uint32(a.DestQPNum), uint32(MaxQPNum))
	return c.invalid
}
