package qpstate

import "slices"

// Rule says which attributes a transition takes. Any other is surplus. [MaskState] is required when
// the state changes, and optional when it does not.
type Rule struct {
	Required Mask `json:"required"`
	Optional Mask `json:"optional"`
}

// Allowed returns the required and optional attributes together.
func (r Rule) Allowed() Mask { return r.Required | r.Optional }

// Edge is a legal transition and its rule.
type Edge struct {
	From State `json:"from"`
	To   State `json:"to"`
	Rule
}

// rules holds an edge's rule, less MaskState, for each transport. Those left out take no attribute.
type rules [XRCRecv + 1]Rule

// Groups of attributes that several rules share.
const (
	portAttrs      = MaskPKeyIndex | MaskPort
	peerAttrs      = MaskAddressVector | MaskPathMTU | MaskDestQPNum | MaskRQPSN
	responderAttrs = MaskMaxDestReadAtomic | MaskMinRNRTimer
	requesterAttrs = MaskTimeout | MaskRetryCount | MaskRNRRetry | MaskMaxReadAtomic
	optionalToRTR  = MaskAccess | MaskAltPath | MaskPKeyIndex
	optionalToRTS  = MaskCurrentState | MaskAccess | MaskAltPath | MaskPathMigrationState
	optionalInSQD  = optionalToRTR | MaskPathMigrationState
	// Linux adds MaskPort to a transition that sets an address, so it refuses a new address wherever it
	// refuses a new port.
	newPathAttrs = MaskAddressVector | MaskPort
)

// stateOnly is the rule of an edge that takes nothing but the state.
var stateOnly = &rules{}

// table is the state machine, as Linux enforces it: table[from][to] is nil where there is no edge.
// Check, Build, the typed steps and docs/state-machine.md all come from here.
var table = [Err + 1][Err + 1]*rules{
	Reset: {
		Reset: stateOnly,
		Init: {
			RC:        {Required: portAttrs | MaskAccess},
			UC:        {Required: portAttrs | MaskAccess},
			UD:        {Required: portAttrs | MaskQKey},
			RawPacket: {Required: MaskPort},
			XRCSend:   {Required: portAttrs | MaskAccess},
			XRCRecv:   {Required: portAttrs | MaskAccess},
		},
	},
	Init: {
		Reset: stateOnly,
		Err:   stateOnly,
		Init: {
			RC:      {Optional: portAttrs | MaskAccess},
			UC:      {Optional: portAttrs | MaskAccess},
			UD:      {Optional: portAttrs | MaskQKey},
			XRCSend: {Optional: portAttrs | MaskAccess},
			XRCRecv: {Optional: portAttrs | MaskAccess},
		},
		RTR: {
			RC:      {Required: peerAttrs | responderAttrs, Optional: optionalToRTR},
			UC:      {Required: peerAttrs, Optional: optionalToRTR},
			UD:      {Optional: MaskPKeyIndex | MaskQKey},
			XRCSend: {Required: peerAttrs, Optional: optionalToRTR},
			XRCRecv: {Required: peerAttrs | responderAttrs, Optional: optionalToRTR},
		},
	},
	RTR: {
		Reset: stateOnly,
		Err:   stateOnly,
		RTS: {
			RC:        {Required: MaskSQPSN | requesterAttrs, Optional: optionalToRTS | MaskMinRNRTimer},
			UC:        {Required: MaskSQPSN, Optional: optionalToRTS},
			UD:        {Required: MaskSQPSN, Optional: MaskCurrentState | MaskQKey},
			RawPacket: {Optional: MaskRateLimit},
			XRCSend:   {Required: MaskSQPSN | requesterAttrs, Optional: optionalToRTS},
			XRCRecv:   {Required: MaskSQPSN | MaskTimeout, Optional: optionalToRTS | MaskMinRNRTimer},
		},
	},
	RTS: {
		Reset: stateOnly,
		Err:   stateOnly,
		RTS: {
			RC:        {Optional: optionalToRTS | MaskMinRNRTimer},
			UC:        {Optional: optionalToRTS},
			UD:        {Optional: MaskCurrentState | MaskQKey},
			RawPacket: {Optional: MaskRateLimit},
			XRCSend:   {Optional: optionalToRTS},
			XRCRecv:   {Optional: optionalToRTS | MaskMinRNRTimer},
		},
		SQD: {
			RC:      {Optional: MaskSQDAsyncNotify},
			UC:      {Optional: MaskSQDAsyncNotify},
			UD:      {Optional: MaskSQDAsyncNotify},
			XRCSend: {Optional: MaskSQDAsyncNotify},
			XRCRecv: {Optional: MaskSQDAsyncNotify},
		},
	},
	SQD: {
		Reset: stateOnly,
		Err:   stateOnly,
		RTS: {
			RC:      {Optional: optionalToRTS | MaskMinRNRTimer},
			UC:      {Optional: optionalToRTS},
			UD:      {Optional: MaskCurrentState | MaskQKey},
			XRCSend: {Optional: optionalToRTS},
			XRCRecv: {Optional: optionalToRTS | MaskMinRNRTimer},
		},
		SQD: {
			RC:      {Optional: optionalInSQD | newPathAttrs | requesterAttrs | responderAttrs},
			UC:      {Optional: optionalInSQD},
			UD:      {Optional: MaskPKeyIndex | MaskQKey},
			XRCSend: {Optional: optionalInSQD | newPathAttrs | requesterAttrs},
			XRCRecv: {Optional: optionalInSQD | newPathAttrs | MaskTimeout | responderAttrs},
		},
	},
	SQE: {
		Reset: stateOnly,
		Err:   stateOnly,
		RTS: {
			UC: {Optional: MaskCurrentState | MaskAccess},
			UD: {Optional: MaskCurrentState | MaskQKey},
		},
	},
	Err: {
		Reset: stateOnly,
		Err:   stateOnly,
	},
}

// Lookup returns the rule of a transition. It reports false if there is no such edge.
func Lookup(t Transport, from, to State) (Rule, bool) {
	if !t.Valid() || !from.Valid() || !to.Valid() || table[from][to] == nil {
		return Rule{}, false
	}
	rule := table[from][to][t]
	if from == to {
		rule.Optional |= MaskState
	} else {
		rule.Required |= MaskState
	}
	return rule, true
}

// Edges returns every legal transition of a transport, ordered by From and then To.
func Edges(t Transport) []Edge {
	var edges []Edge
	for _, from := range States() {
		for _, to := range States() {
			if rule, ok := Lookup(t, from, to); ok {
				edges = append(edges, Edge{From: from, To: to, Rule: rule})
			}
		}
	}
	return edges
}

// Route returns the shortest way from one state to another in one or more transitions, with both ends
// included: from Reset to RTS it is Reset, Init, RTR, RTS. It returns nil if there is none, as for
// [SQE], which only the device can enter.
func Route(t Transport, from, to State) []State {
	var seen [Err + 1]bool
	for queue := [][]State{{from}}; len(queue) > 0; queue = queue[1:] {
		route := queue[0]
		for _, next := range States() {
			if _, ok := Lookup(t, route[len(route)-1], next); !ok || seen[next] {
				continue
			}
			longer := append(slices.Clone(route), next)
			if next == to {
				return longer
			}
			seen[next] = true
			queue = append(queue, longer)
		}
	}
	return nil
}
