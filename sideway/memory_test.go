package sideway_test

import (
	"encoding/json"
	"math"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestAllocatedMemoryIsZeroedAlignedAndOutlivesClose(t *testing.T) {
	pd := must(sidewaytest.Open(t).AllocPD())
	for _, size := range []int{1, 4097, 9000, 13000, 25000, 100000, 16<<20 + 1} {
		mr := must(pd.AllocMR(size, 0))
		p := mr.Bytes()
		require.Equal(t, []int{size, size}, []int{len(p), cap(p)})
		require.Zero(t, uintptr(unsafe.Pointer(&p[0]))%uintptr(os.Getpagesize()))
		require.Zero(t, p[0]|p[size-1])
		require.Zero(t, mr.Access(), "no right is on by default")
		require.NoError(t, mr.Close())
		runtime.GC()
		p[0], p[size-1] = 1, 1
	}
}

func TestRemoteWriteAndAtomicImplyLocalWrite(t *testing.T) {
	pd := must(sidewaytest.Open(t).AllocPD())
	for _, right := range []sideway.Access{sideway.RemoteWrite, sideway.RemoteAtomic} {
		require.Equal(t, right|sideway.LocalWrite, must(pd.AllocMR(8, right)).Access())
	}
	require.Equal(t, sideway.RemoteRead, must(pd.AllocMR(8, sideway.RemoteRead)).Access())
}

func TestRelaxedOrderingIsTakenByAnyDevice(t *testing.T) {
	a, b := setup{}.pair(t)
	b.mr = must(b.pd.AllocMR(4096, sideway.LocalWrite|sideway.RelaxedOrdering))
	exchange(t, a, b)
}

func growStack(depth int) byte {
	var frame [1024]byte
	if depth > 0 {
		frame[depth%len(frame)] = growStack(depth - 1)
	}
	return frame[0]
}

func TestRegisteredLocalArrayDoesNotMoveWithTheStack(t *testing.T) {
	a, b := setup{}.pair(t)
	var local [16]byte
	b.recv(1, must(b.pd.RegisterMR(local[:], sideway.LocalWrite)).All()) // and the MR is forgotten
	growStack(1000)
	runtime.GC()
	runtime.GC()
	a.mustPost(func(s *sideway.Batch) { s.Send(2, a.fill(0, 16)) })
	b.received(1)
	require.Equal(t, a.bytes(0, 16), local[:])
}

func TestBufferGivesItsBytesOnlyWhenRight(t *testing.T) {
	mr := must(must(sidewaytest.Open(t).AllocPD()).AllocMR(100, 0))
	require.Equal(t, mr.Range(10, 20), mr.Slice(mr.Bytes()[10:30]))
	require.Same(t, &mr.Bytes()[10], &mr.Range(10, 20).Bytes()[0])
	require.Nil(t, mr.Range(90, 20).Bytes())
	require.ErrorContains(t, mr.Range(90, 20).Err(), "outside its MR")
	require.NoError(t, mr.All().Err())
}

func TestRemoteBufferSurvivesBothEncodings(t *testing.T) {
	want := sideway.NewRemoteBuffer(1<<63+4096, 64, 7)
	text := must(json.Marshal(want))
	require.JSONEq(t, `{"addr":9223372036854779904,"len":64,"rkey":7}`, string(text))
	var got sideway.RemoteBuffer
	require.NoError(t, json.Unmarshal(text, &got))
	require.Equal(t, want, got)

	got = sideway.RemoteBuffer{}
	require.NoError(t, got.UnmarshalBinary(must(want.MarshalBinary())))
	require.Equal(t, want, got)

	for _, wrong := range []string{`{"addr":1,"len":2}`, `{"addr":1,"len":-2,"rkey":3}`, `{"addr":18446744073709551615,"len":2,"rkey":3}`, `{"addr":0,"len":9223372036854775808,"rkey":3}`, `[]`} {
		require.Error(t, json.Unmarshal([]byte(wrong), &got), wrong)
	}
	require.Error(t, got.UnmarshalBinary(make([]byte, 19)))
	require.Equal(t, want, got, "a failed read changes nothing")
	for _, wrong := range []sideway.RemoteBuffer{want.Range(60, 5), sideway.NewRemoteBuffer(math.MaxUint64, 2, 1), sideway.NewRemoteBuffer(0, -1, 1)} {
		require.Error(t, wrong.Err())
		require.Error(t, errOf(json.Marshal(wrong)))
		require.Error(t, errOf(wrong.MarshalBinary()))
	}
}
