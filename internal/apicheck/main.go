// Apicheck fails if the module's API has a break since the last release that the changelog does not
// name with its upgrade step. Run it with make check-api, which installs apidiff for it.
//
// It works in four steps:
//
//  1. It reads the name of the last release and the upgrade steps from CHANGELOG.md.
//  2. It reads the outline of that release's API from released.txt. The file is committed, so the
//     check needs no git history. Where git has the release, the outline is made again from it, and
//     must equal the file.
//  3. It makes the outline of the working tree, and has apidiff compare the two.
//  4. It looks for each incompatible change in the changelog's table of upgrade steps.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/pkg/errors"
	"golang.org/x/tools/txtar"
)

const (
	changelogFile = "CHANGELOG.md"
	recordFile    = "internal/apicheck/released.txt"
)

func main() {
	log.SetFlags(0)
	log.SetPrefix("apicheck: ")
	record := flag.Bool("record", false, "write "+recordFile+" from the changelog's last release, and check nothing")
	flag.Parse()

	var err error
	if *record {
		err = writeRecord(".")
	} else {
		err = check(".", os.Stdout)
	}
	if err != nil {
		log.Fatal(err)
	}
}

// check runs the four steps on the module in root.
func check(root string, out io.Writer) error {
	changes, err := readChangelog(filepath.Join(root, changelogFile))
	if err != nil {
		return err
	}
	released, err := readRecord(root, changes.lastRelease, out)
	if err != nil {
		return err
	}
	current, err := outlineModule(root)
	if err != nil {
		return err
	}
	breaks, err := findBreaks(root, released, current)
	if err != nil {
		return err
	}

	unnamed := 0
	for _, b := range breaks {
		if changes.hasStepFor(b.name) {
			fmt.Fprintf(out, "has its upgrade step: %s\n", b)
			continue
		}
		fmt.Fprintf(out, "HAS NO UPGRADE STEP: %s\n", b)
		unnamed++
	}
	if unnamed > 0 {
		return errors.Errorf("%d of %d breaks since %s have no upgrade step. Undo each, or add a row to the table under "+
			"\"Upgrading\" in %s, with its name in backquotes in the first column and what to do in the second",
			unnamed, len(breaks), changes.lastRelease, changelogFile)
	}
	fmt.Fprintf(out, "Every break since %s has its upgrade step (%d in all).\n", changes.lastRelease, len(breaks))
	return nil
}

// recordHeading is the first line of the record of a release.
func recordHeading(release string) string {
	return fmt.Sprintf("The API of release %s. Written by make record-api: do not edit.\n", release)
}

// readRecord returns the committed outline of a release. It compares it with git's if it can.
func readRecord(root, release string, out io.Writer) (*txtar.Archive, error) {
	record, err := txtar.ParseFile(filepath.Join(root, recordFile))
	if err != nil {
		return nil, errors.Wrap(err, "cannot read the released API; make record-api writes it")
	}
	if string(record.Comment) != recordHeading(release) {
		return nil, errors.Errorf("the last release in %s is %s, but %s is of another; run make record-api", changelogFile, release, recordFile)
	}
	if !gitHas(root, release) {
		fmt.Fprintf(out, "This checkout has no commit %s, so %s is used without being compared with it.\n", release, recordFile)
		return record, nil
	}
	fromGit, err := outlineRelease(root, release)
	if err != nil {
		return nil, err
	}
	if !bytes.Equal(txtar.Format(record), txtar.Format(fromGit)) {
		return nil, errors.Errorf("%s is not the API of commit %s; run make record-api", recordFile, release)
	}
	fmt.Fprintf(out, "%s is the API of commit %s.\n", recordFile, release)
	return record, nil
}

func writeRecord(root string) error {
	changes, err := readChangelog(filepath.Join(root, changelogFile))
	if err != nil {
		return err
	}
	if !gitHas(root, changes.lastRelease) {
		return errors.Errorf("this checkout has no commit or tag %s; fetch the history first", changes.lastRelease)
	}
	record, err := outlineRelease(root, changes.lastRelease)
	if err != nil {
		return err
	}
	return errors.WithStack(os.WriteFile(filepath.Join(root, recordFile), txtar.Format(record), 0o644))
}

// gitHas is false in a shallow clone, in an unpacked archive, and on a machine without git.
func gitHas(root, release string) bool {
	_, err := run(root, "git", "cat-file", "-e", release+"^{commit}")
	return err == nil
}

// outlineRelease makes the outline of a commit or tag.
func outlineRelease(root, release string) (*txtar.Archive, error) {
	dir, err := os.MkdirTemp("", "apicheck")
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer os.RemoveAll(dir) //nolint:errcheck // a temporary folder

	const archive = "release.tar"
	if _, err := run(root, "git", "archive", "--output", filepath.Join(dir, archive), release); err != nil {
		return nil, err
	}
	if _, err := run(dir, "tar", "-xf", archive); err != nil {
		return nil, err
	}
	outline, err := outlineModule(dir)
	if err != nil {
		return nil, err
	}
	outline.Comment = []byte(recordHeading(release))
	return outline, nil
}

// environment fixes the platform, so that every machine makes the same outline. With -trimpath, the
// build cache also serves the copies in temporary folders.
func environment() []string {
	return append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0", "GOWORK=off", "GOFLAGS=-trimpath")
}

// run returns what a program printed on stdout. Its error has what the program printed on stderr.
func run(dir, program string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.Command(program, args...)
	cmd.Dir = dir
	cmd.Env = environment()
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	return string(stdout), errors.Wrapf(err, "%s%s failed", stderr.String(), cmd)
}
