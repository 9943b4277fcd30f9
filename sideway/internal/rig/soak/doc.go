// Package soak has the soak test, which mixes verified traffic of every layer with killed
// processes, packet loss and link flaps, and watches what the process and the kernel hold.
// The ordinary tests run it for a moment, and `make soak` for 20 minutes.
package soak
