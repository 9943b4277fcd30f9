// Package perf measures bandwidth and latency between a client and a server.
//
// The client sends a Plan, and the server follows it. For each size, both make fresh
// resources, run a short round to warm up and then the timed one, and check after each
// that the right bytes arrived. A control connection keeps them in step, and tells each
// of the other's failure or death.
//
// A Side runs one test at a time.
package perf
