// Package spell reads and prints the names of verbs enums and bit masks, in
// the spellings that people, C headers and the RDMA tools use.
package spell

import (
	"encoding"
	"encoding/json"
	"fmt"
	"strings"
	"unicode"

	"github.com/pkg/errors"
)

// MaxLen is the longest text that is parsed. A mask with every C name in it takes about 500 bytes.
const MaxLen = 4096

// CheckLen refuses text that is longer than MaxLen. The error message starts with what.
func CheckLen(what, text string) error {
	if len(text) > MaxLen {
		return errors.Errorf("%s: text of %d bytes is over the limit of %d", what, len(text), MaxLen)
	}
	return nil
}

// Fold returns the form in which names are compared: in upper case, and without spaces, underscores or
// hyphens. A leading hyphen stays, since it is a minus sign.
func Fold(text string) string {
	text = strings.TrimSpace(text)
	var folded strings.Builder
	for i, r := range text {
		if !unicode.IsSpace(r) && r != '_' && (r != '-' || i == 0) {
			folded.WriteRune(unicode.ToUpper(r))
		}
	}
	return folded.String()
}

// Quote quotes text for a one-line message, cutting it short if it is long.
func Quote(text string) string {
	const limit = 80
	if len(text) > limit {
		return fmt.Sprintf("%q...", text[:limit])
	}
	return fmt.Sprintf("%q", text)
}

// Store parses text into *dst, for an UnmarshalText method. On failure *dst is unchanged.
func Store[T any](dst *T, parse func(string) (T, error), text []byte) error {
	v, err := parse(string(text))
	if err == nil {
		*dst = v
	}
	return err
}

// FromJSON passes a JSON string or number to dst's UnmarshalText. It ignores null, as encoding/json does.
func FromJSON(dst encoding.TextUnmarshaler, data []byte) error {
	if string(data) == "null" {
		return nil
	}
	var text string
	if json.Unmarshal(data, &text) != nil {
		text = string(data)
	}
	return dst.UnmarshalText([]byte(text))
}
