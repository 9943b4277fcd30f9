package explain

import (
	"regexp"
	"slices"
	"strings"
)

// maxExpression bounds the tokens of an expression, so that no text takes quadratic time.
const maxExpression = 512

var (
	cToken = regexp.MustCompile(`(?s:/\*.*?\*/)|//.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'|\\\n|\n|#[ \t]*\w+|\w+|->|&&|\|\||[-+|&^=!<>]=|[^\s\pZ]`)
	cName  = regexp.MustCompile(`^[A-Za-z_]\w*$`)
)

// tokens are C code without its comments and strings.
type tokens struct {
	text []string
	line []int
}

// tokenize splits C code into tokens. It turns the preprocessor's lines into the statements that act like
// them: a #define into an assignment, and the branches of an #if into blocks.
func tokenize(code string) (t tokens) {
	line := 1
	directive := ""
	add := func(texts ...string) {
		for _, text := range texts {
			t.text = append(t.text, text)
			t.line = append(t.line, line)
		}
	}
	for _, text := range cToken.FindAllString(code, -1) {
		switch {
		case text == "\n":
			if directive == "defined" {
				add(";")
			}
			directive = ""
		case strings.ContainsAny(text[:1], `"'\`), strings.HasPrefix(text, "//"), strings.HasPrefix(text, "/*"):
		case directive == "define":
			add(text, "=")
			directive = "defined"
		case len(text) > 1 && text[0] == '#':
			directive = strings.TrimLeft(text, "# \t")
			add(directiveBraces[directive]...)
		case directive == "" || directive == "defined":
			add(text)
		}
		line += strings.Count(text, "\n")
	}
	return t
}

var directiveBraces = map[string][]string{
	"if": {"{"}, "ifdef": {"{"}, "ifndef": {"{"}, "elif": {"}", "{"}, "else": {"}", "{"}, "endif": {"}"},
}

// at returns the token at index i, or "" if that is outside the code.
func (t tokens) at(i int) string {
	if i < 0 || i >= len(t.text) {
		return ""
	}
	return t.text[i]
}

// expression returns the tokens from i up to a comma, a semicolon or a bracket that it did not open.
func (t tokens) expression(i int) []string {
	rest := t.text[min(i, len(t.text)):min(i+maxExpression, len(t.text))]
	depth := 0
	for n, text := range rest {
		switch text {
		case "(", "{", "[":
			depth++
		case ")", "}", "]":
			depth--
		}
		if depth < 0 || text == ";" || depth == 0 && text == "," {
			return rest[:n]
		}
	}
	return rest
}

// arguments returns the arguments of the call whose opening bracket is at index i.
func (t tokens) arguments(i int) (args [][]string) {
	for start := i; i-start < maxExpression && (i == start || t.at(i) == ","); {
		arg := t.expression(i + 1)
		args = append(args, arg)
		i += 1 + len(arg)
	}
	return args
}

// lastName returns the last name in an expression, such as attr in &ctx->attr.
func lastName(expr []string) string {
	for _, text := range slices.Backward(expr) {
		if cName.MatchString(text) {
			return text
		}
	}
	return ""
}
