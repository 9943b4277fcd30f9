package spell

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/pkg/errors"
)

// Integer is the underlying type of an enum or mask.
type Integer interface{ ~uint8 | ~uint32 }

// Name gives the spellings of one value.
type Name[T Integer] struct {
	Value T
	Text  string   // what is printed
	C     string   // the C constant, without its prefix, if it differs from Text
	Also  []string // further accepted spellings
}

// Names describes an enum, or the bits of a mask.
type Names[T Integer] struct {
	Package  string   // the package of the type, with which error messages start
	Type     string   // the Go type
	Prefixes []string // may come before any spelling; the first is that of the C constants
	Values   []Name[T]
}

func (n *Names[T]) find(v T) (Name[T], bool) {
	for _, name := range n.Values {
		if name.Value == v {
			return name, true
		}
	}
	return Name[T]{}, false
}

// Has reports whether v has a name.
func (n *Names[T]) Has(v T) bool {
	_, ok := n.find(v)
	return ok
}

// String prints an enum value.
func (n *Names[T]) String(v T) string {
	name, ok := n.find(v)
	if ok {
		return name.Text
	}
	return fmt.Sprintf("%s(%d)", n.Type, uint32(v))
}

// Parse reads an enum value from its name or number.
func (n *Names[T]) Parse(text string) (T, error) {
	v, ok := Number[T](text)
	if ok && n.Has(v) {
		return v, nil
	}
	return n.ParseName(text)
}

// ParseName reads an enum value from its name only, for enums whose names are themselves numbers.
func (n *Names[T]) ParseName(text string) (T, error) {
	if err := CheckLen(n.Package, text); err != nil {
		return 0, err
	}
	v, ok := n.named(text)
	if ok {
		return v, nil
	}
	return 0, n.unknown(text)
}

// Bits prints a mask as names joined by "|". Bits with no name come last, in hex.
func (n *Names[T]) Bits(mask T) string {
	return n.bits(mask, func(name Name[T]) string { return name.Text })
}

// CBits is Bits with the names of the C constants.
func (n *Names[T]) CBits(mask T) string {
	return n.bits(mask, func(name Name[T]) string { return n.Prefixes[0] + name.C })
}

func (n *Names[T]) bits(mask T, spelling func(Name[T]) string) string {
	if mask == 0 {
		return "0"
	}
	var parts []string
	for _, name := range n.Values {
		if mask&name.Value != 0 {
			parts = append(parts, spelling(name))
			mask &^= name.Value
		}
	}
	if mask != 0 {
		parts = append(parts, fmt.Sprintf("%#x", uint32(mask)))
	}
	return strings.Join(parts, "|")
}

// ParseBits reads a mask: names and numbers joined by "|", ",", "+" or spaces.
func (n *Names[T]) ParseBits(text string) (T, error) {
	if err := CheckLen(n.Package, text); err != nil {
		return 0, err
	}
	var mask T
	// Brackets, semicolons and backslashes come along when a mask is pasted from C source.
	for part := range strings.FieldsFuncSeq(text, func(r rune) bool { return strings.ContainsRune(`|,+();\`, r) }) {
		v, ok := n.named(part)
		if ok { // a name of several words, such as "remote write"
			mask |= v
			continue
		}
		for word := range strings.FieldsSeq(part) {
			v, ok := n.named(word)
			if !ok {
				v, ok = Number[T](word)
			}
			if !ok && Fold(word) != "NONE" {
				return 0, n.unknown(word)
			}
			mask |= v
		}
	}
	return mask, nil
}

// named returns the value that has text as one of its spellings, with or without a prefix.
func (n *Names[T]) named(text string) (T, bool) {
	text = strings.TrimPrefix(Fold(text), Fold(n.Package)+".")
	for _, prefix := range n.Prefixes {
		rest, ok := strings.CutPrefix(text, Fold(prefix))
		if ok {
			text = rest
			break
		}
	}
	same := func(spelling string) bool { return spelling != "" && Fold(spelling) == text }
	for _, name := range n.Values {
		if same(name.Text) || same(name.C) || slices.ContainsFunc(name.Also, same) {
			return name.Value, true
		}
	}
	return 0, false
}

// unknown returns the error for text that names no value.
func (n *Names[T]) unknown(text string) error {
	known := make([]string, len(n.Values))
	for i, name := range n.Values {
		known[i] = name.Text
	}
	return errors.Errorf("%s: unknown %s %s: use one of %s", n.Package, n.Type, Quote(text), strings.Join(known, ", "))
}

// Number reads a decimal number, or a hex one after 0x, and reports whether it fits T. Leading zeros do not
// make it octal.
func Number[T Integer](text string) (T, bool) {
	if len(text) > MaxLen {
		return 0, false
	}
	text = strings.ToLower(strings.TrimSpace(text))
	base := 10
	digits, ok := strings.CutPrefix(text, "0x")
	if ok {
		text = digits
		base = 16
	}
	v, err := strconv.ParseUint(text, base, 32)
	return T(v), err == nil && uint64(T(v)) == v
}
