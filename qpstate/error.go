package qpstate

import (
	"errors"
	"fmt"
	"strings"
)

// Error is everything that is wrong with a transition. [Check] and every Build return one, which
// errors.As finds. No device has seen the transition.
type Error struct {
	Transport Transport `json:"transport"`
	From      State     `json:"from"`
	To        State     `json:"to"`

	// IWARP says that the transition is wrong only on iWARP; see [CheckIWARP].
	IWARP bool `json:"iwarp,omitempty"`

	// IllegalEdge says that no single transition leads from From to To. Route is then the result
	// of [Route], and Missing and Surplus are empty.
	IllegalEdge bool    `json:"illegal_edge,omitempty"`
	Route       []State `json:"route,omitempty"`

	Missing Mask           `json:"missing,omitempty"` // required, and not set
	Surplus Mask           `json:"surplus,omitempty"` // set, and not allowed
	Invalid []InvalidValue `json:"invalid,omitempty"` // set to a value that no device takes
}

// InvalidValue is an attribute whose value is refused.
type InvalidValue struct {
	Attribute Mask `json:"attribute"`
	// Reason follows the attribute's name in a message: "32 is out of range: use 0 to 31".
	Reason string `json:"reason"`
}

// Error returns one line with every problem and its remedy. Attributes go by the names of their setters.
func (e *Error) Error() string {
	var problems []string
	if e.IllegalEdge {
		problems = append(problems, e.edgeProblem())
	}
	if e.Missing != 0 {
		problems = append(problems, "missing "+listAndRemedy(e.Missing, "set"))
	}
	if e.Surplus != 0 {
		problems = append(problems, "surplus "+listAndRemedy(e.Surplus, "remove"))
	}
	for _, v := range e.Invalid {
		problems = append(problems, fmt.Sprintf("%v %s", v.Attribute, v.Reason))
	}
	edge := edgeName(e.Transport, e.From, e.To)
	if e.IWARP {
		edge += " on iWARP"
	}
	return fmt.Sprintf("qpstate: %s: %s", edge, strings.Join(problems, "; "))
}

// Unwrap returns errors.ErrUnsupported for a transition that only iWARP lacks, and otherwise nil.
func (e *Error) Unwrap() error {
	if e.IWARP && e.IllegalEdge {
		return errors.ErrUnsupported
	}
	return nil
}

func (e *Error) edgeProblem() string {
	switch {
	case !e.Transport.Valid():
		return "unknown transport: use one of " + join(Transports(), ", ")
	case !e.From.Valid() || !e.To.Valid():
		return "unknown state: use one of " + join(States(), ", ")
	case e.IWARP && e.To == SQD:
		return "illegal transition: sends cannot be paused; stop posting and wait for the completions"
	case e.IWARP:
		return "illegal transition: only the connection manager connects a queue pair there; use package cm"
	case len(e.Route) == 0:
		return fmt.Sprintf("illegal transition: only the device enters %v; go to SQD to pause sends, or to ERR to flush them", e.To)
	case e.From == RTR && e.To == RTR:
		// A builder with no State asks for this in RTR. Its caller most likely wants RTS, and not a RESET.
		return "illegal transition: set State to RTS, where some attributes can change, or go " + join(e.Route, " -> ")
	default:
		return "illegal transition: go " + join(e.Route, " -> ")
	}
}

func listAndRemedy(attrs Mask, verb string) string {
	pronoun := "it"
	if attrs&(attrs-1) != 0 {
		pronoun = "them"
	}
	return fmt.Sprintf("%s (%s %s)", strings.ReplaceAll(attrs.String(), "|", ", "), verb, pronoun)
}

func edgeName(t Transport, from, to State) string { return fmt.Sprintf("%v %v -> %v", t, from, to) }

func join[T fmt.Stringer](values []T, separator string) string {
	names := make([]string, len(values))
	for i, v := range values {
		names[i] = v.String()
	}
	return strings.Join(names, separator)
}
