//go:build linux

package vm

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConcurrentRunsBuildACacheEntryOnce(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "cache", "entry")
	var builds atomic.Int32
	var runs sync.WaitGroup
	for range 8 {
		runs.Go(func() {
			assert.NoError(t, cached(dir, func(partial string) error {
				builds.Add(1)
				assert.NoDirExists(t, dir, "visible before it is whole")
				return os.WriteFile(filepath.Join(partial, "file"), nil, 0o600)
			}))
			assert.FileExists(t, filepath.Join(dir, "file"))
		})
	}
	runs.Wait()
	assert.EqualValues(t, 1, builds.Load())
}

func TestAFailedOrKilledBuildLeavesNothingInTheEntry(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "entry")
	require.ErrorIs(t, cached(dir, func(string) error { return io.ErrShortWrite }), io.ErrShortWrite)
	assert.NoDirExists(t, dir)

	require.NoError(t, os.MkdirAll(dir+".partial/leftover", 0o700))
	require.NoError(t, cached(dir, func(string) error { return nil }))
	assert.NoDirExists(t, filepath.Join(dir, "leftover"))
}

func TestPruneKeepsWhatIsInUse(t *testing.T) {
	cache := t.TempDir()
	old := time.Now().Add(-2 * time.Hour)
	for _, name := range []string{"used", "unused"} {
		require.NoError(t, cached(filepath.Join(cache, name), func(string) error { return nil }))
		require.NoError(t, os.Chtimes(filepath.Join(cache, name), old, old))
	}
	require.NoError(t, cached(filepath.Join(cache, "used"), nil))
	prune(cache, time.Hour)
	assert.DirExists(t, filepath.Join(cache, "used"))
	assert.NoDirExists(t, filepath.Join(cache, "unused"))
}

func TestKernelReleaseMatchesTheWholeSeries(t *testing.T) {
	const depends = "linux-image-6.12-amd64\n  Depends: linux-image-6.12.9+deb12-amd64\n" +
		"linux-image-amd64\n  Depends: linux-image-6.1.0-60-amd64\n"
	assert.Equal(t, "6.1.0-60-amd64", kernelRelease(depends, "6.1"))
	assert.Equal(t, "6.12.9+deb12-amd64", kernelRelease(depends, "6.12"))
	assert.Empty(t, kernelRelease(depends, "6.2"))
}

func TestModulesLoadOnceAndInOrder(t *testing.T) {
	const plan = "insmod /my cache/b.ko \nbuiltin virtio\ninsmod /my cache/b.ko \ninsmod /my cache/a.ko.xz x=1\n"
	assert.Equal(t, []string{"/my cache/b.ko", "/my cache/a.ko.xz"}, loadOrder(plan))
}

func TestArchiveEntriesAreAligned(t *testing.T) {
	var a archive
	a.add("ab", 0o100644, []byte("hello"))
	assert.Equal(t, "070701"+"00000000"+"000081a4"+"00000000"+"00000000"+"00000001"+"00000000"+"00000005"+
		strings.Repeat("00000000", 4)+"00000003"+"00000000"+"ab\x00\x00\x00\x00"+"hello\x00\x00\x00", a.String())
}

func TestAnInitThatCannotRunAloneIsRefused(t *testing.T) {
	_, err := initramfs(t.TempDir(), []byte("#!/bin/sh\n"))
	assert.ErrorContains(t, err, "CGO_ENABLED=0")
}

func TestMissingProgramsAreNamedWithTheirPackages(t *testing.T) {
	t.Setenv("PATH", "")
	assert.EqualError(t, checkInstalled("xz", qemuProgram, "apt-get", "apt-cache"),
		"cannot find xz, qemu-system-x86_64, apt-get, apt-cache; run: sudo apt-get install apt qemu-system-x86 xz-utils")
}

func TestConsoleTellsFaultsFromNoise(t *testing.T) {
	for line, isFault := range map[string]bool{
		"[ 1.5] BUG: kernel NULL pointer dereference, address: 0000000000000010": true,
		"[ 1.5] BUG: scheduling while atomic: rping/97/0x00000002":               true,
		"[ 1.5] kernel BUG at lib/list_debug.c:62!":                              true,
		"[ 1.5] Oops: 0002 [#1] PREEMPT SMP NOPTI":                               true,
		"[ 1.5] general protection fault, probably for non-canonical address":    true,
		"[ 1.5] Kernel panic - not syncing: sysrq triggered crash":               true,
		"[ 1.5] traps: rping[97] general protection fault ip:7f00 sp:7ffc":       false,
		"[ 1.5] DEBUG: nothing":                                                  false,
		"[ 1.5] eth0 speed is unknown, defaulting to 1000":                       false,
	} {
		var c console
		called := false
		c.read(strings.NewReader(line+"\r\n"), io.Discard, func() { called = true })
		assert.Equal(t, isFault, called, line)
		assert.Equal(t, isFault, c.fault == line, line)
	}
}

func TestConsoleKeepsTheFaultAmidAFlood(t *testing.T) {
	var log strings.Builder
	for i := range 2000 {
		if i == 1000 {
			log.WriteString("BUG: first\nBUG: second\n")
		}
		fmt.Fprintln(&log, "line", i)
	}
	var c console
	c.read(strings.NewReader(log.String()), io.Discard, func() {})
	assert.Equal(t, "BUG: first", c.fault)
	assert.Contains(t, c.tail(), "line 999\nBUG: first\nBUG: second\nline 1000\n")
	assert.Len(t, c.lines, 2*logLines)
}

func TestPruneSparesTheLockOfABuild(t *testing.T) {
	dir, old := filepath.Join(t.TempDir(), "entry"), time.Now().Add(-2*time.Hour)
	require.NoError(t, os.WriteFile(dir+".lock", nil, 0o600))
	require.NoError(t, os.Chtimes(dir+".lock", old, old))
	require.NoError(t, cached(dir, func(string) error {
		prune(filepath.Dir(dir), time.Hour)
		assert.FileExists(t, dir+".lock", "a second caller would lock a new file, and build too")
		return nil
	}))
}
