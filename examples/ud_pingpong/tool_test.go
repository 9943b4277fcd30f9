//go:build rxe || model

package main

import (
	"testing"

	"github.com/rdma/rdma/examples/internal/pingpong/pingpongtest"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestPlaysAgainstTheCTool(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	pingpongtest.AgainstTool(t, "ibv_ud_pingpong",
		"--chk --events --iters=20 --size=999 --rx-depth=4 --sl=1 --gid-idx=0 --ib-port=1 --ib-dev="+testbed.Device)
}
