package rsocket

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
)

func FuzzHello(f *testing.F) {
	valid := hello{
		credits: 224,
		slots:   sideway.NewRemoteBuffer(0x7000, slotCount*slotSize, 7),
		buffer:  sideway.NewRemoteBuffer(0x1000, 4096, 7),
	}.marshal()
	f.Add(valid)
	f.Add(valid[:helloSize-1])
	f.Add(make([]byte, 56))
	f.Fuzz(func(t *testing.T, data []byte) {
		parsed, err := parseHello(data)
		if err != nil {
			require.ErrorIs(t, err, ErrProtocol)
			return
		}
		require.Positive(t, parsed.credits)
		require.Positive(t, parsed.buffer.Len())
		require.GreaterOrEqual(t, parsed.slots.Len(), slotCount*slotSize)
		// Bytes 4 to 7, and the flags but for the byte order, are ignored.
		encoded := parsed.marshal()
		require.Equal(t, []byte{data[0], data[1] & flagBigEndian, data[2], data[3]}, encoded[:4])
		require.Equal(t, data[8:helloSize], encoded[8:])
	})
}
