//go:build !rxe && !model

package connecter_test

import (
	"testing"

	"github.com/rdma/rdma/sideway"
)

// watchKernel has nothing to count outside the virtual machine.
func watchKernel(*testing.T, *sideway.Device) (check func()) { return func() {} }
