package iwarp

import (
	"errors"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// recordingQP keeps the buffers of each post.
type recordingQP struct {
	driver.QP
	posts [][]driver.SGE
}

func (q *recordingQP) PostSend(list *driver.SendList) (int, error) {
	if list.Linked != 0 {
		return 0, errors.New("the list has moved, but keeps its links")
	}
	list.Linked = int32(len(list.WRs)) // as the cgo core does
	q.posts = append(q.posts, slices.Clone(list.SGEs))
	return len(list.WRs), nil
}

func TestWriteAndSendThatChelsioWouldFuseArePostedApart(t *testing.T) {
	inner := &recordingQP{}
	q := &qp{QP: inner, pd: &pd{quirks: new(driver.ProviderCxgb4.Quirks())}}
	q.sends.init(q.pd, &cq{queues: map[uint64]*queue{}}, 9, 4, true)
	write := driver.SendWR{Op: driver.OpWrite, Flags: driver.Inline, NumSGE: 1}
	send := driver.SendWR{Op: driver.OpSend, NumSGE: 1}
	sges := []driver.SGE{{Len: 1}, {Len: 4}, {Len: 2}, {Len: 16}}

	posted, err := q.PostSend(&driver.SendList{WRs: []driver.SendWR{write, send, write, send}, SGEs: sges})
	require.NoError(t, err)
	require.Equal(t, 4, posted)
	require.Equal(t, [][]driver.SGE{sges[:3], sges[3:]}, inner.posts)
}
