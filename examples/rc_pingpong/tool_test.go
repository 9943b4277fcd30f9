//go:build rxe || model

package main

import (
	"testing"

	"github.com/rdma/rdma/examples/internal/pingpong/pingpongtest"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestPlaysAgainstTheCTool(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	pingpongtest.AgainstTool(t, "ibv_rc_pingpong",
		"--chk --events --new_send --iters=20 --size=20000 --mtu=512 --rx-depth=4 --sl=1 --gid-idx=0 --ib-port=1 --ib-dev="+testbed.Device)
}
