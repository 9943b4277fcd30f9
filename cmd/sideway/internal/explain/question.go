// Package explain reads questions about verbs from what people type, or paste out of C code and logs.
//
// Each of these three forms has its own reader. In a typed question every word must be understood.
// In C code (code.go) each call that modifies a QP is a question. In a log (log.go) each known
// message is one, and everything else is ignored.
package explain

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

const (
	// MaxLen is the longest text that is read.
	MaxLen = 64 << 20
	// A text above maxCodeLen can only be a log.
	maxCodeLen = 1 << 20
)

// Question is about a completion status if Status is set, and otherwise about as much of a
// transition as was given.
type Question struct {
	Status    *sideway.Status
	Transport qpstate.Transport // 0 if none was named
	States    []qpstate.State   // none, or from and to
	Mask      *qpstate.Mask
	// IWARP is set if the word "iwarp" was typed. The answer then follows iWARP's rules.
	IWARP bool

	// Line is where the question stands in pasted text, from 1.
	Line int
	// Note says why a call's mask or state could not be worked out.
	Note string
}

var (
	comment = regexp.MustCompile(`(?s)/\*.*?\*/|//[^\n]*`)
	word    = regexp.MustCompile(`[\pL\pN_.]+`)
	// leadingWord is a word at the start of a text, what separates it from the next, and an "=" after that.
	leadingWord = regexp.MustCompile(`^\s*(\w+)(?:[\s:,]|->)+(=?)`)
	// Kernel logs join two states, as in INIT2RTR_QP.
	joinedStates = regexp.MustCompile(`(?i)\b(rst|reset|init|rtr|rts|sqd|sqe|sqerr)(?:2|_to_)(rst|reset|init|rtr|rts|sqd|err)(?:_qp)?\b`)
	cNumber      = regexp.MustCompile(`(?i)^(0x[0-9a-f]+|\d+)[ul]*$`)
	arithmetic   = regexp.MustCompile(`~|<<|(^|[\s|])-\d|(_QP_\w+|\b\d\w*)\)?\s*[-&^]\s*\(?(IBV?_QP_|\d)`)

	lineEnds     = strings.NewReplacer("\r\n", "\n", "\r", "\n")
	ignoredWords = []string{"", "to", "from", "transition", "qp", "int", "mask", "attr_mask", "qp_attr_mask", "flags"}

	errArithmetic = errors.New("~, <<, &, ^ and - are not worked out; give the mask's value or its names")
)

// Parse returns the questions in a text, of which there is at least one.
func Parse(text string) ([]Question, error) {
	if len(text) > MaxLen {
		return nil, errors.Errorf("the text is over the limit of %d MiB; give the part with the failure", MaxLen>>20)
	}
	text = lineEnds.Replace(text)
	typedErr := errors.New("the text is too long for a question or for C code")
	if len(text) <= maxCodeLen {
		status, err := sideway.ParseStatus(text)
		if err == nil {
			return []Question{{Status: &status}}, nil
		}
		questions, err := readCode(text)
		if len(questions) > 0 || err != nil {
			return questions, err
		}
		var q Question
		q, typedErr = readTyped(text)
		if typedErr == nil {
			return []Question{q}, nil
		}
	}
	questions, err := readLog(text)
	switch {
	case len(questions) > 0 || err != nil:
		return questions, err
	case len(text) > maxCodeLen || strings.Contains(strings.TrimSpace(text), "\n"):
		return nil, errors.Errorf("no line has a completion status or a failed move of a QP; and %v", typedErr)
	}
	return nil, typedErr
}

// readTyped reads a question in which every word must be a transport, a state, an attribute or a number.
func readTyped(text string) (q Question, err error) {
	text = joinedStates.ReplaceAllString(comment.ReplaceAllString(text, " "), "$1 $2")
	numbers := 0
	for _, w := range word.FindAllString(text, -1) {
		w = strings.Trim(w, ".")
		if cNumber.MatchString(w) {
			numbers++
		}
		if err := q.addWord(w); err != nil {
			return q, err
		}
	}
	switch {
	case arithmetic.MatchString(text):
		return q, errArithmetic
	case numbers > 1 && !strings.Contains(text, "|"):
		return q, errors.New("there are several numbers; give one mask, or join its parts with |")
	case len(q.States) == 0 && q.Transport == 0 && q.Mask == nil && !q.IWARP:
		return q, errors.New("nothing to explain; give a transition, a mask or a completion status")
	}
	if q.IWARP && q.Transport != 0 && q.Transport != qpstate.RC {
		return q, errors.Errorf("iWARP has only RC queue pairs, and no %v", q.Transport)
	}
	q.States, err = transition(q.States)
	return q, err
}

func (q *Question) addWord(w string) error {
	if slices.Contains(ignoredWords, strings.ToLower(w)) {
		return nil
	}
	if strings.EqualFold(w, "iwarp") {
		q.IWARP = true
		return nil
	}
	named, err := q.addName(w)
	if named {
		return err
	}
	bits, err := parseBits(w)
	if err != nil {
		return err
	}
	if q.Mask == nil {
		q.Mask = new(qpstate.Mask)
	}
	*q.Mask |= bits
	return nil
}

// addName takes a word that names a transport or a state, and reports whether it does.
func (q *Question) addName(w string) (named bool, err error) {
	if cNumber.MatchString(w) {
		return false, nil
	}
	transport, err := qpstate.ParseTransport(w)
	if err == nil {
		if q.Transport != 0 && q.Transport != transport {
			return true, errors.Errorf("both %v and %v are named; give one transport", q.Transport, transport)
		}
		q.Transport = transport
		return true, nil
	}
	state, err := qpstate.ParseState(w)
	if err == nil {
		q.States = append(q.States, state)
		return true, nil
	}
	return false, nil
}

// parseBits reads the name of an attribute, or a number as C writes it.
func parseBits(w string) (qpstate.Mask, error) {
	bits, err := qpstate.ParseMask(cNumber.ReplaceAllString(w, "$1"))
	if err != nil {
		return 0, errors.Errorf("%s is no transport, state, attribute, 32-bit mask or completion status", strconv.Quote(w[:min(len(w), 60)]))
	}
	return bits, nil
}

// readPrefix returns the transport and states that were typed in front of pasted text.
func readPrefix(text string) (q Question, rest string) {
	for {
		match := leadingWord.FindStringSubmatch(text)
		if match == nil || match[2] != "" {
			return q, text
		}
		named, err := q.addName(match[1])
		if err != nil || !named && match[1] != "to" && match[1] != "from" {
			return q, text
		}
		text = strings.Repeat("\n", strings.Count(match[0], "\n")) + text[len(match[0]):]
	}
}

// transition returns the two states of a transition. If only the target is given, it adds the state that a
// QP most often comes from.
func transition(states []qpstate.State) ([]qpstate.State, error) {
	switch len(states) {
	case 0, 2:
		return states, nil
	case 1:
		return []qpstate.State{usualOrigin(states[0]), states[0]}, nil
	}
	return nil, errors.Errorf("%d states are named; give one transition, with a state to go from and one to go to", len(states))
}

func usualOrigin(to qpstate.State) qpstate.State {
	if to >= qpstate.Init && to <= qpstate.RTS {
		return to - 1
	}
	return qpstate.RTS
}

// String gives what is asked, such as "RC INIT RTR 0x181" or "status 12".
func (q Question) String() string {
	if q.Status != nil {
		return fmt.Sprint("status ", uint32(*q.Status))
	}
	var parts []string
	if q.Transport != 0 {
		parts = append(parts, q.Transport.String())
	}
	for _, state := range q.States {
		parts = append(parts, state.String())
	}
	if q.Mask != nil {
		parts = append(parts, fmt.Sprintf("%#x", uint32(*q.Mask)))
	}
	return strings.Join(parts, " ")
}
