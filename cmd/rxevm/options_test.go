package main

import (
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestFlagsEndAtTheCommand(t *testing.T) {
	opts, err := parseOptions([]string{"--kernel", " V6.1 ", "-device", "iWARP", "-timeout=90s", "-share", "a,b", "-share", "c", "ls", "-timeout", "x"})
	require.NoError(t, err)
	assert.Equal(t, options{
		kernel: "6.1", device: "siw0", timeout: 90 * time.Second, cpus: 2, memoryMiB: 2048,
		shared: []string{"a,b", "c"}, command: []string{"ls", "-timeout", "x"},
	}, opts)
}

func TestBadOptionsNameTheRemedy(t *testing.T) {
	for args, want := range map[string]string{
		"":                    "no command",
		"-kernel ../6.1 true": "use 6.1 or 6.12",
		"-timeout -1s true":   "use 0 for no limit",
		"-timeout soon true":  "see rxevm -help",
		"-device mlx5_0 true": "use rxe0 or siw0",
		"-cpus 0 true":        "use 1 to 64",
		"-memory 2 true":      "(MiB)",
		"-share= true":        "the path is empty",
		"-kernal 6.1 true":    "see rxevm -help",
	} {
		_, err := parseOptions(strings.Fields(args))
		assert.ErrorContains(t, err, want, args)
	}
}

func TestHelpListsTheFlags(t *testing.T) {
	_, err := parseOptions([]string{"-h"})
	require.ErrorIs(t, err, flag.ErrHelp)
	var usage strings.Builder
	printUsage(&usage)
	assert.Contains(t, usage.String(), "-kernel series")
}
