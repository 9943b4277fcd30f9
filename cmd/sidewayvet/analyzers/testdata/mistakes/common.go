// Package mistakes holds the cases of the checks. A function with no "want" comment is right, or
// is one about which the checks cannot know.
package mistakes

import (
	"context"
	"log"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
)

var (
	ctx    context.Context
	buf    sideway.Buffer
	peer   sideway.QPAddress
	toInit = qpstate.RCToInit().Port(1).PKeyIndex(0).Access(0)
)

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func warn(err error) {
	if err != nil {
		log.Print(err)
	}
}
