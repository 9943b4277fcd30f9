//go:build model && linux

package main

import (
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// The programs in these tests are all C, so they judge the model and none of the library.

func TestDevinfoDescribesAConnectX(t *testing.T) {
	output := testbed.Run(t, "ibv_devinfo", "-v", "-d", "mlx5_1")
	require.Regexp(t, `vendor_part_id:\s+4125`, output)
	require.Contains(t, output, "PORT_ACTIVE")
	if testbed.InfiniBand() {
		require.Regexp(t, `(?s)port_lid:\s+2\n.*link_layer:\s+InfiniBand`, output)
	} else {
		require.Regexp(t, `(?s)link_layer:\s+Ethernet.*GID\[  2\].*RoCE v1.*GID\[  3\]:\s+::ffff:127\.5\.0\.2, RoCE v2`, output)
	}
}

// pair runs a tool as a server on one device and as its client on another, and returns both outputs.
func pair(t *testing.T, line, gidFlag string) string {
	port := testbed.FreePort(t)
	args := append(strings.Fields(line), "-p", strconv.Itoa(int(port)))
	if !testbed.InfiniBand() {
		args = append(args, gidFlag, "3")
	}
	server := testbed.Start(t, args[0], append(args[1:], "-d", "mlx5_1")...)
	server.AwaitTCP(port)
	return testbed.Run(t, args[0], append(args[1:], "-d", "mlx5_0", "127.0.0.1")...) + server.Wait()
}

func TestPingpongs(t *testing.T) {
	for _, line := range []string{
		"ibv_rc_pingpong",
		"ibv_rc_pingpong -e -s 1",
		"ibv_rc_pingpong -N -t -o -s 100000", // with -e too, it fails at an event whose completion it has polled already
		"ibv_uc_pingpong -e",
		"ibv_ud_pingpong -e -s 1000",
		"ibv_srq_pingpong -e -q 4",
	} {
		t.Run(line, func(t *testing.T) {
			output := pair(t, line+" -c -n 40", "-g")
			require.Equal(t, 2, strings.Count(output, "40 iters in"), output)
			require.NotContains(t, output, "invalid data")
		})
	}
}

func TestPerftest(t *testing.T) {
	for _, line := range []string{
		"ib_write_bw -s 4096 -b -q 2",
		"ib_write_bw -s 64 -l 4 -I 64 --use_old_post_send",
		"ib_read_bw -s 4096",
		"ib_send_bw -s 4096 --use-srq",
		"ib_send_bw -s 4096 -c UC",
		"ib_atomic_bw -A CMP_AND_SWAP",
		"ib_write_lat",
		"ib_read_lat -e",
		"ib_send_lat -e -c UD",
	} {
		t.Run(line, func(t *testing.T) {
			require.Regexp(t, `(?m)^ \d+ +(20|40) +\d`, pair(t, line+" -F -n 20", "-x"))
		})
	}
}

func compileTestProgram(t *testing.T, name string) string {
	program := filepath.Join(t.TempDir(), name)
	output, err := exec.Command("gcc", "-o", program, filepath.Join("testdata", name+".c"), "-libverbs", "-lmlx5").CombinedOutput()
	require.NoError(t, err, "%s", output)
	return program
}

func TestBehaviourThatTheToolsDoNotTry(t *testing.T) {
	program := compileTestProgram(t, "behaviour")
	names := strings.Fields(testbed.Run(t, program))
	require.NotEmpty(t, names)
	for _, name := range names {
		t.Run(name, func(t *testing.T) { testbed.Run(t, program, name) })
	}
}

func TestOnlyAWellFormedRequestWithItsDoorbellRuns(t *testing.T) {
	program := compileTestProgram(t, "ring")
	require.Equal(t, "completed\n", testbed.Run(t, program, "none"))
	require.Equal(t, "no completion\n", testbed.Run(t, program, "unrung"))

	// A malformed request fails its whole fabric, so each of these has its own.
	for flaw, reason := range map[string]string{
		"empty":    "must have from 1 to 63 segments",
		"short":    "has too few segments for its opcode",
		"long":     "goes on past the doorbell record",
		"index":    "has another block's index",
		"opcode":   "has an opcode that the model does not know",
		"flags":    "has flags that the model does not know",
		"inline":   "has more inline data than segments",
		"number":   "has another QP's number|the doorbell is .* but the request at block 0 starts",
		"doorbell": "the doorbell is .* but the request at block 0 starts",
		"record":   "the doorbell names block 0, but the doorbell record ends at block 0",
		"overfull": "the doorbell record is at block",
		"register": "does not use that register",
		"forecast": "is not as predicted",
	} {
		t.Run(flaw, func(t *testing.T) {
			output, status := mlx5model(t, program, flaw)
			require.Equal(t, statusMalformed, status, output)
			require.Regexp(t, "aborting process .*("+reason+")", output)
		})
	}
}
