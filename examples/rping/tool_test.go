//go:build rxe || model

package main

import (
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/sidewaytest"
)

func cRping(t *testing.T, args ...string) *exec.Cmd {
	return exec.CommandContext(t.Context(), "rping", append([]string{"-v", "-V", "-C", "20", "-a", host(t)}, args...)...)
}

func TestServerAnswersTheCClient(t *testing.T) {
	variants := [][]string{nil, {"-S", "65535"}}
	if sidewaytest.Has(t, sidewaytest.ManualConnect) {
		variants = append(variants, []string{"-q"}) // with which it moves its QP to RTR and RTS itself
	}
	for _, args := range variants {
		port, wait := startServer(t, t.Context())
		out, err := cRping(t, append(args, "-c", "-p", port)...).CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, 20, strings.Count(string(out), "ping data: rdma-ping-"))
		_, err = wait()
		require.NoError(t, err)
	}
}

func TestClientPingsTheCServer(t *testing.T) {
	for i, size := range []string{"64", "65535"} {
		port := fmt.Sprint(7174 + i)
		var out strings.Builder
		server := cRping(t, "-s", "-p", port, "-S", size)
		server.Stdout = &out
		require.NoError(t, server.Start())
		var err error
		require.Eventually(t, func() bool { // until it listens
			err = execute(t.Context(), io.Discard, "-cV", "-C", "20", "-a", host(t), "-p", port, "-S", size)
			return !errors.Is(err, syscall.ECONNREFUSED)
		}, time.Minute, 20*time.Millisecond)
		require.NoError(t, err)
		require.NoError(t, server.Wait())
		assert.Equal(t, 20, strings.Count(out.String(), "server ping data: rdma-ping-"))
	}
}
