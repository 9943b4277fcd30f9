package sideway

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAShortageIsNotTakenForTheLackOfADevice(t *testing.T) {
	for _, why := range []error{syscall.EMFILE, problems{}.with(syscall.EMFILE)} {
		require.ErrorIs(t, noDevice(why), syscall.EMFILE)
		require.NotErrorIs(t, noDevice(why), ErrNoDevice)
	}
	require.ErrorIs(t, noDevice(syscall.ENOENT), ErrNoDevice)
}
