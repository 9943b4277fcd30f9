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

	aboutAFailure    = regexp.MustCompile(`fail|error|invalid|unable|cannot|can't|could ?n[o']t`)
	aboutATransition = regexp.MustCompile(`modif|transition|mov(?:e|ing)|chang|rtr|rts|2init`)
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

// readLog returns one question for each distinct message in a log that it recognises.
func readLog(text string) (questions []Question, err error) {
	typed, _ := readPrefix(text)
	// If there is only one line, the user wants that line explained. In a longer log, vague words such
	// as "status 1" or "fatal error" count only if the line has other words about a completion.
	onlyLine := !strings.Contains(strings.TrimSpace(text), "\n")
	seen := map[string]bool{}
	number := 0
	for line := range strings.Lines(text) {
		number++
		if strings.Contains(line, "\x1b") {
			line = colour.ReplaceAllString(line, "")
		}
		line = strings.ToLower(strings.Join(strings.Fields(line), " "))
		q, found, lineErr := readLine(line, onlyLine)
		err = cmp.Or(err, lineErr)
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

// readLine returns the question in one line, if any. An error says why a line that is about verbs cannot be
// answered.
func readLine(line string, onlyLine bool) (q Question, found bool, err error) {
	q, isTransition := findTransition(line)
	status, isStatus, err := findStatus(line, onlyLine)
	isStatus = isStatus && err == nil
	switch {
	case isTransition && (!isStatus || q.States[1] != qpstate.Err): // a failed completion is why a QP goes to ERR
		return q, true, nil
	case strings.Contains(line, "ibv_modify_qp") && aboutAFailure.MatchString(line):
		return q, false, errors.New("the message does not say which move of the QP failed; name it, as in `sideway explain rtr`, or paste the call's C code")
	}
	return Question{Status: &status}, isStatus, err
}

// findTransition looks for a report that a QP could not be modified.
func findTransition(line string) (q Question, found bool) {
	aboutAQP := strings.Contains(line, "qp") || strings.Contains(line, "queue pair")
	if !aboutAQP || !aboutAFailure.MatchString(line) || !aboutATransition.MatchString(line) {
		return q, false
	}
	for _, name := range statesIn(line) {
		_, _ = q.addName(name) // the patterns match only states
	}
	if len(q.States) == 0 {
		return q, false
	}
	q.States, _ = transition(q.States) // there are two at most
	match := loggedTransport.FindStringSubmatch(line)
	if match != nil {
		_, _ = q.addName(match[1])
	}
	match = loggedMask.FindStringSubmatch(line)
	if match != nil {
		mask, err := qpstate.ParseMask(match[1] + match[2])
		if err == nil {
			q.Mask = &mask
		}
	}
	return q, true
}

// statesIn returns the names of the one or two QP states in a line.
func statesIn(line string) []string {
	match := twoStates.FindStringSubmatch(line)
	if match != nil && match[1] != "error" {
		return match[1:]
	}
	for _, match := range oneState.FindAllStringSubmatch(line, -1) {
		before := match[1]
		state := match[2]
		isVerb := before == "failed" || before == "unable"                               // "failed to init"
		isNoun := strings.HasPrefix(state, "err") && !strings.Contains(match[0], " to ") // "QP error"
		if !isVerb && !isNoun {
			return []string{state}
		}
	}
	return nil
}

// statusWords holds the text of each failed status, starting with status 1. Tools differ in whether they end
// it with "error", so that word is left off if two others remain.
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
func findStatus(line string, onlyLine bool) (status sideway.Status, found bool, err error) {
	if strings.Contains(line, "_wc_") && cStatus.MatchString(line) {
		status, err = sideway.ParseStatus(cStatus.FindString(line))
		return status, true, err
	}
	line = strings.ReplaceAll(line, "retry count ", "retry counter ")
	longest := "" // since some texts contain others
	for i, words := range statusWords {
		if len(words) > len(longest) && strings.Contains(line, words) {
			status = sideway.Status(i + 1)
			longest = words
		}
	}
	commonWords := strings.HasSuffix(longest, " error") || longest == "response timeout" || longest == "bad response"
	if longest != "" && (onlyLine || !commonWords || aboutACompletion.MatchString(line)) {
		return status, true, nil
	}
	if !strings.Contains(line, "status") && !strings.Contains(line, "completion") || otherStatus.MatchString(line) {
		return 0, false, nil
	}
	match := loggedStatus.FindStringSubmatch(line)
	switch {
	case match != nil && onlyLine:
		status, err = sideway.ParseStatus(match[1])
		return status, true, err
	case match != nil:
		status, err = sideway.ParseStatus(match[1])
		return status, err == nil && status != sideway.StatusSuccess && aboutACompletion.MatchString(line), nil
	case onlyLine && strings.HasPrefix(line, "status"):
		status, err = sideway.ParseStatus(strings.TrimPrefix(line, "status"))
		return status, true, err
	}
	return 0, false, nil
}
