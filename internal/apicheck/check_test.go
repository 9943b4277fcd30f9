//go:build apidiff

package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/tools/txtar"
)

// releasedModule has one of each kind of declaration that an outline must keep.
const releasedModule = `
-- go.mod --
module example.com/m

go 1.26
-- go.sum --
-- CHANGELOG.md --
## Unreleased

### Upgrading

| Change | What to do |
|---|---|
ROWS

## v1

### Upgrading

| ` + "`conn.Dial`" + ` was renamed | This step is for the release before |
-- internal/apicheck/released.txt --
-- internal/engine/engine.go --
package engine

type Stats struct{ Sent, Lost int }
type Moved struct{ Idle int }

func Private() {}
-- old/old.go --
package old
-- conn/conn.go --
package conn

import "example.com/m/internal/engine"

const Version = 1
const Share = 1.0 / 3

var ErrClosed error

type Stats = engine.Stats
type KeepAlive struct{ Idle int }
type Key struct{ id int }
type Handle interface{ handle(int) }
type Step[A, B any] struct{}
type Conn struct{ base }
type base struct{}

func Dial(address string) *Conn { return nil }
func (*Conn) Close() error { return nil }
func (Conn) handle(int) {}
func (base) Num() int { return 0 }
func (Step[A, B]) Port(int) {}
`

// module is a git repository whose tag v1 is releasedModule, with that release recorded.
type module struct {
	t    *testing.T
	root string
}

func newModule(t *testing.T) module {
	t.Parallel()
	m := module{t: t, root: t.TempDir()}
	files, err := txtar.FS(txtar.Parse([]byte(releasedModule)))
	require.NoError(t, err)
	require.NoError(t, os.CopyFS(m.root, files))
	m.git("init", "-q")
	m.git("add", ".")
	m.git("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false", "commit", "-qm", "v1")
	m.git("tag", "v1")
	require.NoError(t, writeRecord(m.root))
	return m
}

func (m module) git(args ...string) {
	_, err := run(m.root, "git", args...)
	require.NoError(m.t, err)
}

func (m module) edit(file, from, to string) {
	path := filepath.Join(m.root, file)
	text, err := os.ReadFile(path)
	require.NoError(m.t, err)
	require.Contains(m.t, string(text), from)
	require.NoError(m.t, os.WriteFile(path, []byte(strings.Replace(string(text), from, to, 1)), 0o600))
}

func (m module) remove(path string) {
	require.NoError(m.t, os.RemoveAll(filepath.Join(m.root, path)))
}

func (m module) check() (string, error) {
	var out strings.Builder
	err := check(m.root, &out)
	return out.String(), err
}

func TestEachBreakFailsUntilTheChangelogHasItsStep(t *testing.T) {
	m := newModule(t)
	m.remove("old")
	m.edit("conn/conn.go", "Version = 1", "Version = 2")
	m.edit("conn/conn.go", "1.0 / 3", "1.0 / 4")
	m.edit("conn/conn.go", "var ErrClosed error", "")
	m.edit("conn/conn.go", "address string", "address string, port int")
	m.edit("conn/conn.go", "Close() error { return nil }", "Close() {}")
	m.edit("conn/conn.go", "Port(int)", "Port(uint8)")
	m.edit("conn/conn.go", "id int", "id []int")
	m.edit("conn/conn.go", "func (Conn) handle(int) {}", "")
	m.edit("conn/conn.go", "Num()", "Number()")
	m.edit("internal/engine/engine.go", "Sent, Lost", "Sent")
	names := []string{
		"old", "conn.Version", "conn.Share", "conn.ErrClosed", "conn.Dial", "conn.Conn.Close", "conn.Step.Port",
		"conn.Key", "conn.Conn", "conn.Conn.Num", "conn.Stats.Lost",
	}

	out, err := m.check()
	require.ErrorContains(t, err, "no upgrade step")
	var rows string
	for _, name := range names {
		require.Contains(t, out, "HAS NO UPGRADE STEP: `"+name+"`")
		rows += "| `" + name + "` has changed | Change the call |\n"
	}

	m.edit("CHANGELOG.md", "ROWS", rows)
	out, err = m.check()
	require.NoError(t, err, out)
}

func TestANameCountsOnlyInARowWithAStep(t *testing.T) {
	m := newModule(t)
	m.edit("conn/conn.go", "func Dial", "func Connect")
	m.edit("CHANGELOG.md", "ROWS", strings.Join([]string{
		"| `conn.Dial` has no step | |",
		"| `conn.DialContext` is another name | Do something |",
		"| Another change | Use `conn.Dial` |",
		"",
		"`conn.Dial` is outside the table.",
		"### New",
		"| `conn.Dial` is in another section | Do something |",
	}, "\n"))
	_, err := m.check()
	require.ErrorContains(t, err, "1 of 1 breaks since v1")
}

func TestChangesThatUsersCannotSeeAreNoBreaks(t *testing.T) {
	m := newModule(t)
	m.edit("conn/conn.go", "type KeepAlive struct{ Idle int }", "type KeepAlive = engine.Moved")
	m.edit("conn/conn.go", "type Key struct{ id int }", "type Key = key\ntype key struct{ name string }")
	m.edit("conn/conn.go", "var ErrClosed", "func Listen() {}\nvar ErrClosed")
	m.edit("internal/engine/engine.go", "func Private() {}", "")
	out, err := m.check()
	require.NoError(t, err, out)
	require.Contains(t, out, "is the API of commit v1")
	require.Contains(t, out, "(0 in all)")
}

func TestACheckoutWithNoHistoryIsCheckedToo(t *testing.T) {
	m := newModule(t)
	m.remove(".git")
	out, err := m.check()
	require.NoError(t, err, out)
	require.Contains(t, out, "has no commit v1")

	m.edit("conn/conn.go", "func Dial", "func Connect")
	out, err = m.check()
	require.Error(t, err)
	require.Contains(t, out, "HAS NO UPGRADE STEP: `conn.Dial`: removed")
	require.ErrorContains(t, writeRecord(m.root), "fetch the history")
}

func TestAnEditedRecordCannotHideABreak(t *testing.T) {
	m := newModule(t)
	m.edit("conn/conn.go", "func Dial", "func Connect")
	m.edit(recordFile, "func Dial", "func Connect")
	_, err := m.check()
	require.ErrorContains(t, err, "is not the API of commit v1")
}

func TestANewReleaseNeedsANewRecord(t *testing.T) {
	m := newModule(t)
	m.edit("CHANGELOG.md", "## Unreleased", "## v2")
	_, err := m.check()
	require.ErrorContains(t, err, "run make record-api")
}
