package analyzers

import (
	"go/ast"
	"go/token"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/tools/go/analysis"
	"golang.org/x/tools/go/ast/astutil"
)

// markerPattern matches a marker, which is a sidewayvet:ignore comment, and captures the first word after it.
var markerPattern = regexp.MustCompile(`^//\s*sidewayvet:ignore(?:\s+(\S+)|\s*$)`)

// report reports a mistake, unless a marker covers it.
func (c *checker) report(pos token.Pos, message string, fixes ...analysis.SuggestedFix) {
	file := c.fileAt(pos)
	if file == nil {
		return
	}
	for _, group := range file.Comments {
		for _, comment := range group.List {
			if isMarkerFor(comment, c.Analyzer.Name) && c.covers(file, group, comment, pos) {
				return
			}
		}
	}
	c.Report(analysis.Diagnostic{Pos: pos, Message: message, SuggestedFixes: fixes})
}

// isMarkerFor reports whether a comment is a marker for the named check.
func isMarkerFor(comment *ast.Comment, check string) bool {
	match := markerPattern.FindStringSubmatch(comment.Text)
	if match == nil {
		return false
	}
	names := strings.Split(strings.TrimSuffix(match[1], ":"), ",")
	return slices.Contains(names, check) || !slices.Contains(checkNames, names[0])
}

// covers reports whether a marker, which is part of group, applies to pos.
func (c *checker) covers(file *ast.File, group *ast.CommentGroup, marker *ast.Comment, pos token.Pos) bool {
	if marker.Pos() < file.Package {
		return true
	}
	markerLine := c.line(marker.Pos())
	nextLine := c.line(group.End()) + 1
	var endsLine, enclosed bool
	for node := range ast.Preorder(file) {
		switch node.(type) {
		case *ast.Comment, *ast.CommentGroup:
			continue
		}
		if c.line(node.Pos()) == markerLine || c.line(node.End()) == markerLine {
			endsLine = true
		}
		if c.line(node.Pos()) == nextLine && node.Pos() <= pos && pos < node.End() {
			enclosed = true
		}
	}
	if endsLine {
		return c.line(pos) == markerLine
	}
	return enclosed || c.line(pos) == nextLine
}

func (c *checker) line(pos token.Pos) int { return c.Fset.Position(pos).Line }

func (c *checker) fileAt(pos token.Pos) *ast.File {
	for _, file := range c.Files {
		if file.FileStart <= pos && pos < file.FileEnd {
			return file
		}
	}
	return nil
}

// syntaxAt returns the nodes that enclose pos, innermost first.
func (c *checker) syntaxAt(pos token.Pos) []ast.Node {
	file := c.fileAt(pos)
	if file == nil {
		return nil
	}
	path, _ := astutil.PathEnclosingInterval(file, pos, pos+1)
	return path
}

// callAt returns the call whose opening parenthesis is at pos, which is the position that SSA gives it.
func (c *checker) callAt(pos token.Pos) *ast.CallExpr {
	for _, node := range c.syntaxAt(pos) {
		call, ok := node.(*ast.CallExpr)
		if ok && call.Lparen == pos {
			return call
		}
	}
	return nil
}

// methodCall takes apart an expression of the form x.Method(...). It returns nils for any other.
func methodCall(expr ast.Expr) (*ast.CallExpr, *ast.SelectorExpr) {
	call, ok := ast.Unparen(expr).(*ast.CallExpr)
	if !ok || call == nil {
		return nil, nil
	}
	selector, ok := ast.Unparen(call.Fun).(*ast.SelectorExpr)
	if !ok {
		return nil, nil
	}
	return call, selector
}

// replacement returns a suggested fix that replaces the source from start to end with text.
func replacement(message string, start, end token.Pos, text string) []analysis.SuggestedFix {
	return []analysis.SuggestedFix{{Message: message, TextEdits: []analysis.TextEdit{{Pos: start, End: end, NewText: []byte(text)}}}}
}
