//go:build rxe

package main

import (
	"testing"

	"github.com/rdma/rdma/examples/internal/pingpong/pingpongtest"
)

func TestPlaysAgainstTheCTool(t *testing.T) {
	for _, flags := range []string{
		"-c -n 20",
		"-c -e -n 600 -s 1", // more than the receives posted at first
		"--chk --events --iters=20 --size=999 --rx-depth=4 --sl=1 --gid-idx=0 --ib-dev=rxe0 --ib-port=1",
	} {
		pingpongtest.AgainstTool(t, "ibv_ud_pingpong", flags)
	}
}
