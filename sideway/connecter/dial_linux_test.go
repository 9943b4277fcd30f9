package connecter_test

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestDialTriesAgainUntilTheListenerIsThereOrTheContextEnds(t *testing.T) {
	// A socket that is bound but does not listen refuses connections, and keeps the port ours.
	fd := must(syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0))
	defer syscall.Close(fd)
	require.NoError(t, syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
	address := fmt.Sprint("127.0.0.1:", must(syscall.Getsockname(fd)).(*syscall.SockaddrInet4).Port)

	ctx := patient(t)
	wait := beside(func() error {
		c, err := calm.Dial(ctx, address)
		if err != nil {
			return err
		}
		return c.Close()
	})
	// On a busy machine, a brief context can end before its first attempt.
	for limit := 50 * time.Millisecond; ; limit *= 2 {
		brief, cancel := context.WithTimeout(ctx, limit)
		_, err := calm.Dial(brief, address)
		cancel()
		require.NoError(t, ctx.Err())
		require.ErrorIs(t, err, context.DeadlineExceeded)
		requireWords(t, err, "is the listener running?")
		if errors.Is(err, syscall.ECONNREFUSED) {
			break
		}
	}
	require.NoError(t, syscall.Listen(fd, 1))
	require.NoError(t, wait())
}
