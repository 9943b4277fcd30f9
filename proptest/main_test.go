package proptest_test

import (
	"flag"
	"log"
	"os"
	"strings"
	"testing"
)

// TestMain changes two of rapid's defaults. The command line and the environment still override them.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{
		"seed":       "1",    // the same cases in every run
		"nofailfile": "true", // the seed repeats a failure, and the VM cannot write to the tree
	} {
		if os.Getenv("RAPID_"+strings.ToUpper(name)) != "" {
			continue
		}
		if err := flag.Set("rapid."+name, value); err != nil {
			log.Fatal(err)
		}
	}
	os.Exit(m.Run())
}
