package qpstate

import "github.com/pkg/errors"

// QueuePairAttribute builds any transition of any transport, and is checked by Build. Use it when
// the states are chosen at run time; otherwise the typed steps find the same mistakes at compile time.
//
// Each setter returns a changed copy. They go in any order, and the last value set counts.
type QueuePairAttribute struct {
	attr Attributes // zero outside mask
	mask Mask
}

// NewQueuePairAttribute returns a builder with nothing set.
func NewQueuePairAttribute() QueuePairAttribute { return QueuePairAttribute{} }

// FromAttributes returns a builder with the attributes in mask set from attr, such as those that the
// connection manager or a query returns.
func FromAttributes(attr Attributes, mask Mask) QueuePairAttribute {
	return QueuePairAttribute{attr: Attributes{}.Merge(attr, mask), mask: mask}
}

// Mask returns the attributes that are set.
func (b QueuePairAttribute) Mask() Mask { return b.mask }

// Attributes returns the values that are set, unchecked. The others are zero.
func (b QueuePairAttribute) Attributes() Attributes { return b.attr }

// Without returns b with the attributes in mask no longer set.
func (b QueuePairAttribute) Without(mask Mask) QueuePairAttribute {
	return FromAttributes(b.attr, b.mask&^mask)
}

// String lists the attributes that are set, with their values.
func (b QueuePairAttribute) String() string { return b.attr.Describe(b.mask) }

// Build checks the transition for a queue pair of transport t in state from. With no State set, the
// queue pair is to stay in from. Build needs no device, and allocates only to fail. Its error wraps
// an [*Error] with every problem.
func (b QueuePairAttribute) Build(t Transport, from State) (Transition, error) {
	if !b.mask.Has(MaskState) {
		b.attr.State = from
	}
	if err := check(t, from, b.attr.State, b.mask, b.invalidValues(from)); err != nil {
		return Transition{}, err
	}
	return Transition{transport: t, from: from, mask: b.mask, attr: b.attr}, nil
}

// buildStep is the Build of every typed step. Its constructor sets State, so a step without one is
// a zero value, whatever its type claims.
func (b QueuePairAttribute) buildStep(t Transport, from, to State, constructor string) (Transition, error) {
	if !b.mask.Has(MaskState) {
		rule, _ := Lookup(t, from, to)
		return Transition{}, errors.WithStack(&Error{
			Transport: t, From: from, To: to, Missing: rule.Required &^ b.mask &^ MaskState,
			Invalid: []InvalidValue{{MaskState, "is not set, since the step is a zero value: start from qpstate." + constructor + "()"}},
		})
	}
	return b.Build(t, from)
}

// Transition is a transition that has passed Build, ready for a queue pair of its transport in its
// From state. There is no other way to make one, and it cannot be changed.
type Transition struct {
	transport Transport
	from      State
	mask      Mask
	attr      Attributes
}

// IsZero reports whether t is the zero value, and not the result of a successful Build.
func (t Transition) IsZero() bool { return t.transport == 0 }

// Transport returns the transport that t was built for.
func (t Transition) Transport() Transport { return t.transport }

// From returns the state that t starts from.
func (t Transition) From() State { return t.from }

// To returns the state that t leads to.
func (t Transition) To() State { return t.attr.State }

// Mask returns the attributes that t sets.
func (t Transition) Mask() Mask { return t.mask }

// Attributes returns the values that t sets. State is always To; other fields outside Mask are zero.
func (t Transition) Attributes() Attributes { return t.attr }

// String returns a form such as "UD RESET -> INIT: PKeyIndex=0, Port=1, QKey=0x7".
func (t Transition) String() string {
	if t.IsZero() {
		return "zero Transition"
	}
	name := edgeName(t.transport, t.from, t.To())
	values := t.attr.Describe(t.mask &^ MaskState)
	if values != "" {
		return name + ": " + values
	}
	return name
}
