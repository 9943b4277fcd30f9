package perf

import (
	"strings"

	"github.com/pkg/errors"
)

// Operation is what a test times.
type Operation string

// The operations: four verbs, and the layers above them.
const (
	Send     Operation = "send"
	Write    Operation = "write"
	Read     Operation = "read"
	Atomic   Operation = "atomic"
	Stream   Operation = "stream"
	Endpoint Operation = "endpoint"
	Transfer Operation = "transfer"
)

// Test is an operation and what is measured of it.
type Test struct {
	Operation Operation
	Latency   bool // false for a bandwidth test
}

// Tests returns every test.
func Tests() (all []Test) {
	for _, op := range []Operation{Send, Write, Read, Atomic, Stream, Endpoint} {
		all = append(all, Test{op, false}, Test{op, true})
	}
	return append(all, Test{Operation: Transfer})
}

var testSpellings = strings.NewReplacer("_", "", "-", "", " ", "", "bandwidth", "bw", "latency", "lat", "rsocket", "stream")

// ParseTest reads a name such as "write_bw", "ib_write_bw" or "Write latency".
func ParseTest(text string) (Test, error) {
	key := strings.TrimPrefix(testSpellings.Replace(strings.ToLower(text)), "ib")
	var names []string
	for _, test := range Tests() {
		if key == testSpellings.Replace(test.String()) {
			return test, nil
		}
		names = append(names, test.String())
	}
	return Test{}, errors.Errorf("unknown test %.40q; use one of %s", text, strings.Join(names, ", "))
}

func (t Test) String() string {
	if t.Latency {
		return string(t.Operation) + "_lat"
	}
	return string(t.Operation) + "_bw"
}

// MarshalText gives the form of String.
func (t Test) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText accepts what ParseTest does.
func (t *Test) UnmarshalText(text []byte) (err error) {
	*t, err = ParseTest(string(text))
	return err
}

// Verbs reports whether the test works on queue pairs of its own.
func (t Test) Verbs() bool {
	return t.Operation != Stream && t.Operation != Endpoint && t.Operation != Transfer
}

// isReadOrAtomic reports whether the completion of a request means that the peer has answered it, with no
// help from its program.
func (t Test) isReadOrAtomic() bool { return t.Operation == Read || t.Operation == Atomic }
