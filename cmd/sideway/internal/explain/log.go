package explain

import (
	"cmp"
	"regexp"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// The patterns are for lines in lower case, with single spaces.
const stateName = `(?:ibv?_qps_)?(rst|reset|init|rtr|rts|sqd|sqe|sqerr|error|err)`

var (
	colour = regexp.MustCompile(`\x1b\[[0-9;]*m`)

	aboutAFailure = regexp.MustCompile(`fail|error|invalid|unable|cannot|can't|could ?n[o']t`)
	aboutAMove    = regexp.MustCompile(`modif|transition|mov(?:e|ing)|chang|rtr|rts|2init`)
	// twoStates finds INIT2RTR_QP, "from INIT to RTR", "INIT->RTR" and "curr state INIT, next state RTR".
	twoStates = regexp.MustCompile(`\b` + stateName + `(?:2|_to_| to | ?-+> ?|,? next state )` + stateName + `(?:_qp)?\b`)
	// oneState finds "QP 9 to RTR", "modify_qp_to_rtr" and "ibv_modify_qp(RTR)".
	oneState        = regexp.MustCompile(`(?:qp|queue pair)(?:.*?(\w*) to (?:the )?(?:state )?|_to_|\w* ?[(\[]|:? )` + stateName + `\b`)
	loggedMask      = regexp.MustCompile(`\b(?:attr_)?mask ?[=: ] ?(0x[0-9a-f]+)\b|(ibv?_qp_\w+(?: ?\| ?ibv?_qp_\w+)+)`)
	loggedTransport = regexp.MustCompile(`\b(rc|uc|ud) qp`)

	cStatus = regexp.MustCompile(`\bibv?_wc_\w+_err\b`)
	// A negative status, or the error of anything but a completion, is an errno.
	loggedStatus     = regexp.MustCompile(`(?:\bstatus|_status|\bcompletion\b.*\bwith error)(?:\W{0,3}[^\w-])?(0x[0-9a-f]+|\d+)\b`)
	aboutACompletion = regexp.MustCompile(`\bwc|\bcq|completion|wr_id|opcode|vend[oe]r.err|synd`)
	otherStatus      = regexp.MustCompile(`cm.event|exit(?:ed with)? status|http`)
)

// readLog returns a question for each different message that it knows.
func readLog(text string) (questions []Question, err error) {
	typed, _ := readPrefix(text)
	// A line that is pasted by itself is the one that its user wants explained. Among many,
	// a "status 1" or "fatal error" counts only beside other words about a completion.
	alone := !strings.Contains(strings.TrimSpace(text), "\n")
	seen, number := map[string]bool{}, 0
	for line := range strings.Lines(text) {
		number++
		if strings.Contains(line, "\x1b") {
			line = colour.ReplaceAllString(line, "")
		}
		line = strings.ToLower(strings.Join(strings.Fields(line), " "))
		q, found, unread := readLine(line, alone)
		err = cmp.Or(err, unread)
		if !found {
			continue
		}
		if q.Status == nil {
			q.Transport = cmp.Or(typed.Transport, q.Transport)
		}
		if !seen[q.String()] {
			seen[q.String()] = true
			q.Line = number
			questions = append(questions, q)
		}
	}
	if len(questions) > 0 {
		return questions, nil
	}
	return nil, err
}

func readLine(line string, alone bool) (q Question, found bool, err error) {
	q, isMove := findMove(line)
	status, isStatus, err := findStatus(line, alone)
	isStatus = isStatus && err == nil
	switch {
	case isMove && (!isStatus || q.States[1] != qpstate.Err): // a failed completion is why a QP goes to ERR
		return q, true, nil
	case strings.Contains(line, "ibv_modify_qp") && aboutAFailure.MatchString(line):
		return q, false, errors.New("the message does not say which move of the QP failed; name it, as in `sideway explain rtr`, or paste the call's C code")
	}
	return Question{Status: &status}, isStatus, err
}

func findMove(line string) (q Question, found bool) {
	aboutAQP := strings.Contains(line, "qp") || strings.Contains(line, "queue pair")
	if !aboutAQP || !aboutAFailure.MatchString(line) || !aboutAMove.MatchString(line) {
		return q, false
	}
	for _, name := range statesIn(line) {
		_, _ = q.addName(name) // the patterns match only states
	}
	if len(q.States) == 0 {
		return q, false
	}
	q.States, _ = transition(q.States) // there are two at most
	if match := loggedTransport.FindStringSubmatch(line); match != nil {
		_, _ = q.addName(match[1])
	}
	if match := loggedMask.FindStringSubmatch(line); match != nil {
		if mask, err := qpstate.ParseMask(match[1] + match[2]); err == nil {
			q.Mask = &mask
		}
	}
	return q, true
}

func statesIn(line string) []string {
	if match := twoStates.FindStringSubmatch(line); match != nil && match[1] != "error" {
		return match[1:]
	}
	for _, match := range oneState.FindAllStringSubmatch(line, -1) {
		before, state := match[1], match[2]
		isVerb := before == "failed" || before == "unable"                               // "failed to init"
		isNoun := strings.HasPrefix(state, "err") && !strings.Contains(match[0], " to ") // "QP error"
		if !isVerb && !isNoun {
			return []string{state}
		}
	}
	return nil
}

// statusWords are the texts of the failures. Tools differ in a final "error", so it is left off
// where two words remain.
var statusWords = func() (words []string) {
	for s := sideway.StatusSuccess + 1; s.VerbsName() != ""; s++ {
		text := strings.ToLower(s.String())
		short := strings.TrimSuffix(text, " error")
		if strings.Contains(short, " ") {
			text = short
		}
		words = append(words, text)
	}
	return words
}()

// findStatus looks for a status by its name, its words or its number.
func findStatus(line string, alone bool) (status sideway.Status, found bool, err error) {
	if strings.Contains(line, "_wc_") && cStatus.MatchString(line) {
		status, err = sideway.ParseStatus(cStatus.FindString(line))
		return status, true, err
	}
	line = strings.ReplaceAll(line, "retry count ", "retry counter ")
	longest := "" // since some texts contain others
	for i, words := range statusWords {
		if len(words) > len(longest) && strings.Contains(line, words) {
			status, longest = sideway.Status(i+1), words
		}
	}
	commonWords := strings.HasSuffix(longest, " error") || longest == "response timeout" || longest == "bad response"
	if longest != "" && (alone || !commonWords || aboutACompletion.MatchString(line)) {
		return status, true, nil
	}
	if !strings.Contains(line, "status") && !strings.Contains(line, "completion") || otherStatus.MatchString(line) {
		return 0, false, nil
	}
	match := loggedStatus.FindStringSubmatch(line)
	switch {
	case match != nil && alone:
		status, err = sideway.ParseStatus(match[1])
		return status, true, err
	case match != nil:
		status, err = sideway.ParseStatus(match[1])
		return status, err == nil && status != sideway.StatusSuccess && aboutACompletion.MatchString(line), nil
	case alone && strings.HasPrefix(line, "status"):
		status, err = sideway.ParseStatus(strings.TrimPrefix(line, "status"))
		return status, true, err
	}
	return 0, false, nil
}
