package proptest_test

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// script is one test case: a seed for its set-up, and a seed for each step. What a step does depends on the
// state that it finds, so rapid can drop any step while it shrinks a failure.
type script struct {
	setup uint64
	steps []uint64
}

// genScript draws about 25 steps. It nests two lists, since one of rapid's has 5 elements on average.
var genScript = rapid.Custom(func(t *rapid.T) script {
	sc := script{rapid.Uint64().Draw(t, "setup"), slices.Concat(rapid.SliceOf(rapid.SliceOf(rapid.Uint64())).Draw(t, "steps")...)}
	for i := range sc.steps { // rapid often repeats a small number
		for slices.Contains(sc.steps[:i], sc.steps[i]) {
			sc.steps[i] += 1 << 32
		}
	}
	return sc
})

// checkScripts is rapid.Check with a count of its own, as cases on a device cost more than the rest.
func checkScripts(t *testing.T, count int, property func(script) error) {
	checks := flag.Lookup("rapid.checks").Value
	defer func(old string) { require.NoError(t, checks.Set(old)) }(checks.String())
	require.NoError(t, checks.Set(strconv.Itoa(count)))
	rapid.Check(t, func(t *rapid.T) {
		if err := property(genScript.Draw(t, "script")); err != nil {
			t.Fatal(err)
		}
	})
}

// chooser makes the random choices of one step. Unlike rapid's draws, they do not favour small values.
type chooser struct{ *rand.Rand }

func (s script) chooser(step uint64) chooser { return chooser{rand.New(rand.NewPCG(s.setup, step))} }

func (s script) setupChooser() chooser { return s.chooser(^s.setup) }

func (d chooser) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d chooser, from ...T) T { return from[d.IntN(len(from))] }

// upTo returns a value from 0 to limit, most often at or beside one of the ends.
func upTo[T ~uint8 | ~uint16 | ~uint32 | ~int](d chooser, limit T) T {
	near := min(1, limit)
	return pick(d, 0, near, limit-near, limit, T(d.Uint64N(uint64(limit)+1)))
}
