//go:build !rxe && !model

// Package docs_test holds the manual to the code.
package docs_test

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	code    = regexp.MustCompile("(?s)```.*?```|`[^`]*`")
	readme  = filepath.Join("..", "README.md")
	goBlock = regexp.MustCompile("(?ms)^```go\n(.*?)^```$")
	link    = regexp.MustCompile(`\]\(([^)#:]*)(?:#([^)]*))?\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.+)$`)
	indent  = regexp.MustCompile(`(?m)^[ \t]+`)
)

// files reads every file of the module that has the extension.
func files(t *testing.T, extension string) map[string]string {
	found := map[string]string{}
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() || filepath.Ext(path) != extension {
			return err
		}
		text, err := os.ReadFile(path)
		found[path] = string(text)
		return err
	}))
	require.NotEmpty(t, found)
	return found
}

// A block of Go is either a whole file, which must compile, or an excerpt of a file that does.
func TestCodeInTheDocsCompiles(t *testing.T) {
	var sources strings.Builder
	for _, source := range files(t, ".go") {
		sources.WriteString(indent.ReplaceAllString(source, ""))
	}
	for page, text := range files(t, ".md") {
		for i, block := range goBlock.FindAllStringSubmatch(text, -1) {
			t.Run(fmt.Sprint(filepath.Base(page), "/", i+1), func(t *testing.T) {
				source := block[1]
				if !regexp.MustCompile(`(?m)^package \w+$`).MatchString(source) {
					require.True(t, strings.Contains(sources.String(), indent.ReplaceAllString(source, "")), "no Go file has these lines:\n%s", source)
					return
				}
				out, err := vet(t, source)
				require.NoError(t, err, "%s", out)
			})
		}
	}
}

func vet(t *testing.T, source string) (string, error) {
	name := "page.go"
	if strings.Contains(source, "\nfunc Test") {
		name = "page_test.go"
	}
	file := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(file, []byte(source), 0o600))
	out, err := exec.CommandContext(t.Context(), "go", "vet", file).CombinedOutput()
	return string(out), err
}

func TestREADMEQuotesTheCompiler(t *testing.T) {
	quoted := regexp.MustCompile("(?s)```text\n(cannot use .*?)\n```").FindStringSubmatch(files(t, ".md")[readme])
	require.NotNil(t, quoted)
	file := filepath.Join(t.TempDir(), "mistake.go")
	require.NoError(t, os.WriteFile(file, []byte(`package mistake
		import ("github.com/rdma/rdma/qpstate"; "github.com/rdma/rdma/sideway")
		func _(reset sideway.RCReset) { reset.ToInit(qpstate.RCToInit().Port(1).Access(sideway.RemoteWrite)) }`), 0o600))
	out, err := exec.CommandContext(t.Context(), "go", "build", file).CombinedOutput()
	require.Error(t, err)
	require.Contains(t, string(out), strings.ReplaceAll(quoted[1], "\n", " "))
}

func TestTroubleshootingQuotesRealMessages(t *testing.T) {
	var product strings.Builder
	for path, source := range files(t, ".go") {
		if !strings.HasSuffix(path, "_test.go") {
			product.WriteString(source)
		}
	}
	page := files(t, ".md")[filepath.Join("..", "docs", "troubleshooting.md")]
	quotes := regexp.MustCompile(`(?m)^\| "([^"]+)" \|`).FindAllStringSubmatch(page, -1)
	require.NotEmpty(t, quotes)
	for _, quote := range quotes {
		assert.True(t, strings.Contains(product.String(), quote[1]), "no error says %s", quote[1])
	}
}

// A page may give a source file's whole path, or only the end of it.
func TestSourceFilesThatPagesNameExist(t *testing.T) {
	var paths strings.Builder
	for _, extension := range []string{".go", ".c", ".h"} {
		for path := range files(t, extension) {
			fmt.Fprintln(&paths, filepath.ToSlash(path))
		}
	}
	for page, text := range files(t, ".md") {
		for _, m := range regexp.MustCompile("`([\\w/]+\\.(?:go|c|h))`").FindAllStringSubmatch(text, -1) {
			assert.True(t, strings.Contains(paths.String(), "/"+m[1]+"\n"), "%s names %s, which does not exist", page, m[1])
		}
	}
}

func TestLinksLeadSomewhere(t *testing.T) {
	pages := files(t, ".md")
	for page, text := range pages {
		for _, m := range link.FindAllStringSubmatch(code.ReplaceAllString(text, ""), -1) {
			target := page
			if m[1] != "" {
				target = filepath.Join(filepath.Dir(page), m[1])
			}
			_, err := os.Stat(target)
			assert.NoError(t, err, "a link in %s", page)
			if m[2] != "" {
				assert.Contains(t, anchors(pages[target]), m[2], "a link in %s to a heading of %s", page, target)
			}
		}
	}
}

// anchors returns the names by which GitHub lets a link reach the headings of a page.
func anchors(text string) []string {
	punctuation := regexp.MustCompile(`[^\w -]`)
	var names []string
	for _, m := range heading.FindAllStringSubmatch(text, -1) {
		words := punctuation.ReplaceAllString(strings.ToLower(m[1]), "")
		names = append(names, strings.ReplaceAll(words, " ", "-"))
	}
	return names
}

func TestREADMEListsEveryPage(t *testing.T) {
	pages := files(t, ".md")
	for page := range pages {
		name := strings.TrimPrefix(filepath.ToSlash(page), "../")
		if strings.HasPrefix(name, "docs/") {
			assert.True(t, strings.Contains(pages[readme], "("+name+")"), "the README does not list %s", name)
		}
	}
}
