//go:build rxe || model

package cmcheck

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

func TestConnectionManagerBehavesAsLinuxDoes(t *testing.T) {
	testbed.RequireRoCEOrInfiniBand(t) // the model has no iWARP, whose events differ
	for name, check := range checks() {
		t.Run(name, func(t *testing.T) { require.NoError(t, check(testbed.Addr)) })
	}
}
