//go:build !rxe

package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// asCommand makes the test binary act as sidewayvet, which spares the tests a second link.
const asCommand = "SIDEWAYVET_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// userModule is a module outside ours that requires the library.
type userModule struct {
	*testing.T
	dir  string
	tool string
}

func repositoryRoot(t *testing.T) string {
	root, err := filepath.Abs(filepath.Join("..", ".."))
	require.NoError(t, err)
	return root
}

func read(t *testing.T, path ...string) string {
	text, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return string(text)
}

func newUserModule(t *testing.T) userModule {
	tool, err := os.Executable()
	require.NoError(t, err)
	m := userModule{T: t, dir: t.TempDir(), tool: tool}
	const library = "github.com/rdma/rdma"
	root := repositoryRoot(t)
	goMod := strings.Replace(read(t, root, "go.mod"), "module "+library, "module example.com/app", 1)
	m.write("go.mod", fmt.Sprintf("%s\nrequire %s v0.0.0\nreplace %[2]s => %q\n", goMod, library, root))
	m.write("go.sum", read(t, root, "go.sum"))
	return m
}

func (m userModule) write(name, text string) {
	path := filepath.Join(m.dir, name)
	require.NoError(m, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(m, os.WriteFile(path, []byte(text), 0o600))
}

func (m userModule) run(name string, args ...string) (string, error) {
	cmd := exec.CommandContext(m.Context(), name, args...)
	cmd.Dir = m.dir
	cmd.Env = append(cmd.Environ(), asCommand+"=1", "GOWORK=off")
	out, err := cmd.CombinedOutput()
	return string(out), err
}

var reportPattern = regexp.MustCompile(`(?m)main\.go:(\d+):\d+: (.*)$`)

// reports returns the messages in the output, by their line in main.go.
func reports(output string) map[string]string {
	found := map[string]string{}
	for _, match := range reportPattern.FindAllStringSubmatch(output, -1) {
		found[match[1]] = match[2]
	}
	return found
}

func TestEachMistakeIsCaughtInAnotherModule(t *testing.T) {
	m := newUserModule(t)
	source := read(t, "testdata", "app", "main.go")
	m.write("main.go", source)
	want := map[string]string{}
	for i, line := range strings.Split(source, "\n") {
		_, message, found := strings.Cut(line, "// reported: ")
		if found {
			want[fmt.Sprint(i+1)] = message
		}
	}
	require.Len(t, want, 6)

	for _, command := range [][]string{{m.tool, "./..."}, {"go", "vet", "-vettool=" + m.tool, "./..."}} {
		out, err := m.run(command[0], command[1:]...)
		require.Error(t, err, "%v must fail: %s", command, out)
		got := reports(out)
		require.Len(t, got, len(want), "%v: %s", command, out)
		for line, message := range want {
			require.Contains(t, got[line], message, command)
		}
	}

	out, err := m.run(m.tool, "-droppedsetter", "-fix", "./...")
	require.NoError(t, err, out)
	require.Contains(t, read(t, m.dir, "main.go"), "b = b.MaxSendWR(1024)")
	out, err = m.run(m.tool, "-droppedsetter", "./...")
	require.NoError(t, err, out)
}

// The excerpts in the manual are parts of files in the tree, which "make sidewayvet" covers.
func TestSilentOnTheProgramsInTheManual(t *testing.T) {
	m := newUserModule(t)
	root := repositoryRoot(t)
	pages, err := filepath.Glob(filepath.Join(root, "docs", "*.md"))
	require.NoError(t, err)
	goBlock := regexp.MustCompile("(?ms)^```go\n(.*?)^```$")
	packageClause := regexp.MustCompile(`(?m)^package \w+$`)
	programs := 0
	for _, page := range append(pages, filepath.Join(root, "README.md")) {
		for i, block := range goBlock.FindAllStringSubmatch(read(t, page), -1) {
			if !packageClause.MatchString(block[1]) {
				continue
			}
			name := "page.go"
			if strings.Contains(block[1], "\nfunc Test") {
				name = "page_test.go"
			}
			m.write(filepath.Join(fmt.Sprint(strings.TrimSuffix(filepath.Base(page), ".md"), i+1), name), block[1])
			programs++
		}
	}
	require.Positive(t, programs)
	out, err := m.run(m.tool, "./...")
	require.NoError(t, err, out)
}
