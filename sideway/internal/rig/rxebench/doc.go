// Package rxebench sets sideway perf against perftest on Soft-RoCE. It needs the build tag rxe
// and the virtual machine; make bench runs it.
package rxebench
