package explain

// C code is read from top to bottom, as far as it takes to know the state and the mask of each call
// that modifies a QP. Variables are followed through =, |= and &= ~. One that was set in a branch
// is unknown once the branch has ended. A call that uses an unknown value gets a note, and no verdict.

import (
	"cmp"
	"math/bits"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
)

var (
	maskName    = regexp.MustCompile(`\bIBV?_QP_[A-Z]`)
	modifyName  = regexp.MustCompile(`ibv?_(?:exp_)?modify_qp(?:_ex)?\b`)
	notModifies = regexp.MustCompile(`^(?:if|while|for|switch|return|sizeof|assert)$|query|print`)
	// castWords may stand in a mask without changing it.
	castWords = []string{"(", ")", "|", "int", "unsigned", "uint32_t", "enum", "ibv_qp_attr_mask", "static_cast", "<", ">"}

	errInBranch = errors.New("it depends on a branch")
)

// variable is what the code has assigned to a mask, or to the state in a struct ibv_qp_attr.
type variable struct {
	mask    qpstate.Mask
	state   qpstate.State
	named   bool  // the mask was written with IBV_QP_ names, and so is not just any number
	unknown error // why the value could not be worked out
	depth   int   // of the block with the assignment
}

// field names the member qp_state or cur_qp_state of one struct.
type field struct{ owner, name string }

// call is one call that modifies a QP. qp is the text of its first argument.
type call struct {
	Question
	qp string
}

// codeReader holds what is known at the current point of the code.
type codeReader struct {
	tokens
	masks  map[string]*variable
	states map[field]*variable
	// inBlocks are the variables that were assigned in blocks that are still open, innermost last.
	inBlocks []*variable
	// braces has an entry for each open brace: true for a block, and false for an initializer.
	braces []bool
	depth  int
	// inBareBranch is set in a statement that follows an if or an else with no braces.
	inBareBranch bool
	lastAssigned string // the latest name that was assigned to, and so the owner of an initializer
	stateOwner   string // the latest struct whose state was assigned

	transports []qpstate.Transport
	calls      []call
	assigned   []call // the masks that were assigned, for code that has no call
}

// readCode returns the questions in C code. It returns none, and no error, if the text is not C code about
// the attributes of a QP.
func readCode(text string) ([]Question, error) {
	if !strings.ContainsAny(text, "=;(#") || !maskName.MatchString(text) && !modifyName.MatchString(text) {
		return nil, nil
	}
	typed, text := readPrefix(text)
	r := codeReader{tokens: tokenize(text), masks: map[string]*variable{}, states: map[field]*variable{}}
	for i := range r.text {
		r.read(i)
	}
	if len(r.calls) == 0 {
		r.calls = r.assigned
	}
	return r.questions(typed)
}

// read takes in the token at index i.
func (r *codeReader) read(i int) {
	text := r.at(i)
	next := r.at(i + 1)
	switch {
	case text == "{":
		isBlock := next != "." && r.at(i-1) != "="
		r.braces = append(r.braces, isBlock)
		if isBlock {
			r.depth++
			r.inBareBranch = false
		}
	case text == "}" && len(r.braces) > 0:
		if r.braces[len(r.braces)-1] {
			r.endBranch()
			r.depth--
		}
		r.braces = r.braces[:len(r.braces)-1]
	case text == "case" || text == "default":
		r.endBranch()
	case text == "if" || text == "else":
		r.inBareBranch = true
	case text == ";":
		r.inBareBranch = false
	case strings.HasPrefix(text, "IBV_QPT_") || strings.HasPrefix(text, "IB_QPT_"):
		transport, err := qpstate.ParseTransport(text)
		if err == nil && !slices.Contains(r.transports, transport) {
			r.transports = append(r.transports, transport)
		}
	case !cName.MatchString(text):
	case next == "=" && (text == "qp_state" || text == "cur_qp_state"):
		r.assignState(i)
	case slices.Contains([]string{"=", "|=", "&=", "^=", "+=", "-="}, next):
		r.assignMask(i)
	case next == "(":
		r.readCall(i)
	}
}

// endBranch marks as unknown what was assigned in the innermost block.
func (r *codeReader) endBranch() {
	for len(r.inBlocks) > 0 && r.inBlocks[len(r.inBlocks)-1].depth >= r.depth {
		r.inBlocks[len(r.inBlocks)-1].unknown = errInBranch
		r.inBlocks = r.inBlocks[:len(r.inBlocks)-1]
	}
}

// assign returns the variable for a value that is assigned at the current point.
func (r *codeReader) assign(v variable) *variable {
	v.depth = r.depth
	if r.inBareBranch {
		v.unknown = errInBranch
	}
	if r.depth > 0 {
		r.inBlocks = append(r.inBlocks, &v)
	}
	return &v
}

func (r *codeReader) assignState(i int) {
	r.stateOwner = r.lastAssigned
	isMember := r.at(i-1) == "." || r.at(i-1) == "->"
	if isMember && cName.MatchString(r.at(i-2)) {
		r.stateOwner = r.at(i - 2)
	}
	r.states[field{r.stateOwner, r.at(i)}] = r.assign(stateOf(r.expression(i + 2)))
}

func stateOf(expr []string) variable {
	name := lastName(expr)
	state, err := qpstate.ParseState(name)
	if err != nil || !strings.Contains(name, "_QPS_") || slices.Contains(expr, "?") {
		return variable{unknown: errors.New("it is no IBV_QPS_ constant")}
	}
	return variable{state: state}
}

func (r *codeReader) assignMask(i int) {
	name := r.at(i)
	operator := r.at(i + 1)
	expr := r.expression(i + 2)
	if r.at(i-1) != "." {
		r.lastAssigned = name
	}
	v := r.maskOf(expr)
	if operator != "=" {
		v = r.combine(name, operator, expr)
	}
	r.masks[name] = r.assign(v)
	if !v.named || v.unknown != nil && slices.Contains(expr, "(") { // such as the result of a call
		return
	}
	if operator != "=" && len(r.assigned) > 0 {
		r.assigned = r.assigned[:len(r.assigned)-1] // this assignment completes that one
	}
	r.assigned = append(r.assigned, r.callWith(i, r.stateOwner, *r.masks[name]))
}

// combine returns the result of a compound assignment, such as |=.
func (r *codeReader) combine(name, operator string, expr []string) variable {
	before := r.maskOf([]string{name})
	clears := operator == "&=" && len(expr) > 1 && expr[0] == "~" && (len(expr) == 2 || expr[1] == "(")
	if clears {
		expr = expr[1:]
	}
	v := r.maskOf(expr)
	v.named = v.named || before.named
	v.unknown = cmp.Or(before.unknown, v.unknown)
	switch {
	case clears:
		v.mask = before.mask &^ v.mask
	case operator == "|=":
		v.mask |= before.mask
	default:
		v.unknown = errArithmetic
	}
	return v
}

// maskOf evaluates an expression of names, numbers and variables that are joined by |.
func (r *codeReader) maskOf(expr []string) (v variable) {
	for _, text := range expr {
		var term variable
		known := r.masks[text]
		switch {
		case slices.Contains(castWords, text):
		case known != nil:
			term = *known
		case maskName.MatchString(text) || cNumber.MatchString(text):
			term.named = maskName.MatchString(text)
			term.mask, term.unknown = parseBits(text)
		case cName.MatchString(text):
			term.unknown = errors.Errorf("%.60s is not set in this code", text)
		case text == "?" || text == ":":
			term.unknown = errInBranch
		default:
			term.unknown = errArithmetic
		}
		v.mask = v.mask | term.mask
		v.named = v.named || term.named
		v.unknown = cmp.Or(v.unknown, term.unknown)
	}
	if strings.Contains(strings.Join(expr, ""), "<<") {
		v.unknown = errArithmetic
	}
	return v
}

// readCall records the call at token i if it is of ibv_modify_qp, or of a function of the program's own
// whose last argument is a mask.
func (r *codeReader) readCall(i int) {
	args := r.arguments(i + 1)
	mask := r.maskOf(args[len(args)-1])
	isModifyQP := modifyName.MatchString(r.at(i)) && len(args) >= 3 && len(args[0]) > 0 && args[0][0] != "struct"
	switch {
	case isModifyQP:
		mask = r.maskOf(args[2])
	case !mask.named || mask.unknown != nil || notModifies.MatchString(r.at(i)):
		return
	}
	owner := r.stateOwner
	if len(args) > 1 {
		attr := args[min(len(args)-2, 1)]
		at := slices.Index(attr, "qp_state")
		if at >= 0 { // a compound literal
			state := stateOf(attr[min(at+2, len(attr)):min(at+3, len(attr))])
			owner = ""
			r.states[field{owner, "qp_state"}] = &state
		} else if isModifyQP || r.states[field{lastName(attr), "qp_state"}] != nil {
			owner = lastName(attr)
		}
	}
	c := r.callWith(i, owner, mask)
	c.qp = strings.Join(args[0], "")
	r.calls = append(r.calls, c)
	delete(r.states, field{owner, "cur_qp_state"})
}

// callWith returns the call at token i, with a mask and the states that the struct named owner holds at this
// point.
func (r *codeReader) callWith(i int, owner string, mask variable) (c call) {
	c.Line = r.line[i]
	if mask.unknown == nil {
		c.Mask = &mask.mask
	} else {
		c.Note = "the mask is not judged: " + mask.unknown.Error()
	}
	from := r.states[field{owner, "cur_qp_state"}]
	to := r.states[field{owner, "qp_state"}]
	switch {
	case to == nil:
	case to.unknown != nil:
		c.Note = cmp.Or(c.Note, "the state is not known: "+to.unknown.Error())
	case from != nil && from.unknown == nil:
		c.States = []qpstate.State{from.state, to.state}
	default:
		c.States = []qpstate.State{to.state}
	}
	return c
}

// questions turns the calls into questions, by finding the transport of each and the state that it starts
// from. typed is what the user typed in front of the code.
func (r *codeReader) questions(typed Question) (questions []Question, err error) {
	if len(r.calls) > 1 && len(typed.States) > 0 {
		return nil, errors.New("the code has several calls, each with its own state; name only the transport")
	}
	transports := r.candidateTransports(typed.Transport)
	reached := map[string]qpstate.State{}
	for _, c := range r.calls {
		q := c.Question
		q.States = joinStates(typed.States, q.States)
		origins := q.States[:min(len(q.States), 1)]
		if len(q.States) == 1 {
			origins = []qpstate.State{usualOrigin(q.States[0])}
			before, found := reached[c.qp]
			if found {
				origins = append(origins, before)
			}
		}
		q.States, err = transition(q.States)
		if err != nil {
			return nil, err
		}
		if len(transports) == 1 {
			q.Transport = transports[0]
		}
		if len(q.States) > 0 {
			q = bestFit(q, transports, origins)
			reached[c.qp] = q.States[1]
		}
		questions = append(questions, q)
	}
	if len(questions) == 1 && questions[0].Mask == nil && len(questions[0].States) == 0 {
		return nil, errors.New(questions[0].Note)
	}
	return questions, nil
}

// candidateTransports returns the transports that the code may be about. If nothing names one, the list
// holds only 0.
func (r *codeReader) candidateTransports(typed qpstate.Transport) []qpstate.Transport {
	hasQKey := func(c call) bool { return c.Mask != nil && c.Mask.Has(qpstate.MaskQKey) }
	switch {
	case typed == 0 && len(r.transports) > 0:
		return r.transports
	case typed == 0 && len(r.calls) > 1 && slices.ContainsFunc(r.calls, hasQKey):
		return []qpstate.Transport{qpstate.UD, qpstate.RC}
	}
	return []qpstate.Transport{typed}
}

// bestFit gives q the transport for which its mask has the fewest mistakes. The starting state is the first
// of origins, unless the mask is exactly right for a later one.
func bestFit(q Question, transports []qpstate.Transport, origins []qpstate.State) Question {
	if q.Mask == nil {
		return q
	}
	to := q.States[1]
	for i, from := range origins {
		mistakes := func(t qpstate.Transport) int { return countMistakes(cmp.Or(t, qpstate.RC), from, to, *q.Mask) }
		nearest := slices.MinFunc(transports, func(a, b qpstate.Transport) int { return mistakes(a) - mistakes(b) })
		if i == 0 || mistakes(nearest) == 0 {
			q.Transport = nearest
			q.States = []qpstate.State{from, to}
		}
		if mistakes(nearest) == 0 {
			break
		}
	}
	return q
}

func countMistakes(transport qpstate.Transport, from, to qpstate.State, mask qpstate.Mask) int {
	var wrong *qpstate.Error
	if !errors.As(qpstate.Check(transport, from, to, mask), &wrong) {
		return 0
	}
	return max(bits.OnesCount32(uint32(wrong.Missing|wrong.Surplus)), 1) // an illegal edge has neither
}

// joinStates returns the typed states followed by those of the code. Typed states that only repeat those of
// the code are dropped.
func joinStates(typed, coded []qpstate.State) []qpstate.State {
	n := min(len(typed), len(coded))
	if slices.Equal(typed[len(typed)-n:], coded[len(coded)-n:]) {
		typed = typed[:len(typed)-n]
	}
	return slices.Concat(typed, coded)
}
