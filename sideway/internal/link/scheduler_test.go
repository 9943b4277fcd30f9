package link

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestLooksComeLaterWhileProcessorsAreSpareAndAtOnceWhenNot(t *testing.T) {
	var s scheduler
	calm := func() {
		for range 20 {
			s.note(false, 2)
		}
		require.EqualValues(t, spinPolls, s.gap.Load())
	}
	calm()
	s.note(true, 2)
	require.Zero(t, s.gap.Load())
	s.note(false, 2)
	require.EqualValues(t, lookPolls, s.gap.Load())
	calm()
	s.note(false, 1)
	require.Zero(t, s.gap.Load(), "the only processor is never spare")
}
