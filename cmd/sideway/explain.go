package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/bits"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"github.com/spf13/cobra"

	"github.com/rdma/rdma/cmd/sideway/internal/explain"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

// explainReport has the first answer at its top, and all of them in Answers if there are several.
type explainReport struct {
	answerEntry
	Answers []answerEntry `json:"answers,omitempty"`
	outcome
}

type answerEntry struct {
	Line        int               `json:"line,omitempty"`
	Note        string            `json:"note,omitempty"`
	Problem     string            `json:"problem,omitempty"`
	Status      *statusEntry      `json:"status,omitempty"`
	Mask        *maskEntry        `json:"mask,omitempty"`
	Transitions []transitionEntry `json:"transitions,omitempty"`
}

type statusEntry struct {
	Number uint32 `json:"number"`
	Name   string `json:"name"`
	Text   string `json:"text"`
	Cause  string `json:"cause"`
	// OnIWARP says what is different about the status on iWARP, if anything is.
	OnIWARP string `json:"on_iwarp,omitempty"`
}

type maskEntry struct {
	Value   qpstate.Mask `json:"-"`
	Number  uint32       `json:"number"`
	Names   []string     `json:"names"`
	Setters []string     `json:"setters"`
}

// transitionEntry has a route if it is not legal, and a verdict if a mask was given.
type transitionEntry struct {
	Transport qpstate.Transport `json:"transport"`
	From      qpstate.State     `json:"from"`
	To        qpstate.State     `json:"to"`
	Legal     bool              `json:"legal"`
	Route     []qpstate.State   `json:"route,omitempty"`
	Required  *maskEntry        `json:"required,omitempty"`
	Optional  *maskEntry        `json:"optional,omitempty"`
	Missing   *maskEntry        `json:"missing,omitempty"`
	Surplus   *maskEntry        `json:"surplus,omitempty"`
	Fixed     *maskEntry        `json:"fixed,omitempty"`

	rules ruleSet
}

// ruleSet chooses between the rules of InfiniBand and RoCE, and those of iWARP.
type ruleSet struct{ iwarp bool }

func (r ruleSet) lookup(transport qpstate.Transport, from, to qpstate.State) (qpstate.Rule, bool) {
	if r.iwarp {
		return qpstate.LookupIWARP(from, to)
	}
	return qpstate.Lookup(transport, from, to)
}

func (r ruleSet) check(transport qpstate.Transport, from, to qpstate.State, mask qpstate.Mask) error {
	if r.iwarp {
		return qpstate.CheckIWARP(from, to, mask)
	}
	return qpstate.Check(transport, from, to, mask)
}

const iwarpNote = "on iWARP only the connection manager takes a QP to RTR and RTS, and there is no UC, UD or RNR retry"

// statusOnIWARP holds the statuses whose usual cause is another on iWARP.
var statusOnIWARP = map[sideway.Status]string{
	sideway.StatusFlushed: "this is how most failures show, since they end the TCP connection: a send that found no receive, " +
		"a bad remote key, or a peer that has gone. The send or write at fault may have completed with success",
	sideway.StatusLocalProtectionError: "the MR that a read lands in also needs remote write access, which this library adds by itself",
}

func (a *app) explain() *cobra.Command {
	return &cobra.Command{
		Use:   "explain [TRANSPORT] [[FROM] TO] [MASK] | STATUS | -",
		Short: "Explain a QP transition, an attribute mask or a completion status",
		Long: `Say what a transition needs and allows, what is wrong with a mask for it, or what a
completion status means. It needs no device.

Names may be C's, the kernel's or this library's, in any letter case, and C code or a log
can be pasted whole; "-" reads it from stdin. Each call or message gets its own answer. The transport is RC unless named.
A number on its own is a status if there is one with that number, and otherwise a mask.
It exits with 1 if the transition or the mask is wrong.`,
		Example: `  sideway explain rc init rtr               what the transition takes
  sideway explain ud                        every transition of a transport
  sideway explain rc rtr rts 0x10e01        what is wrong with a mask
  sideway explain rtr 'IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU'
  sideway explain iwarp                     the transitions that iWARP leaves to a program
  sideway explain mask 0x39                 its names, and where it fits
  sideway explain IBV_WC_RETRY_EXC_ERR
  sideway explain 'Got completion with status=12 opcode=0 vendor err 129'`,
		RunE: func(command *cobra.Command, args []string) error {
			text := strings.Join(args, " ")
			last := len(args) - 1
			if last >= 0 && args[last] == "-" {
				input, err := readAll(command.Context(), io.LimitReader(a.stdin, explain.MaxLen+1))
				if err != nil {
					return err
				}
				text = strings.Join(append(args[:last], string(input)), " ")
			}
			questions, err := explain.Parse(text)
			if err != nil {
				return usageError{err}
			}
			r, err := answerAll(questions)
			a.report = r
			r.print(a.text())
			return err
		},
	}
}

// readAll is io.ReadAll, but gives up when the context ends: a read of stdin cannot be interrupted.
func readAll(ctx context.Context, r io.Reader) ([]byte, error) {
	var input []byte
	done := make(chan error, 1)
	go func() {
		var err error
		input, err = io.ReadAll(r)
		done <- err
	}()
	select {
	case err := <-done:
		return input, errors.WithStack(err)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// answerAll returns a report, and an error too if a question has a wrong transition or mask.
func answerAll(questions []explain.Question) (*explainReport, error) {
	if len(questions) == 1 {
		only, err := answer(questions[0])
		return &explainReport{answerEntry: only}, err
	}
	r := new(explainReport)
	var problems []string
	for _, q := range questions {
		entry, err := answer(q)
		entry.Line = q.Line
		if err != nil {
			entry.Problem = err.Error()
			problems = append(problems, fmt.Sprintf("line %d: %v", q.Line, err))
		}
		r.Answers = append(r.Answers, entry)
	}
	r.answerEntry = r.Answers[0]
	if len(problems) > 0 {
		return r, errors.New(strings.Join(problems, "; "))
	}
	return r, nil
}

// answer returns the answer to one question, and an error too if its transition or mask is wrong.
func answer(q explain.Question) (answerEntry, error) {
	r := answerEntry{Note: q.Note}
	if q.Note != "" && q.Mask == nil && len(q.States) == 0 {
		return r, nil
	}
	s := q.Status
	if s != nil {
		r.Status = &statusEntry{uint32(*s), s.VerbsName(), s.String(), s.Cause(), statusOnIWARP[*s]}
		return r, nil
	}
	rules := ruleSet{iwarp: q.IWARP}
	if q.IWARP {
		r.Note = iwarpNote
		q.Transport = qpstate.RC
	}
	if q.Mask != nil {
		r.Mask = describeMask(*q.Mask)
	}
	if len(q.States) > 0 {
		t := rules.describeTransition(cmp.Or(q.Transport, qpstate.RC), q.States[0], q.States[1], q.Mask)
		r.Transitions = []transitionEntry{t}
		return r, t.problem()
	}
	transports := []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}
	if q.Transport != 0 {
		transports = []qpstate.Transport{q.Transport}
	}
	for _, transport := range transports {
		for _, edge := range qpstate.Edges(transport) {
			t := rules.describeTransition(transport, edge.From, edge.To, q.Mask)
			if t.Legal {
				r.Transitions = append(r.Transitions, t)
			}
		}
	}
	if q.Mask == nil {
		return r, nil
	}
	nearest := slices.MinFunc(r.Transitions, func(a, b transitionEntry) int { return a.mistakes() - b.mistakes() })
	if nearest.mistakes() > 0 {
		r.Transitions = []transitionEntry{nearest}
		return r, errors.WithMessage(nearest.problem(), "the mask fits no transition; the nearest is this")
	}
	r.Transitions = slices.DeleteFunc(r.Transitions, func(t transitionEntry) bool { return t.mistakes() > 0 })
	return r, nil
}

func describeMask(mask qpstate.Mask) *maskEntry {
	m := &maskEntry{Value: mask, Number: uint32(mask), Names: []string{}, Setters: []string{}}
	for bit := range mask.Bits() {
		m.Names = append(m.Names, bit.CString())
		m.Setters = append(m.Setters, bit.String())
	}
	return m
}

// describeTransition returns the rule of a transition, and a verdict on the mask if that is not nil.
func (r ruleSet) describeTransition(transport qpstate.Transport, from, to qpstate.State, mask *qpstate.Mask) transitionEntry {
	rule, legal := r.lookup(transport, from, to)
	t := transitionEntry{Transport: transport, From: from, To: to, Legal: legal, rules: r}
	if !legal {
		if !r.iwarp {
			t.Route = qpstate.Route(transport, from, to)
		}
		return t
	}
	t.Required = describeMask(rule.Required)
	t.Optional = describeMask(rule.Optional)
	if mask != nil {
		t.Missing = describeMask(rule.Required &^ *mask)
		t.Surplus = describeMask(*mask &^ rule.Allowed())
		t.Fixed = describeMask(*mask&rule.Allowed() | rule.Required)
	}
	return t
}

func (t transitionEntry) String() string {
	return fmt.Sprintf("%v %v -> %v", t.Transport, t.From, t.To)
}

// mistakes counts the attributes that are missing from the mask, or surplus.
func (t transitionEntry) mistakes() int {
	if t.Missing == nil {
		return 0
	}
	return bits.OnesCount32(t.Missing.Number | t.Surplus.Number)
}

// problem says what is wrong with the transition or the mask, or returns nil.
func (t transitionEntry) problem() error {
	if !t.Legal {
		// With a mask that is right elsewhere, the only complaint is about the edge.
		rule, _ := qpstate.Lookup(t.Transport, t.From, t.To)
		return errors.New(strings.TrimPrefix(t.rules.check(t.Transport, t.From, t.To, rule.Required).Error(), "qpstate: "))
	}
	if t.mistakes() == 0 {
		return nil
	}
	var steps []string
	if t.Missing.Value != 0 {
		steps = append(steps, "add "+t.Missing.Value.CString())
	}
	if t.Surplus.Value != 0 {
		steps = append(steps, "remove "+t.Surplus.Value.CString())
	}
	return errors.Errorf("%v: %s, which gives %#x", t, strings.Join(steps, " and "), t.Fixed.Number)
}

func (r *explainReport) print(w io.Writer) {
	if len(r.Answers) == 0 {
		r.answerEntry.print(w)
	}
	for i, entry := range r.Answers {
		if i > 0 {
			fmt.Fprintln(w)
		}
		fmt.Fprintf(w, "== Line %d\n", entry.Line)
		entry.print(w)
	}
}

func (r answerEntry) print(w io.Writer) {
	if r.Note != "" {
		fmt.Fprintf(w, "Note: %s.\n", printable(r.Note))
	}
	s := r.Status
	if s != nil {
		fmt.Fprintf(w, "%s (%d): %s\n%s.\n", s.Name, s.Number, s.Text, strings.ToUpper(s.Cause[:1])+s.Cause[1:])
		if s.OnIWARP != "" {
			fmt.Fprintf(w, "On iWARP %s.\n", s.OnIWARP)
		}
		if s.Number != uint32(sideway.StatusSuccess) && s.Number != uint32(sideway.StatusFlushed) {
			fmt.Fprintln(w, "An RC queue pair is now in ERR, and its other requests end as IBV_WC_WR_FLUSH_ERR (5).")
		}
		return
	}
	if r.Mask != nil {
		fmt.Fprintf(w, "%#x is %s\n\n", r.Mask.Number, r.Mask.Value.CString())
	}
	switch len(r.Transitions) {
	case 0:
		return
	case 1:
		r.Transitions[0].print(w)
		return
	}
	t := newTable(w, "TRANSITION", "REQUIRED", "OPTIONAL")
	short := func(m *maskEntry) string { return strings.ReplaceAll(strings.Join(m.Names, " "), "IBV_QP_", "") }
	for _, e := range r.Transitions {
		t.row(e.String(), short(e.Required), short(e.Optional))
	}
	t.flush()
}

func (t transitionEntry) print(w io.Writer) {
	if !t.Legal {
		return // the error, which is printed later, has the legal route
	}
	fmt.Fprintf(w, "%v requires %#x\n\n", t, t.Required.Number)
	headings := []string{"IN C", "IN GO", "RULE"}
	given := qpstate.Mask(0)
	shown := t.Required.Value | t.Optional.Value
	if t.Fixed != nil {
		headings = append(headings, "IN THE MASK")
		given = t.Fixed.Value&^t.Missing.Value | t.Surplus.Value
	}
	table := newTable(w, headings...)
	for _, group := range []struct {
		bits             qpstate.Mask
		rule, set, unset string
	}{
		{t.Required.Value, "required", "yes", "MISSING"},
		{t.Optional.Value, "optional", "yes", ""},
		{given &^ shown, "forbidden", "SURPLUS", ""},
	} {
		for bit := range group.bits.Bits() {
			verdict := group.unset
			if given.Has(bit) {
				verdict = group.set
			}
			table.row([]string{bit.CString(), bit.String(), group.rule, verdict}[:len(headings)]...)
		}
	}
	table.flush()
	if t.Fixed != nil && t.mistakes() == 0 {
		fmt.Fprintln(w, "\nThe mask is right. If the call fails, look at the values: most often the GID index, the MTU or the port.")
	}
}
