package main

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
)

const docPath = "../docs/state-machine.md"

// docFile returns the page with the text between each pair of markers written anew.
func docFile(dir string) ([]byte, error) {
	page, err := os.ReadFile(filepath.Join(dir, docPath)) //nolint:gosec // The path is fixed.
	if err != nil {
		return nil, errors.WithStack(err)
	}
	all, err := readSetters(dir)
	if err != nil {
		return nil, err
	}
	for name, text := range map[string]string{"diagram": diagram(), "transitions": transitions(), "attributes": attributes(all)} {
		begin, end := "<!-- begin generated "+name+" -->\n", "<!-- end generated "+name+" -->"
		before, rest, _ := bytes.Cut(page, []byte(begin))
		_, after, ok := bytes.Cut(rest, []byte(end))
		if !ok {
			return nil, errors.Errorf("%s has lost its markers: put back %q and %q", docPath, begin, end)
		}
		page = slices.Concat(before, []byte(begin+text+end), after)
	}
	return page, nil
}

// diagram draws RC's edges, which are those of every transport.
func diagram() string {
	text := "```mermaid\nstateDiagram-v2\n    [*] --> RESET\n"
	for _, e := range qpstate.Edges(qpstate.RC) {
		text += fmt.Sprintf("    %v --> %v\n", e.From, e.To)
	}
	return text + "    RTS --> SQE: a send fails (device only)\n    SQD --> SQE: a send fails (device only)\n```\n"
}

func transitions() string {
	var b strings.Builder
	for _, t := range qpstate.Transports() {
		typed := slices.Contains(typedTransports, t)
		if typed {
			fmt.Fprintf(&b, "### %v\n\n| From | To | Required | Optional | Typed step |\n|---|---|---|---|---|\n", t)
		} else {
			fmt.Fprintf(&b, "### %v\n\n| From | To | Required | Optional |\n|---|---|---|---|\n", t)
		}
		for _, e := range qpstate.Edges(t) {
			constructor, _, ok := stepNames(t, e)
			if !ok {
				continue
			}
			fmt.Fprintf(&b, "| %v | %v | %s | %s |", e.From, e.To, cell(e.Required), cell(e.Optional))
			if typed {
				fmt.Fprintf(&b, " `%s()` |", constructor)
			}
			b.WriteString("\n")
		}
		b.WriteString("\n")
	}
	return b.String()
}

func cell(mask qpstate.Mask) string {
	mask &^= qpstate.MaskState
	if mask == 0 {
		return "none"
	}
	return strings.ReplaceAll(mask.String(), "|", ", ")
}

func attributes(all setters) string {
	var b strings.Builder
	b.WriteString("| Setter | C name | Bit | What it does |\n|---|---|---|---|\n")
	for bit := range qpstate.MaskAll.Bits() {
		s := all[bit.String()]
		doc := strings.TrimPrefix(strings.Join(s.Doc, " "), s.Name+" ")
		fmt.Fprintf(&b, "| `%s(%s)` | `%s` | %#x | %s |\n", s.Name, s.Type, bit.CString(), uint32(bit), strings.ToUpper(doc[:1])+doc[1:])
	}
	return b.String()
}
