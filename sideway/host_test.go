//go:build !rxe

package sideway_test

import (
	"testing"

	"github.com/rdma/rdma/gid"
)

const slowness = 1

// joinGroup has nothing to do on the software device, where attaching is enough.
func joinGroup(*testing.T, gid.GID) {}
