// Command genhandles writes the typed QP handles of package sideway from the transition table.
package main

import (
	"bytes"
	_ "embed"
	"go/format"
	"log"
	"math/bits"
	"os"
	"slices"
	"strings"
	"text/template"

	"github.com/rdma/rdma/qpstate"
)

//go:embed handles.tmpl
var source string

// states are named as in Go identifiers.
var states = []string{
	qpstate.Reset: "Reset", qpstate.Init: "Init", qpstate.RTR: "RTR", qpstate.RTS: "RTS",
	qpstate.SQD: "SQD", qpstate.SQE: "SQE", qpstate.Err: "Err",
}

// transport is what the template needs to write the handles of one transport.
type transport struct {
	Name    string
	Base    string // the type that all its handles embed
	Handles []handle
}

// handle is the typed handle of one state.
type handle struct {
	State   string
	Printed qpstate.State
	Moves   []move
}

// move is a method of a handle that takes a typed step.
type move struct {
	To          string
	Printed     qpstate.State
	Step        string // the complete step's type
	Constructor string
}

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: genhandles FILE")
	}
	var out bytes.Buffer
	all := []transport{describe(qpstate.RC), describe(qpstate.UC), describe(qpstate.UD)}
	if err := template.Must(template.New("").Parse(source)).Execute(&out, all); err != nil {
		log.Fatal(err)
	}
	code, err := format.Source(out.Bytes())
	if err != nil {
		log.Fatal(err)
	}
	if err := os.WriteFile(os.Args[1], code, 0o644); err != nil {
		log.Fatal(err)
	}
}

func describe(t qpstate.Transport) transport {
	d := transport{Name: t.String(), Base: strings.ToLower(t.String()) + "Handle"}
	for state, name := range states {
		h := handle{State: name, Printed: qpstate.State(state)}
		for _, edge := range qpstate.Edges(t) {
			if edge.From == h.Printed && edge.To != qpstate.Reset && edge.To != qpstate.Err {
				h.Moves = append(h.Moves, describeMove(t, edge))
			}
		}
		d.Handles = append(d.Handles, h)
	}
	return d
}

func describeMove(t qpstate.Transport, edge qpstate.Edge) move {
	from, to := states[edge.From], states[edge.To]
	m := move{To: to, Printed: edge.To, Constructor: t.String() + from + "To" + to}
	m.Step = m.Constructor + "Step"
	onMainPath := edge.To == edge.From+1 && edge.To <= qpstate.RTS
	if onMainPath {
		m.Constructor = t.String() + "To" + to
		m.Step = t.String() + to + "Step"
	}
	required := bits.OnesCount32(uint32(edge.Required &^ qpstate.MaskState))
	if required > 0 {
		m.Step += "[" + strings.Join(slices.Repeat([]string{"qpstate.Set"}, required), ", ") + "]"
	}
	return m
}
