// Package probe is a user's package whose tests run under rxevm.
package probe

import "os"

func inGuest() bool { return os.Getenv("RXEVM") != "" }
