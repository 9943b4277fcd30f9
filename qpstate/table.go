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
	binding   = MaskPKeyIndex | MaskPort
	peer      = MaskAddressVector | MaskPathMTU | MaskDestQPNum | MaskRQPSN
	responder = MaskMaxDestReadAtomic | MaskMinRNRTimer
	requester = MaskTimeout | MaskRetryCount | MaskRNRRetry | MaskMaxReadAtomic
	early     = MaskAccess | MaskAltPath | MaskPKeyIndex
	live      = MaskCurrentState | MaskAccess | MaskAltPath | MaskPathMigrationState
	paused    = early | MaskPathMigrationState
	// Linux adds the port to a new address, so the one is refused wherever the other is.
	repath = MaskAddressVector | MaskPort
)

// bare is the rule of an edge that takes nothing but the state.
var bare = &rules{}

// table is the state machine, as Linux enforces it: table[from][to] is nil where there is no edge.
// Check, Build, the typed steps and docs/state-machine.md all come from here.
var table = [Err + 1][Err + 1]*rules{
	Reset: {
		Reset: bare,
		Init: {
			RC:        {Required: binding | MaskAccess},
			UC:        {Required: binding | MaskAccess},
			UD:        {Required: binding | MaskQKey},
			RawPacket: {Required: MaskPort},
			XRCSend:   {Required: binding | MaskAccess},
			XRCRecv:   {Required: binding | MaskAccess},
		},
	},
	Init: {
		Reset: bare,
		Err:   bare,
		Init: {
			RC:      {Optional: binding | MaskAccess},
			UC:      {Optional: binding | MaskAccess},
			UD:      {Optional: binding | MaskQKey},
			XRCSend: {Optional: binding | MaskAccess},
			XRCRecv: {Optional: binding | MaskAccess},
		},
		RTR: {
			RC:      {Required: peer | responder, Optional: early},
			UC:      {Required: peer, Optional: early},
			UD:      {Optional: MaskPKeyIndex | MaskQKey},
			XRCSend: {Required: peer, Optional: early},
			XRCRecv: {Required: peer | responder, Optional: early},
		},
	},
	RTR: {
		Reset: bare,
		Err:   bare,
		RTS: {
			RC:        {Required: MaskSQPSN | requester, Optional: live | MaskMinRNRTimer},
			UC:        {Required: MaskSQPSN, Optional: live},
			UD:        {Required: MaskSQPSN, Optional: MaskCurrentState | MaskQKey},
			RawPacket: {Optional: MaskRateLimit},
			XRCSend:   {Required: MaskSQPSN | requester, Optional: live},
			XRCRecv:   {Required: MaskSQPSN | MaskTimeout, Optional: live | MaskMinRNRTimer},
		},
	},
	RTS: {
		Reset: bare,
		Err:   bare,
		RTS: {
			RC:        {Optional: live | MaskMinRNRTimer},
			UC:        {Optional: live},
			UD:        {Optional: MaskCurrentState | MaskQKey},
			RawPacket: {Optional: MaskRateLimit},
			XRCSend:   {Optional: live},
			XRCRecv:   {Optional: live | MaskMinRNRTimer},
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
		Reset: bare,
		Err:   bare,
		RTS: {
			RC:      {Optional: live | MaskMinRNRTimer},
			UC:      {Optional: live},
			UD:      {Optional: MaskCurrentState | MaskQKey},
			XRCSend: {Optional: live},
			XRCRecv: {Optional: live | MaskMinRNRTimer},
		},
		SQD: {
			RC:      {Optional: paused | repath | requester | responder},
			UC:      {Optional: paused},
			UD:      {Optional: MaskPKeyIndex | MaskQKey},
			XRCSend: {Optional: paused | repath | requester},
			XRCRecv: {Optional: paused | repath | MaskTimeout | responder},
		},
	},
	SQE: {
		Reset: bare,
		Err:   bare,
		RTS: {
			UC: {Optional: MaskCurrentState | MaskAccess},
			UD: {Optional: MaskCurrentState | MaskQKey},
		},
	},
	Err: {
		Reset: bare,
		Err:   bare,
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
