package mtu_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/mtu"
)

func Example() {
	theirs, _ := mtu.Parse("4K")
	agreed := mtu.Min(mtu.MTU1024, theirs)
	fmt.Println(agreed.Bytes(), "bytes, code", uint8(agreed))
	// Output: 1024 bytes, code 3
}

func TestCodesAndSizesConvert(t *testing.T) {
	for code, size := range map[mtu.MTU]int{1: 256, 2: 512, 3: 1024, 4: 2048, 5: 4096} {
		require.Equal(t, size, code.Bytes())
		got, err := mtu.FromBytes(size)
		require.NoError(t, err)
		require.Equal(t, code, got)
	}
	for _, code := range []mtu.MTU{0, 6, 255} {
		require.False(t, code.Valid())
		require.Zero(t, code.Bytes())
	}
	for _, size := range []int{-256, 0, 128, 1500, 8192} {
		_, err := mtu.FromBytes(size)
		require.ErrorContains(t, err, "use 256, 512, 1024, 2048 or 4096")
	}
}

func TestParseTakesOrdinarySpellings(t *testing.T) {
	for _, text := range []string{"4096", " 4096\n", "0x1000", "4K", "4 kb", "4KiB", "4096 bytes", "4096[B]", "4096 (5)", "IBV_MTU_4096", "mtu.MTU4096"} {
		got, err := mtu.Parse(text)
		require.NoError(t, err, text)
		require.Equal(t, mtu.MTU4096, got, text)
	}
}

func TestParseRefusesCodesAndOtherSizes(t *testing.T) {
	for _, text := range []string{"", "0", "3", "0x3", "0400", "-1024", "1500", "8K", "1024 (5)", "jumbo"} {
		_, err := mtu.Parse(text)
		require.ErrorContains(t, err, "256, 512, 1024, 2048", text)
	}
	_, err := mtu.Parse(strings.Repeat("1", 1<<20))
	require.EqualError(t, err, "mtu: text of 1048576 bytes is over the limit of 4096")
}

func TestMinIgnoresAnUnsetMTU(t *testing.T) {
	require.Equal(t, mtu.MTU512, mtu.Min(mtu.MTU4096, mtu.MTU512))
	require.Equal(t, mtu.MTU512, mtu.Min(0, mtu.MTU512))
	require.Equal(t, mtu.MTU512, mtu.Min(mtu.MTU512, 0))
}

func TestJSONIsANumberOfBytes(t *testing.T) {
	data, err := json.Marshal([]mtu.MTU{mtu.MTU1024, 0})
	require.NoError(t, err)
	require.JSONEq(t, "[1024,0]", string(data))

	var got []mtu.MTU
	require.NoError(t, json.Unmarshal([]byte(`[1024, "2k", 0, null]`), &got))
	require.Equal(t, []mtu.MTU{mtu.MTU1024, mtu.MTU2048, 0, 0}, got)

	kept := mtu.MTU512
	require.Error(t, json.Unmarshal([]byte("1500"), &kept))
	require.Equal(t, mtu.MTU512, kept)

	_, err = json.Marshal(mtu.MTU(9))
	require.ErrorContains(t, err, "code 9 is not a path MTU")
}
