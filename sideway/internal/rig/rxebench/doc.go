// Package rxebench holds the benchmarks that set this library against C on Soft-RoCE and
// belong to no one package: sideway perf against perftest, and validated transitions against
// raw ones. They need the build tag rxe and the virtual machine; make bench runs them.
package rxebench
