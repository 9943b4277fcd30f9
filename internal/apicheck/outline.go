package main

// An outline is a module's API as Go declarations, with one file for each public package. It has no
// comments, function bodies or unexported fields.
//
// apidiff compares two outlines, and not two source trees, because it compares a type of another
// package by its name alone. After "type Stats = engine.Stats" it would report a break that no user
// can see, and would never again look at the fields of Stats. An outline declares such a hidden type
// in each package that exposes it, under the name that users know.

import (
	"bytes"
	"fmt"
	"go/constant"
	"go/types"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"
	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/txtar"
)

func outlineModule(dir string) (*txtar.Archive, error) {
	listed, err := run(dir, "go", "list", "-f", `{{if and (ne .Name "main") .GoFiles}}{{.ImportPath}}{{end}}`, "./...")
	if err != nil {
		return nil, err
	}
	config := packages.Config{Dir: dir, Env: environment(), Mode: packages.NeedName | packages.NeedTypes | packages.NeedModule}
	loaded, err := packages.Load(&config, slices.DeleteFunc(strings.Fields(listed), isInternal)...)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	slices.SortFunc(loaded, func(a, b *packages.Package) int { return strings.Compare(a.PkgPath, b.PkgPath) })

	var outline txtar.Archive
	for _, pkg := range loaded {
		if len(pkg.Errors) > 0 {
			return nil, errors.Wrapf(pkg.Errors[0], "cannot load %s", pkg.PkgPath)
		}
		folder := "." + strings.TrimPrefix(pkg.PkgPath, pkg.Module.Path)
		outline.Files = append(outline.Files, txtar.File{Name: path.Join(folder, "api.go"), Data: outlinePackage(pkg.Types)})
	}
	return &outline, nil
}

func isInternal(importPath string) bool {
	return slices.Contains(strings.Split(importPath, "/"), "internal")
}

// isHidden reports whether users cannot write the name of a type.
func isHidden(name *types.TypeName) bool {
	return name.Pkg() != nil && (!name.Exported() || isInternal(name.Pkg().Path()))
}

// outliner writes the outline of one package.
type outliner struct {
	pkg     *types.Package
	imports map[string]bool
	// hiddenNames has the name in the outline of each hidden type that has been met.
	hiddenNames map[types.Object]string
	// pending has the objects that are yet to be declared.
	pending []types.Object
	// sealing has the unexported methods of the interfaces that have been declared. Types keep these
	// methods in the outline, so that they still implement those interfaces.
	sealing map[string]bool
	// named has the types that have been declared.
	named []*types.Named
}

func outlinePackage(pkg *types.Package) []byte {
	o := &outliner{pkg: pkg, imports: map[string]bool{}, hiddenNames: map[types.Object]string{}, sealing: map[string]bool{}}
	for _, name := range pkg.Scope().Names() {
		object := pkg.Scope().Lookup(name)
		if object.Exported() {
			o.pending = append(o.pending, o.resolveAlias(object))
		}
	}
	var body strings.Builder
	for len(o.pending) > 0 {
		object := o.pending[0]
		o.pending = o.pending[1:]
		body.WriteString(o.declaration(object))
	}
	for _, named := range o.named {
		body.WriteString(o.sealingMethods(named))
	}

	var file bytes.Buffer
	fmt.Fprintf(&file, "package %s\n\n", pkg.Name())
	for _, importPath := range slices.Sorted(maps.Keys(o.imports)) {
		fmt.Fprintf(&file, "import %q\n", importPath)
	}
	file.WriteString(body.String())
	return file.Bytes()
}

// resolveAlias returns the hidden type that an exported alias stands for, and gives that type the
// alias's name. It returns any other object as it is.
func (o *outliner) resolveAlias(object types.Object) types.Object {
	name, isType := object.(*types.TypeName)
	if !isType || !name.IsAlias() {
		return object
	}
	target, isNamed := types.Unalias(name.Type()).(*types.Named)
	if !isNamed || target.TypeArgs().Len() > 0 || !isHidden(target.Obj()) || o.hiddenNames[target.Obj()] != "" {
		return object
	}
	o.hiddenNames[target.Obj()] = name.Name()
	return target.Obj()
}

func (o *outliner) declaration(object types.Object) string {
	switch object := object.(type) {
	case *types.Const:
		return o.constant(object)
	case *types.Var:
		return fmt.Sprintf("var %s %s\n", object.Name(), o.typeText(object.Type()))
	case *types.Func:
		return fmt.Sprintf("func %s\n", o.signature(object))
	}

	name := o.reference(object.(*types.TypeName))
	alias, isAlias := object.Type().(*types.Alias)
	if isAlias {
		return fmt.Sprintf("type %s%s = %s\n", name, o.typeParameters(alias.TypeParams()), o.typeText(alias.Rhs()))
	}
	named := object.Type().(*types.Named)
	o.named = append(o.named, named)
	text := fmt.Sprintf("type %s%s %s\n", name, o.typeParameters(named.TypeParams()), o.definition(named.Underlying()))
	for _, method := range sortedMethods(named) {
		if method.Exported() {
			text += fmt.Sprintf("func (%s) %s\n", o.typeText(method.Signature().Recv().Type()), o.signature(method))
		}
	}
	return text
}

func sortedMethods(named *types.Named) []*types.Func {
	return slices.SortedFunc(named.Methods(), func(a, b *types.Func) int { return strings.Compare(a.Name(), b.Name()) })
}

// sealingMethods leaves out the methods' parameters and results, as interfaceBody does.
func (o *outliner) sealingMethods(named *types.Named) string {
	var text string
	for _, method := range sortedMethods(named) {
		if o.sealing[method.Name()] {
			text += fmt.Sprintf("func (%s) %s()\n", o.typeText(method.Signature().Recv().Type()), method.Name())
		}
	}
	return text
}

func (o *outliner) constant(c *types.Const) string {
	value := c.Val().ExactString()
	if c.Val().Kind() == constant.Float {
		// The exact form is a fraction, which Go would read as a division of integers.
		value = fmt.Sprintf("%s.0 / %s", constant.Num(c.Val()).ExactString(), constant.Denom(c.Val()).ExactString())
	}
	basic, isBasic := c.Type().(*types.Basic)
	if isBasic && basic.Info()&types.IsUntyped != 0 {
		return fmt.Sprintf("const %s = %s\n", c.Name(), value)
	}
	return fmt.Sprintf("const %s %s = %s\n", c.Name(), o.typeText(c.Type()), value)
}

func (o *outliner) signature(f *types.Func) string {
	return f.Name() + strings.TrimPrefix(o.typeText(f.Type()), "func")
}

func (o *outliner) typeParameters(list *types.TypeParamList) string {
	if list.Len() == 0 {
		return ""
	}
	var parameters []string
	for parameter := range list.TypeParams() {
		parameters = append(parameters, parameter.Obj().Name()+" "+o.typeText(parameter.Constraint()))
	}
	return "[" + strings.Join(parameters, ", ") + "]"
}

func (o *outliner) definition(underlying types.Type) string {
	switch underlying := underlying.(type) {
	case *types.Struct:
		return "struct {\n" + o.structBody(underlying) + "}"
	case *types.Interface:
		return "interface {\n" + o.interfaceBody(underlying) + "}"
	}
	return o.typeText(underlying)
}

// structBody puts one blank field in place of the unexported ones. That keeps the only two things
// that users can tell about them: that there are some, and whether they can be compared.
func (o *outliner) structBody(s *types.Struct) string {
	var text string
	var unexported []*types.Var
	for field := range s.Fields() {
		switch {
		case field.Embedded():
			text += fmt.Sprintf("\t%s\n", o.typeText(field.Type()))
		case field.Exported():
			text += fmt.Sprintf("\t%s %s\n", field.Name(), o.typeText(field.Type()))
		default:
			unexported = append(unexported, field)
		}
	}
	if slices.ContainsFunc(unexported, func(field *types.Var) bool { return !types.Comparable(field.Type()) }) {
		return text + "\t_ func()\n"
	}
	if len(unexported) > 0 {
		return text + "\t_ int\n"
	}
	return text
}

func (o *outliner) interfaceBody(i *types.Interface) string {
	var text string
	for embedded := range i.EmbeddedTypes() {
		text += fmt.Sprintf("\t%s\n", o.typeText(embedded))
	}
	for method := range i.ExplicitMethods() {
		if method.Exported() {
			text += fmt.Sprintf("\t%s\n", o.signature(method))
			continue
		}
		o.sealing[method.Name()] = true
		text += fmt.Sprintf("\t%s()\n", method.Name())
	}
	return text
}

var markedName = regexp.MustCompile(`«([^»]+)»\.(\w+)`)

// typeText writes a type as the outline spells it. go/types lets us choose how a package is written,
// but not how a type is named, so each name is first marked with its package and then replaced.
func (o *outliner) typeText(t types.Type) string {
	seen := map[string]*types.Package{}
	marked := types.TypeString(t, func(pkg *types.Package) string {
		seen[pkg.Path()] = pkg
		return "«" + pkg.Path() + "»"
	})
	return markedName.ReplaceAllStringFunc(marked, func(name string) string {
		parts := markedName.FindStringSubmatch(name)
		return o.reference(seen[parts[1]].Scope().Lookup(parts[2]).(*types.TypeName))
	})
}

// reference returns the outline's name for a type. It adds the import that the name needs, or queues
// the declaration of a hidden type that it meets for the first time.
func (o *outliner) reference(name *types.TypeName) string {
	if !isHidden(name) {
		if name.Pkg() == o.pkg {
			return name.Name()
		}
		o.imports[name.Pkg().Path()] = true
		return name.Pkg().Name() + "." + name.Name()
	}
	if o.hiddenNames[name] == "" {
		o.hiddenNames[name] = name.Name()
		if name.Pkg() != o.pkg {
			o.hiddenNames[name] = name.Pkg().Name() + "_" + name.Name()
		}
		o.pending = append(o.pending, name)
	}
	return o.hiddenNames[name]
}
