//go:build !rxe

package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// move is a call on an RC handle, and the state of the handle that it returns.
type move struct{ call, to string }

func movesFrom(state string) []move {
	moves := map[string][]move{
		"Reset": {{"ToInit(toInit)", "Init"}},
		"Init":  {{"ToInit(qpstate.RCInitToInit())", "Init"}, {"ToRTR(toRTR)", "RTR"}},
		"RTR":   {{"ToRTS(toRTS)", "RTS"}},
		"RTS":   {{"ToRTS(qpstate.RCRTSToRTS())", "RTS"}, {"ToSQD(qpstate.RCRTSToSQD())", "SQD"}},
		"SQD":   {{"ToRTS(qpstate.RCSQDToRTS())", "RTS"}, {"ToSQD(qpstate.RCSQDToSQD())", "SQD"}},
	}[state]
	return append(moves, move{"ToErr()", "Err"}, move{"ToReset()", "Reset"})
}

// histories returns each sequence of up to n more moves that begins with history.
func histories(history []move, n int) [][]move {
	all := [][]move{history}
	state := history[len(history)-1].to
	for _, next := range movesFrom(state) {
		if n > 0 && (state != "Reset" || next.to != "Err") {
			all = append(all, histories(append(slices.Clone(history), next), n-1)...)
		}
	}
	return all
}

// historyFunction writes a function that takes a new QP through a history, and then makes one of
// all possible calls on the handles that this has left behind. It returns how many there are.
func historyFunction(source *strings.Builder, history []move) int {
	fmt.Fprintf(source, "func(h0 sideway.RCReset, use int) {\n")
	var uses []string
	for i, step := range history {
		if i > 0 {
			fmt.Fprintf(source, "h%d := must(h%d.%s)\n", i, i-1, step.call)
		}
		for _, next := range movesFrom(step.to) {
			uses = append(uses, fmt.Sprintf("second(h%d.%s)", i, next.call))
		}
		uses = append(uses, fmt.Sprintf("h%d.Drain(context.Background())", i), fmt.Sprintf("second(h%d.Query())", i))
		if step.to != "Reset" {
			uses = append(uses, fmt.Sprintf("h%d.RecvBatch().Post()", i))
		}
		if step.to == "RTS" {
			fmt.Fprintf(source, "b%d := h%[1]d.Batch()\n", i)
			uses = append(uses, fmt.Sprintf("b%d.Post()", i))
		}
	}
	fmt.Fprintf(source, "switch use {\n")
	for i, use := range uses {
		fmt.Fprintf(source, "case %d: printIfStale(%s)\n", i, use)
	}
	fmt.Fprintf(source, "}},\n")
	return len(uses)
}

// The library is the judge: a call is reported exactly if it fails with ErrStale when it runs.
func TestStaleReportsAgreeWithTheLibrary(t *testing.T) {
	built := []move{{to: "Reset"}}
	connected := append(built, movesFrom("Reset")[0], movesFrom("Init")[1], movesFrom("RTR")[0])
	var source strings.Builder
	source.WriteString(read(t, "testdata", "histories", "main.go"))
	source.WriteString("func init() { histories = []history{\n")
	calls := 0
	for _, history := range append(histories(built, 3), histories(connected, 2)...) {
		source.WriteString("{run: ")
		count := historyFunction(&source, history)
		fmt.Fprintf(&source, "uses: %d},\n", count)
		calls += count
	}
	source.WriteString("}}\n")
	m := newUserModule(t)
	m.write("main.go", source.String())

	ran, err := m.run("go", "run", "-gcflags=-N -l", ".")
	require.NoError(t, err, ran)
	vetted, _ := m.run(m.tool, "-stalehandle", ".")
	failed, reported := reports(ran), reports(vetted)
	require.NotEmpty(t, failed)
	var disagreements []string
	for i, line := range strings.Split(source.String(), "\n") {
		number := fmt.Sprint(i + 1)
		if (failed[number] == "") != (reported[number] == "") {
			disagreements = append(disagreements, fmt.Sprintf("line %s, %s: the library says %q, and sidewayvet %q", number, line, failed[number], reported[number]))
		}
	}
	require.Empty(t, strings.Join(disagreements, "\n"))
	t.Logf("%d of %d calls are stale", len(failed), calls)
}
