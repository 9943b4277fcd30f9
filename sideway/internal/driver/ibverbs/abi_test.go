//go:build abi

package ibverbs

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

// claims are C expressions about the real headers that must be true. The tests need those
// headers (libibverbs-dev, librdmacm-dev); CGO_CFLAGS or CPATH selects another version's.
type claims []string

func (c *claims) add(format string, args ...any) { *c = append(*c, fmt.Sprintf(format, args...)) }

// compile has gcc judge the claims, and returns what it has against them.
func (c *claims) compile(t *testing.T) (string, error) {
	t.Helper()
	var source strings.Builder
	source.WriteString("#include <infiniband/verbs.h>\n#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n")
	source.WriteString("#include <rdma/mlx5-abi.h>\n#include <rdma/ib_user_verbs.h>\n")
	for _, header := range ourHeaders(t) {
		fmt.Fprintf(&source, "#include %q\n", header)
	}
	source.WriteString("#define FIELD(type, name) (((type *)0)->name)\n")
	for _, claim := range *c {
		fmt.Fprintf(&source, "_Static_assert(%s, %q);\n", claim, claim)
	}
	args := append(strings.Fields(os.Getenv("CGO_CFLAGS")), "-fsyntax-only", "-fno-diagnostics-show-caret", "-I.", "-xc", "-")
	gcc := exec.CommandContext(t.Context(), "gcc", args...)
	gcc.Stdin = strings.NewReader(source.String())
	output, err := gcc.CombinedOutput()
	return string(output), err
}

func (c *claims) verify(t *testing.T) {
	t.Helper()
	require.NotEmpty(t, *c)
	output, err := c.compile(t)
	require.NoError(t, err, output)
	t.Logf("%d claims hold", len(*c))
}

// headersHave reports whether the headers are new enough for an expression.
func headersHave(t *testing.T, expression string) bool {
	t.Helper()
	_, err := (&claims{"sizeof(" + expression + ")"}).compile(t)
	return err == nil
}

func ourHeaders(t *testing.T) []string {
	t.Helper()
	headers, err := filepath.Glob("*abi.h")
	require.NoError(t, err)
	return headers
}

var (
	constant    = regexp.MustCompile(`(?m)^(?:\s+|#define )SW_(\w+).*`)
	declaration = regexp.MustCompile(`(?ms)^(struct|union) sw_(\w+) \{[^\n]*\n(.*?)^\};`)
	function    = regexp.MustCompile(`^(.*\(\*)(\w+)(\)\(.*\));`)
	variable    = regexp.MustCompile(`^[\w\s*]+?(\w+)(?:\[\w+\])*;`)
	blockEnd    = regexp.MustCompile(`^\} ?(\w*);`)
)

const (
	more  = "/* more */"
	newer = "/* not in older headers */"
)

// field is one line of a struct.
type field struct {
	path      string // such as wr.rdma.rkey
	signature string // of a function pointer, in the real headers' types
	newer     bool
}

// parseFields reads lines up to the end of their block, and returns the lines from there.
func parseFields(t *testing.T, lines []string) (fields []field, rest []string) {
	t.Helper()
	for ; len(lines) > 0; lines = lines[1:] {
		line := strings.TrimSpace(lines[0])
		switch {
		case line == "" || strings.HasPrefix(line, "/*"):
		case blockEnd.MatchString(line):
			return fields, lines
		case strings.HasSuffix(line, "{"):
			var inner []field
			inner, lines = parseFields(t, lines[1:])
			name := blockEnd.FindStringSubmatch(strings.TrimSpace(lines[0]))[1]
			for _, f := range inner {
				f.path = strings.TrimPrefix(name+"."+f.path, ".")
				fields = append(fields, f)
			}
		case function.MatchString(line):
			m := function.FindStringSubmatch(line)
			fields = append(fields, field{m[2], strings.ReplaceAll(m[1]+m[3], " sw_", " "), strings.HasSuffix(line, newer)})
		default:
			m := variable.FindStringSubmatch(line)
			require.NotNil(t, m, "cannot read the field %q", line)
			if !strings.HasPrefix(m[1], "_") {
				fields = append(fields, field{path: m[1], newer: strings.HasSuffix(line, newer)})
			}
		}
	}
	return fields, nil
}

// addTable claims that each field has the type of the function that it is named for.
func (c *claims) addTable(t *testing.T, fields []field) {
	t.Helper()
	for _, f := range fields {
		require.NotEmpty(t, f.signature, f.path)
		c.add("__builtin_types_compatible_p(__typeof__(&%s), %s)", f.path, f.signature)
	}
}

func (c *claims) addStruct(t *testing.T, kind, name, body string, fields []field) {
	t.Helper()
	ours, theirs := kind+" sw_"+name, kind+" "+name
	body = strings.TrimSpace(body)
	growsAtFront := strings.HasPrefix(body, more)
	size := "=="
	if growsAtFront || strings.HasSuffix(body, more) {
		size = "<="
	}
	for _, f := range fields {
		if f.newer && !headersHave(t, fmt.Sprintf("FIELD(%s, %s)", theirs, f.path)) {
			t.Logf("these headers have no %s.%s", name, f.path)
			size = ">="
			continue
		}
		if growsAtFront {
			c.add("sizeof(%[1]s) - offsetof(%[1]s, %[3]s) == sizeof(%[2]s) - offsetof(%[2]s, %[3]s)", ours, theirs, f.path)
		} else {
			c.add("offsetof(%[1]s, %[3]s) == offsetof(%[2]s, %[3]s)", ours, theirs, f.path)
		}
		c.add("sizeof(FIELD(%[1]s, %[3]s)) == sizeof(FIELD(%[2]s, %[3]s))", ours, theirs, f.path)
		if f.signature != "" {
			c.add("__builtin_types_compatible_p(__typeof__(FIELD(%s, %s)), %s)", theirs, f.path, f.signature)
		}
	}
	c.add("sizeof(%s) %s sizeof(%s)", ours, size, theirs)
	c.add("_Alignof(%s) == _Alignof(%s)", ours, theirs)
}

func TestABIOfOurDeclarationsIsThatOfTheRealHeaders(t *testing.T) {
	for _, header := range ourHeaders(t) {
		t.Run(header, func(t *testing.T) {
			text, err := os.ReadFile(header)
			require.NoError(t, err)
			var c claims
			for _, m := range constant.FindAllStringSubmatch(string(text), -1) {
				if strings.HasSuffix(m[0], newer) && !headersHave(t, m[1]) {
					t.Logf("these headers have no %s", m[1])
					continue
				}
				c.add("(long)SW_%[1]s == (long)%[1]s", m[1])
			}
			for _, m := range declaration.FindAllStringSubmatch(string(text), -1) {
				fields, _ := parseFields(t, strings.Split(m[3], "\n"))
				if strings.HasSuffix(m[2], "_table") {
					c.addTable(t, fields)
				} else {
					c.addStruct(t, m[1], m[2], m[3], fields)
				}
			}
			c.verify(t)
		})
	}
}

func TestABIClaimThatIsFalseFails(t *testing.T) {
	output, err := (&claims{"sizeof(struct sw_ibv_sge) == sizeof(struct ibv_wc)"}).compile(t)
	require.Error(t, err)
	require.Contains(t, output, "static assertion failed")
}
