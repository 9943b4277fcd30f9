package main

import (
	"testing"

	"github.com/rdma/rdma/examples/internal/pingpong/pingpongtest"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestMain(m *testing.M) { pingpongtest.Main(m, main) }

func TestPlaysAgainstItself(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	pingpongtest.Plays(t, map[string]string{
		"-n 20 -c":                          "\n163840 bytes in",
		"-ecN -n 50 -r 1 -s 0x10001 -m 512": "\n6553700 bytes in",
		"--events --iters=9 --size 0 --gid-idx=0 --chk": "\n9 iters in",
	})
}

func TestWrongDataFailsTheCheck(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	pingpongtest.FindsWrongData(t)
}

func TestWrongFlagsAreRefused(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.ManualConnect)
	pingpongtest.Refuses(t, map[string]string{
		"-m 1500":                "1500",
		"-n 0":                   "1 or more",
		"-g 99":                  "filled slots",
		"-d none9":               "none9",
		"-t -d soft0":            "timestamps",
		"-o -d soft0":            "on-demand",
		"-s 9223372036854775807": "2 GiB",
	})
}

func TestIWARPIsRefusedWithARemedy(t *testing.T) {
	if sidewaytest.Has(t, sidewaytest.ManualConnect) {
		t.Skip("this device can be connected by hand")
	}
	pingpongtest.Refuses(t, map[string]string{"": "connects only through the connection manager"})
}
