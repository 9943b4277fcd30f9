package main

import (
	"bytes"
	_ "embed"
	"fmt"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"go/types"
	"path/filepath"
	"slices"
	"strings"
	"text/template"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/qpstate"
)

//go:embed steps.tmpl
var stepsTemplate string

// typedTransports are those that have typed steps.
var typedTransports = []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}

// setter is a setter of QueuePairAttribute, which a step repeats.
type setter struct {
	Name, Param, Type string
	Doc               []string // lines
}

// step is the typed builder of one edge.
type step struct {
	Transport          qpstate.Transport
	From, To           qpstate.State
	Type, Constructor  string
	Required, Optional []setter
}

// identifier returns the name of a state's constant.
func identifier(s qpstate.State) string {
	if s == qpstate.Reset || s == qpstate.Init || s == qpstate.Err {
		return s.String()[:1] + strings.ToLower(s.String()[1:])
	}
	return s.String()
}

// stepNames returns the constructor and type of an edge's step, or false if it has none.
func stepNames(t qpstate.Transport, e qpstate.Edge) (constructor, typ string, ok bool) {
	switch {
	case e.To == qpstate.Reset || e.To == qpstate.Err:
		return "", "", false
	case e.To == e.From+1 && e.To <= qpstate.RTS: // the main path
		return fmt.Sprintf("%vTo%s", t, identifier(e.To)), fmt.Sprintf("%v%sStep", t, identifier(e.To)), true
	default:
		constructor = fmt.Sprintf("%v%sTo%s", t, identifier(e.From), identifier(e.To))
		return constructor, constructor + "Step", true
	}
}

// Field names the step's only field. No two steps share the name, so none converts to another.
func (s step) Field() string {
	return strings.ToLower(s.Constructor[:2]) + s.Constructor[2:]
}

// Params returns the type parameter list of the step's declaration.
func (s step) Params() string {
	return s.typeList(func(name string) string { return fmt.Sprintf("Has%s Set | Missing%[1]s", name) })
}

// Start returns the step's type with nothing set.
func (s step) Start() string {
	return s.Type + s.typeList(func(name string) string { return "Missing" + name })
}

// Underlying names the type that has the step's methods. A step that requires nothing is an alias of
// an unexported type: the compiler and editors show its name and its setters, and go doc does not
// repeat them. The others cannot be, since Go 1.26 deadlocks when it imports a generic type whose
// methods return an alias of that type.
func (s step) Underlying() string {
	if len(s.Required) > 0 {
		return s.Type
	}
	return strings.ToLower(s.Type[:2]) + s.Type[2:]
}

// Receiver returns the underlying type with its type parameters.
func (s step) Receiver() string { return s.Underlying() + strings.TrimPrefix(s.After(""), s.Type) }

// After returns the type that the named setter returns. A method calls its receiver's type
// parameters A, B and so on, which keeps its signature short.
func (s step) After(set string) string {
	return s.Type + s.typeList(func(name string) string {
		if name == set {
			return "Set"
		}
		index := slices.IndexFunc(s.Required, func(r setter) bool { return r.Name == name })
		return string(rune('A' + index))
	})
}

// Setters returns the required setters and then the optional ones.
func (s step) Setters() []setter {
	return append(s.Required[:len(s.Required):len(s.Required)], s.Optional...)
}

func (s step) typeList(item func(name string) string) string {
	if len(s.Required) == 0 {
		return ""
	}
	items := make([]string, len(s.Required))
	for i, r := range s.Required {
		items[i] = item(r.Name)
	}
	return "[" + strings.Join(items, ", ") + "]"
}

// setters holds the dynamic builder's setters by name.
type setters map[string]setter

// readSetters takes signatures and comments from the source, so that they are written once.
func readSetters(dir string) (setters, error) {
	file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(dir, "setters.go"), nil, parser.ParseComments)
	if err != nil {
		return nil, errors.Wrap(err, "run gen in the qpstate folder")
	}
	all := setters{}
	for _, decl := range file.Decls {
		if fn, ok := decl.(*ast.FuncDecl); ok {
			param := fn.Type.Params.List[0]
			all[fn.Name.Name] = setter{
				Name: fn.Name.Name, Param: param.Names[0].Name, Type: types.ExprString(param.Type),
				Doc: strings.Split(strings.TrimSpace(fn.Doc.Text()), "\n"),
			}
		}
	}
	return all, nil
}

// in returns the setters of the attributes in mask, but for State, which a step sets itself.
func (all setters) in(mask qpstate.Mask) []setter {
	var list []setter
	for bit := range (mask &^ qpstate.MaskState).Bits() {
		list = append(list, all[bit.String()])
	}
	return list
}

func stepFiles(dir string) (map[string][]byte, error) {
	all, err := readSetters(dir)
	if err != nil {
		return nil, err
	}
	files := map[string][]byte{}
	var required qpstate.Mask
	for _, t := range typedTransports {
		var steps []step
		for _, e := range qpstate.Edges(t) {
			if constructor, typ, ok := stepNames(t, e); ok {
				steps = append(steps, step{t, e.From, e.To, typ, constructor, all.in(e.Required), all.in(e.Optional)})
				required |= e.Required
			}
		}
		name := "steps_" + strings.ToLower(t.String()) + "_gen.go"
		files[name], err = render("steps", steps)
		if err != nil {
			return nil, err
		}
	}
	files["markers_gen.go"], err = render("markers", all.in(required))
	return files, err
}

func render[T step | setter](name string, data []T) ([]byte, error) {
	funcs := template.FuncMap{"identifier": identifier, "names": names}
	var source bytes.Buffer
	if err := template.Must(template.New("").Funcs(funcs).Parse(stepsTemplate)).ExecuteTemplate(&source, name, data); err != nil {
		return nil, errors.WithStack(err)
	}
	formatted, err := format.Source(source.Bytes())
	return formatted, errors.WithStack(err)
}

func names(list []setter) string {
	words := make([]string, len(list))
	for i, s := range list {
		words[i] = s.Name
	}
	return strings.Join(words, ", ")
}
