package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestGuestEnvKeepsAChosenDevice(t *testing.T) {
	assert.Equal(t, []string{"A=1", "SIDEWAY_DEVICE=rxe0", "RXEVM=6.1"}, guestEnv([]string{"A=1", "RXEVM=old"}, "6.1", "rxe0"))
	assert.Equal(t, []string{"SIDEWAY_DEVICE=siw0", "RXEVM=6.1"}, guestEnv([]string{"SIDEWAY_DEVICE="}, "6.1", "siw0"))
	assert.Equal(t, []string{"SIDEWAY_DEVICE=soft0", "RXEVM=6.1"}, guestEnv([]string{"SIDEWAY_DEVICE=soft0"}, "6.1", "rxe0"))
}

func TestOutputsOfATestBinaryAreFound(t *testing.T) {
	files, dirs := testOutputs(strings.Fields(`-test.v -test.run=cpuprofile -test.cpuprofile=cpu.out
		--test.trace /abs/trace -test.testlogfile=log -test.memprofile= -test.gocoverdir=/cover
		-test.artifacts -test.outputdir /out -coverprofile=other -test.blockprofile`))
	assert.Equal(t, []string{"/out/cpu.out", "/abs/trace", "log"}, files)
	assert.Equal(t, []string{"/cover", "/out/_artifacts"}, dirs)
}

func TestOutermostDropsOnlyCoveredPaths(t *testing.T) {
	assert.Equal(t, []string{"/tmp", "/tmp-2", "/tmpx"}, outermost([]string{"/tmp/a/b", "/tmpx", "/tmp", "/tmp-2", "/tmp"}))
	assert.Equal(t, []string{"/"}, outermost([]string{"/tmp", "/"}))
}

func TestScratchFoldersAreRealFoldersOfTheHost(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	link := filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(dir, link))
	assert.Equal(t, []string{dir}, scratchDirs("", link, "/no/such/folder", "/dev", "/", os.Args[0]))
}

func TestAPathThatCannotBeSharedIsRefused(t *testing.T) {
	for path, want := range map[string]string{"/no/such/folder": "create it first", "/dev": "its own /dev", "/": "a folder under it"} {
		_, err := sharedPaths(options{shared: []string{path}, command: []string{"true"}})
		assert.ErrorContains(t, err, want)
	}
}
