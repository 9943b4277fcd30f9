package qpstate

import "github.com/pkg/errors"

// LookupIWARP is [Lookup] for a queue pair on iWARP, which is always RC. There the connection
// manager takes it from INIT to RTS, and SQD is a step of closing. The caller is left with the
// way to INIT, the access flags, and the ways to ERR and RESET.
func LookupIWARP(from, to State) (Rule, bool) {
	rule, isEdge := Lookup(RC, from, to)
	switch {
	case from == RTS && to == RTS:
		rule.Optional &= MaskState | MaskCurrentState | MaskAccess
	case to != Init && to != Err && to != Reset:
		return Rule{}, false
	}
	return rule, isEdge
}

// CheckIWARP is [Check] for a queue pair on iWARP. If only iWARP lacks the edge, the error matches
// errors.ErrUnsupported.
func CheckIWARP(from, to State, mask Mask) error {
	if err := Check(RC, from, to, mask); err != nil {
		return err
	}
	rule, isEdge := LookupIWARP(from, to)
	e := &Error{Transport: RC, From: from, To: to, IWARP: true, IllegalEdge: !isEdge}
	if isEdge {
		e.Surplus = mask &^ rule.Allowed()
	}
	if isEdge && e.Surplus == 0 {
		return nil
	}
	return errors.WithStack(e)
}
