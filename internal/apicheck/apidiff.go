package main

import (
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/pkg/errors"
	"golang.org/x/tools/txtar"
)

// apiBreak is one incompatible change.
type apiBreak struct {
	// name is how the changelog must spell it: "cm" for a package, "cm.Dial" for what a package
	// declares, and "cm.ID.Close" for a method or field.
	name string
	// what is apidiff's description, such as "removed".
	what string
}

func (b apiBreak) String() string { return "`" + b.name + "`: " + b.what }

// findBreaks runs apidiff on two outlines of the module in root.
func findBreaks(root string, released, current *txtar.Archive) ([]apiBreak, error) {
	module, err := run(root, "go", "list", "-m")
	if err != nil {
		return nil, err
	}
	module = strings.TrimSpace(module)

	dir, err := os.MkdirTemp("", "apicheck")
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer os.RemoveAll(dir) //nolint:errcheck // a temporary folder
	releasedDir := filepath.Join(dir, "released")
	if err := writeModule(releasedDir, root, released); err != nil {
		return nil, err
	}
	currentDir := filepath.Join(dir, "current")
	if err := writeModule(currentDir, root, current); err != nil {
		return nil, err
	}

	exportData := filepath.Join(dir, "released.export")
	if _, err := run(releasedDir, "apidiff", "-m", "-w", exportData, module); err != nil {
		return nil, err
	}
	report, err := run(currentDir, "apidiff", "-m", "-incompatible", exportData, module)
	if err != nil {
		return nil, err
	}
	return parseReport(report)
}

var functionLine = regexp.MustCompile(`(?m)^func .*$`)

// writeModule makes a module that compiles out of an outline, with the dependencies of the one in root.
func writeModule(dir, root string, outline *txtar.Archive) error {
	var module txtar.Archive
	for _, name := range []string{"go.mod", "go.sum"} {
		data, err := os.ReadFile(filepath.Join(root, name))
		if err != nil {
			return errors.WithStack(err)
		}
		module.Files = append(module.Files, txtar.File{Name: name, Data: data})
	}
	for _, file := range outline.Files {
		withBodies := functionLine.ReplaceAll(file.Data, []byte("$0 { panic(0) }"))
		module.Files = append(module.Files, txtar.File{Name: file.Name, Data: withBodies})
	}
	files, err := txtar.FS(&module)
	if err != nil {
		return errors.WithStack(err)
	}
	return errors.WithStack(os.CopyFS(dir, files))
}

var (
	// reportLine matches lines such as these. It captures the subject, the type that gets it by
	// embedding, if any, and the description:
	//
	//	- package example.com/m/cm: removed
	//	- ./sideway/cm.(*ID).Close: changed from func() error to func()
	//	- ./sideway.handle.Num, method set of *RCInit: removed
	reportLine = regexp.MustCompile(`^- (?:package )?((?:\[.*?\]|[^:,])+)(?:, method set of ([^:]+))?[:,] (.+)$`)
	// receiverSyntax matches what a method's receiver has besides the name of its type.
	receiverSyntax = regexp.MustCompile(`\[.*?\]|[(*)]`)
)

func parseReport(report string) ([]apiBreak, error) {
	var breaks []apiBreak
	for line := range strings.Lines(report) {
		match := reportLine.FindStringSubmatch(strings.TrimSpace(line))
		if match == nil {
			return nil, errors.Errorf("cannot read this line of apidiff's report: %s", line)
		}
		name := path.Base(receiverSyntax.ReplaceAllString(match[1], ""))
		if match[2] != "" {
			pkg, _, _ := strings.Cut(name, ".")
			name = pkg + "." + receiverSyntax.ReplaceAllString(match[2], "") + path.Ext(name)
		}
		breaks = append(breaks, apiBreak{name: name, what: match[3]})
	}
	return breaks, nil
}
