package endpoint

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// The bytes are spelled out here, so that a change of the format cannot pass unnoticed.
var (
	GoodHello = []byte{'S', 'E', 'P', 2, 2, 16, 0, 4, 0, 0, 4, 0, 0, 0x10, 0, 0, 'h', 'i'}
	helloOf   = hello{frames: 16, eagerLimit: 1024, recvBuffer: 4096, maxMessage: 1 << 20}
	noCredits = []byte{2, 0, 0, 0, 0, 0, 0, 0}
	short     = []byte{1, 0, 0, 1, 'x'}
	firstPart = []byte{2, 0, 0, 1, 'x'}
	notice    = []byte{9, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 9}
	eof       = []byte{10, 0, 0, 0}
	end       = []byte{13, 0, 0, 0}
	resize    = []byte{14, 0, 0, 4, 0, 0, 0, 64}
)

const pushed, held, readable = 0, 1, 2

func frameOf(records ...[]byte) []byte { return slices.Concat(noCredits, slices.Concat(records...)) }

func rendezvousOf(slot, mode byte, addr uint64, length uint64) []byte {
	return appendUint(appendUint(appendUint([]byte{3, 0, 0, 22, slot, mode}, addr, 8), length, 8), 7, 4)
}

func dataOf(slot byte, n int) []byte {
	return append(append(appendUint([]byte{4}, uint64(1+n), 3), slot), make([]byte, n)...)
}

var fullMessage = append([]byte{1, 0, 4, 0}, make([]byte, 1024)...)

// WrongFrames are refused, with these words, by an endpoint that has said helloOf.
var WrongFrames = map[string][][]byte{
	"no header of version 2":  {{1, 0, 0, 0, 0, 0, 0, 0}},
	"frame of 3 bytes":        {{2, 0, 0}},
	"any receive buffer":      {{2, 0, 0, 0, 0xff, 0, 0, 0}},
	"never spent":             {{2, 1, 0, 0, 0, 0, 0, 0}},
	"past the end":            {frameOf([]byte{1, 0, 0, 2, 0})},
	"unknown type 0":          {frameOf([]byte{0, 0, 0, 0})},
	"unknown type 16":         {frameOf([]byte{16, 0, 0, 0})},
	"has 1 bytes, not 0":      {frameOf([]byte{13, 0, 0, 1, 0})},
	"slot 64":                 {frameOf([]byte{7, 0, 0, 1, 64})},
	"answers for slot 0":      {frameOf([]byte{6, 0, 0, 1, 0})},
	"pulls 1 bytes":           {frameOf([]byte{5, 0, 0, 9, 0, 0, 0, 0, 0, 0, 0, 0, 1})},
	"two rendezvous requests": {frameOf(rendezvousOf(1, held, 0, 5000), rendezvousOf(1, held, 0, 5000))},
	"unknown mode 3":          {frameOf(rendezvousOf(1, 3, 0, 5000))},
	"a message of 1048577":    {frameOf(rendezvousOf(1, held, 0, 1<<20+1))},
	"eager message of 1025":   {frameOf(firstPart, fullMessage)},
	"not fit the address":     {frameOf(rendezvousOf(1, readable, 1<<64-1, 5000))},
	"pushes more":             {frameOf(rendezvousOf(1, pushed, 0, 4000), rendezvousOf(2, pushed, 0, 97))},
	"more data for slot 1":    {frameOf(rendezvousOf(1, held, 0, 5000), dataOf(1, 1))},
	"more data for slot 2":    {frameOf(rendezvousOf(2, pushed, 0, 1025), dataOf(2, 1026))},
	"request in the middle":   {frameOf(firstPart, rendezvousOf(1, held, 0, 5000))},
	"ended in the middle":     {frameOf(firstPart, end)},
	"with a rendezvous open":  {frameOf(rendezvousOf(1, held, 0, 5000), end)},
	"after its end":           {frameOf(end, notice)},
	"after its last":          {frameOf(eof, short)},
	"before the last one":     {frameOf(resize, resize)},
	"which nobody asked for":  {frameOf([]byte{15, 0, 0, 12, 0, 0, 8, 0, 0, 0, 0, 0, 0, 0, 0, 0})},
	"more than its credits":   slices.Repeat([][]byte{frameOf(fullMessage)}, 4),
	"notice without a credit": slices.Repeat([][]byte{frameOf(bytes.Repeat(notice, 80))}, 4),
}

func TestHelloHasItsDocumentedForm(t *testing.T) {
	require.Equal(t, GoodHello, helloOf.encode([]byte("hi")))
}

func FuzzHello(f *testing.F) {
	f.Add(GoodHello)
	f.Add(encodeRejection([]byte("no")))
	f.Fuzz(func(t *testing.T, p []byte) {
		h, data, err := parseHello(p)
		if err != nil {
			require.ErrorIs(t, err, ErrProtocol)
			return
		}
		require.True(t, bytes.HasPrefix(p, h.encode(data)))
	})
}

// FuzzFrame feeds an endpoint that has no device, and so can only parse and keep.
func FuzzFrame(f *testing.F) {
	for _, frames := range WrongFrames {
		f.Add(frames[0])
	}
	f.Add(frameOf(firstPart, short, rendezvousOf(3, pushed, 0, 1100), dataOf(3, 9), notice, []byte{7, 0, 0, 1, 3}, []byte{11, 0, 0, 0}, end))
	f.Add(frameOf(short, rendezvousOf(3, readable, 0, 5000), short, []byte{12, 0, 0, 0}, resize, eof))
	f.Fuzz(func(t *testing.T, frame []byte) {
		e := newEndpoint(nil, Config{})
		e.self, e.peer, e.eagerLimit, e.maxMessage = helloOf, helloOf, helloOf.eagerLimit, 1<<20
		buffers := &slab{size: baseFrameSize(16), count: 16}
		e.rx = receiver{base: buffers, buffers: buffers, granted: credits{16, maxNotices, helloOf.recvBuffer}}
		for range 3 {
			if err := e.handleFrame(frame); err != nil {
				require.ErrorIs(t, err, ErrProtocol)
				break
			}
		}
		require.LessOrEqual(t, e.in.unexpected.Len(), helloOf.recvBuffer)
		require.LessOrEqual(t, e.in.pushedBytes, helloOf.recvBuffer)
		require.LessOrEqual(t, e.in.notices.count, maxNotices)
		require.LessOrEqual(t, e.out.control.count, maxRendezvous+1)
		for p := e.in.unexpected.Bytes(); len(p) > 0; p = p[recordLen(p):] {
			require.Contains(t, []recordType{recordVoid, recordMessage, recordRendezvous}, record(p).typ())
		}
	})
}
