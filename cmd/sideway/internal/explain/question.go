// Package explain reads a question about verbs from what people paste out of C code and logs.
package explain

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// MaxLen is the longest text that is read.
const MaxLen = 64 << 10

// Question is about a completion status if Status is set, and otherwise about as much of a
// transition as was given.
type Question struct {
	Status    *sideway.Status
	Transport qpstate.Transport // 0 if none was named
	States    []qpstate.State   // none, or from and to
	Mask      *qpstate.Mask
}

var (
	comment = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*`)
	// A token is a word, and the "=" that assigns to it, if any.
	token = regexp.MustCompile(`([\pL\pN_.]+)(\s*=)?`)
	// Kernel logs join two states, as in INIT2RTR_QP.
	joinedStates = regexp.MustCompile(`(?i)\b(rst|reset|init|rtr|rts|sqd|sqe|sqerr)(?:2|_to_)(rst|reset|init|rtr|rts|sqd|err)(?:_qp)?\b`)
	cConstant    = regexp.MustCompile(`(?i)^IBV?_QP[ST]?_`)
	cMaskName    = regexp.MustCompile(`(?i)\bIBV?_QP_[A-Z]`)
	cNumber      = regexp.MustCompile(`(?i)^(0x[0-9a-f]+|\d+)[ul]*$`)
	arithmetic   = regexp.MustCompile(`~|<<|(^|[\s|])-\d|(_QP_\w+|\b\d\w*)\)?\s*[-&^]\s*\(?(IBV?_QP_|\d)`)
	// The tools of rdma-core and perftest name only the state, as in "Failed to modify QP 9 to RTR".
	loggedMove = regexp.MustCompile(`(?i)\bfailed to modify QP\b[^\n]*? to (init|rtr|rts)\b[^\n]*`)

	cStatus = regexp.MustCompile(`(?i)\bIBV?_WC_\w+_ERR\b`)
	// A negative status, or the error of anything but a completion, is an errno.
	loggedStatus = regexp.MustCompile(`(?i)(?:\bstatus|_status|\bcompletion\b.*\bwith error)(?:\W{0,3}[^\w-])?(0x[0-9a-f]+|\d+)\b`)

	fillers = []string{"to", "from", "transition", "qp", "int", "mask", "attr_mask", "qp_attr_mask", "flags"}
)

// Parse reads a question.
func Parse(text string) (Question, error) {
	if len(text) > MaxLen {
		return Question{}, errors.Errorf("the text is over the limit of %d bytes; give one call or one line", MaxLen)
	}
	if status, err := sideway.ParseStatus(text); err == nil {
		return Question{Status: &status}, nil
	}
	q, err := parseTransition(text)
	if err == nil {
		return q, nil
	}
	if status, found, err := findStatus(text); found {
		return Question{Status: &status}, err
	}
	return Question{}, err
}

// findStatus looks for a status in a line of a log: by its name, its words or its number.
func findStatus(text string) (status sideway.Status, found bool, err error) {
	if name := cStatus.FindString(text); name != "" {
		status, err = sideway.ParseStatus(name)
		return status, true, err
	}
	lower := strings.ReplaceAll(strings.ToLower(text), "retry count ", "retry counter ")
	for s := sideway.StatusSuccess + 1; s.VerbsName() != ""; s++ {
		// Tools differ in a final "error". The longest wins, since some words contain others.
		words := strings.ToLower(s.String())
		if short := strings.TrimSuffix(words, " error"); strings.Contains(short, " ") {
			words = short
		}
		if strings.Contains(lower, words) && (!found || len(s.String()) > len(status.String())) {
			status, found = s, true
		}
	}
	if found {
		return status, true, nil
	}
	// The status of a connection manager's event is an errno, or a reason for a rejection.
	rest, found := strings.CutPrefix(strings.TrimSpace(lower), "status")
	if match := loggedStatus.FindStringSubmatch(text); match != nil && !strings.Contains(lower, "cm_event") {
		rest, found = match[1], true
	}
	if found {
		status, err = sideway.ParseStatus(strings.TrimSpace(rest))
	}
	return status, found, err
}

// reading is a transition, as far as it has been read.
type reading struct {
	Question
	// pasted says that the text ends in C code. That starts at the first word that is
	// assigned to or not understood, and from there on only constants count.
	pasted, code bool
	// assignee is the latest word that was assigned to, and coded the states that the code names.
	assignee string
	coded    []qpstate.State
}

func parseTransition(text string) (Question, error) {
	text = joinedStates.ReplaceAllString(comment.ReplaceAllString(text, " "), "IBV_QPS_$1 IBV_QPS_$2")
	if !cMaskName.MatchString(text) {
		text = loggedMove.ReplaceAllString(text, "$1")
	}
	if arithmetic.MatchString(text) {
		return Question{}, errors.New("~, <<, &, ^ and - are not worked out; give the mask's value or its names")
	}
	r := reading{pasted: cMaskName.MatchString(text) && strings.ContainsAny(text, "=;(")}
	for _, match := range token.FindAllStringSubmatch(text, -1) {
		if err := r.word(strings.Trim(match[1], "."), match[2] != ""); err != nil {
			return Question{}, err
		}
	}
	switch r.States = joinStates(r.States, r.coded); len(r.States) {
	case 0:
		if r.Transport == 0 && r.Mask == nil {
			return Question{}, errors.New("nothing to explain; give a transition, a mask or a completion status")
		}
	case 1:
		r.States = []qpstate.State{usualOrigin(r.States[0]), r.States[0]}
	case 2:
	default:
		return Question{}, errors.Errorf("%d states are named; give one transition, with a state to go from and one to go to", len(r.States))
	}
	return r.Question, nil
}

// joinStates puts the states that were typed before those of the code, unless both end alike.
func joinStates(typed, coded []qpstate.State) []qpstate.State {
	n := min(len(typed), len(coded))
	if slices.Equal(typed[len(typed)-n:], coded[len(coded)-n:]) {
		typed = typed[:len(typed)-n]
	}
	return append(typed, coded...)
}

func (r *reading) word(word string, assigned bool) error {
	if assigned {
		r.assignee = word
	}
	// The names of types, such as ibv_qp_attr, look like constants but for their case.
	constant := cConstant.MatchString(word) && (word == strings.ToUpper(word) || strings.HasPrefix(word, "IBV_QPS_") || r.knows(word))
	switch lower := strings.ToLower(word); {
	case constant:
	case r.code || word == "":
		return nil
	case assigned && r.pasted:
		r.code = true
		return nil
	case slices.Contains(fillers, lower):
		return nil
	}
	if number := cNumber.FindStringSubmatch(word); number != nil {
		word = number[1]
	} else if transport, err := qpstate.ParseTransport(word); err == nil {
		if r.Transport != 0 && r.Transport != transport {
			return errors.Errorf("both %v and %v are named; give one transport", r.Transport, transport)
		}
		r.Transport = transport
		return nil
	} else if state, err := qpstate.ParseState(word); err == nil {
		switch {
		case !r.code:
			r.States = append(r.States, state)
		case strings.HasSuffix(r.assignee, "cur_qp_state"):
			r.coded = slices.Insert(r.coded, 0, state)
		default:
			r.coded = append(r.coded, state)
		}
		return nil
	}
	bits, err := qpstate.ParseMask(word)
	switch {
	case err == nil && r.Mask == nil:
		r.Mask = &bits
	case err == nil:
		*r.Mask |= bits
	case r.pasted && !constant:
		r.code = true
	default:
		return errors.Errorf("%s is no transport, state, attribute, 32-bit mask or completion status", strconv.Quote(word[:min(len(word), 60)]))
	}
	return nil
}

func (*reading) knows(word string) bool {
	_, transport := qpstate.ParseTransport(word)
	_, state := qpstate.ParseState(word)
	_, mask := qpstate.ParseMask(word)
	return transport == nil || state == nil || mask == nil
}

// usualOrigin is the state that a QP most often comes from.
func usualOrigin(to qpstate.State) qpstate.State {
	if to >= qpstate.Init && to <= qpstate.RTS {
		return to - 1
	}
	return qpstate.RTS
}
