package qpstate_test

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdma/rdma/qpstate"
)

func TestIWARPLeavesConnectingToTheConnectionManager(t *testing.T) {
	for _, edge := range qpstate.Edges(qpstate.RC) {
		err := qpstate.CheckIWARP(edge.From, edge.To, edge.Required)
		connects := edge.To == qpstate.RTR || edge.To == qpstate.RTS && edge.From != qpstate.RTS
		if connects || edge.To == qpstate.SQD {
			assert.ErrorIs(t, err, errors.ErrUnsupported, "%v -> %v", edge.From, edge.To)
		} else {
			assert.NoError(t, err)
		}
	}
	assert.EqualError(t, qpstate.CheckIWARP(qpstate.RTS, qpstate.RTS, qpstate.MaskAccess|qpstate.MaskMinRNRTimer),
		"qpstate: RC RTS -> RTS on iWARP: surplus MinRNRTimer (remove it)")
	assert.NotErrorIs(t, qpstate.CheckIWARP(qpstate.Reset, qpstate.RTS, qpstate.MaskState), errors.ErrUnsupported)
}
