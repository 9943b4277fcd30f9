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
		require.EqualValues(t, spinPolls/2, s.firstLook.Load())
	}
	calm()
	s.note(true, 2)
	require.Zero(t, s.firstLook.Load())
	s.note(false, 2)
	require.EqualValues(t, lookPolls, s.firstLook.Load())
	calm()
	s.note(false, 1)
	require.Zero(t, s.firstLook.Load(), "the only processor is never spare")
}
