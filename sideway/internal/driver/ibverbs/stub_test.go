//go:build !(cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64))

package ibverbs

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBuildWithoutTheCoreSaysWhy(t *testing.T) {
	require.ErrorContains(t, notBuilt("darwin", "arm64"), "need Linux")
	require.ErrorContains(t, notBuilt("linux", "s390x"), "64-bit little-endian")
	require.ErrorContains(t, notBuilt("linux", "amd64"), "CGO_ENABLED=1")
	_, err := List()
	require.ErrorIs(t, err, syscall.ENODEV)
	_, err = Opener("rxe0")(nil)
	require.ErrorIs(t, err, syscall.ENODEV)
}
