package main

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestGetsFindWhatWasPut(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, cmp.Or(os.Getenv(sideway.DeviceEnv), sideway.SoftDevice))
	host, err := testbed.Host(sidewaytest.Open(t))
	require.NoError(t, err)

	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	output, out := io.Pipe()
	served := make(chan error, 1)
	go func() {
		err := run(ctx, []string{"serve", net.JoinHostPort(host.String(), "0")}, out, io.Discard)
		out.CloseWithError(err)
		served <- err
	}()
	line, err := bufio.NewReader(output).ReadString('\n')
	require.NoError(t, err)
	kv := func(command string, args ...string) (string, error) {
		var out strings.Builder
		err := run(ctx, append([]string{command, strings.Fields(line)[2]}, args...), &out, io.Discard)
		return out.String(), err
	}

	rival := "0"
	for i := 0; crc32.ChecksumIEEE([]byte(rival))%slots != crc32.ChecksumIEEE([]byte("a"))%slots; i++ {
		rival = fmt.Sprint(i)
	}
	long := strings.Repeat("long", 20000)
	for _, pair := range [][]string{{"a", "old"}, {rival, long}, {"a", "new"}, {"", ""}} {
		_, err := kv("put", pair...)
		require.NoError(t, err)
	}
	for key, want := range map[string]string{"a": "new", rival: long, "": ""} {
		got, err := kv("get", key)
		require.NoError(t, err)
		require.Equal(t, want+"\n", got)
	}
	_, err = kv("get", "missing")
	require.ErrorIs(t, err, errNotFound)
	_, err = kv("put", "huge", strings.Repeat("x", tableSize-indexSize))
	require.ErrorContains(t, err, errFull.Error())
	_, err = kv("put", "no value")
	require.ErrorIs(t, err, errUsage)

	stop()
	require.NoError(t, <-served, "an interrupt is the way to stop the server")
	_, err = kv("put", "a", "lost")
	require.ErrorIs(t, err, context.Canceled, "but it fails a put")
}
