// Package compare holds the benchmarks that rsocket, endpoint and loopback TCP all run. They use
// the public API only, on the device that $SIDEWAY_DEVICE names, or else on soft0.
//
// The server runs in the benchmark's process (processes=1) or in a child (processes=2). Set
// GOMAXPROCS for both through the environment, and add busy neighbours with -hogs.
package compare
