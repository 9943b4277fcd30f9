package main

import (
	"os"
	"slices"
	"strings"

	"github.com/pkg/errors"
)

// changelog is what the check needs of CHANGELOG.md.
type changelog struct {
	// lastRelease is the first word of the first heading of level 2 that is not "Unreleased".
	lastRelease string
	// changesWithStep has the first column of each row under "Upgrading", above the last release,
	// whose second column is not empty.
	changesWithStep []string
}

func readChangelog(path string) (changelog, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return changelog{}, errors.WithStack(err)
	}
	var c changelog
	var heading string
	for line := range strings.Lines(string(text)) {
		line = strings.TrimSpace(line)
		if strings.HasPrefix(line, "#") {
			heading = line
		}
		if strings.HasPrefix(line, "## ") && line != "## Unreleased" {
			c.lastRelease = strings.Fields(line)[1]
			return c, nil
		}
		if heading != "### Upgrading" || !strings.HasPrefix(line, "|") {
			continue
		}
		change, step, _ := strings.Cut(line[1:], "|")
		if strings.Trim(step, "| ") != "" {
			c.changesWithStep = append(c.changesWithStep, change)
		}
	}
	return changelog{}, errors.Errorf("%s has no heading for a release, such as \"## v1.0.0\"", path)
}

func (c changelog) hasStepFor(name string) bool {
	return slices.ContainsFunc(c.changesWithStep, func(change string) bool {
		return strings.Contains(change, "`"+name+"`")
	})
}
