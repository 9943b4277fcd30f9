package main

import (
	"testing"

	"github.com/rdma/rdma/examples/internal/pingpong/pingpongtest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { pingpongtest.Main(m, main) }

func TestPlaysAgainstItself(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	pingpongtest.Plays(t, map[string]string{
		"-n 20 -c":            "\n40960 bytes in",
		"-ec -n 50 -r 1 -s 1": "\n100 bytes in",
		"--events --iters=9 --size 0 --gid-idx=0 --chk": "\n9 iters in",
	})
}

func TestWrongDataFailsTheCheck(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	pingpongtest.FindsWrongData(t)
}

func TestWrongFlagsAreRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.UD)
	pingpongtest.Refuses(t, map[string]string{
		"-s 4097": "must fit the port's MTU",
		"-m 1024": "unknown shorthand flag",
		"-i 9":    "port 9",
	})
}
