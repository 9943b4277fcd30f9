// Package rxetest is the former name of package testbed, and goes when its last user has moved.
package rxetest

import (
	"testing"

	"github.com/rdma/rdma/internal/testbed"
)

// These are package testbed's.
type (
	Link = testbed.Link
	Peer = testbed.Peer
)

// GIDIndex is that of Soft-RoCE.
const GIDIndex = 1

// These are package testbed's.
var (
	Device         = testbed.Device
	Addr           = testbed.Addr
	Require        = testbed.RequireVM
	Resources      = testbed.Resources
	AwaitResources = testbed.AwaitResources
	NewLink        = testbed.NewLink
	Run            = testbed.Run
	Start          = testbed.Start
	StartCommand   = testbed.StartCommand
)

// Kernel is testbed.Kernel.
func Kernel(testing.TB) string { return testbed.Kernel() }
