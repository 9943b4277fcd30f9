//go:build cgo && linux

package mlx5test

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>

// CALL calls a function of the preloaded model, or gives -ENOSYS if the model is not loaded.
#define CALL(name, type, ...) ({ \
	static long (*function) type; \
	if (!function) \
		function = dlsym(RTLD_DEFAULT, "mlx5model_" #name); \
	function ? function(__VA_ARGS__) : -ENOSYS; \
})

static long model_count(const char *name) { return CALL(count, (const char *), name); }
static long model_pause(void) { return CALL(pause, (void)); }
static long model_step(void) { return CALL(step, (void)); }
static long model_resume(void) { return CALL(resume, (void)); }

static long model_predict(uint32_t qp, uint32_t sends, uint32_t receives)
{
	return CALL(predict, (uint32_t, uint32_t, uint32_t), qp, sends, receives);
}
*/
import "C"

import (
	"syscall"
	"testing"
	"unsafe"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
)

// Require skips the test unless it runs on the model.
func Require(tb testing.TB) {
	tb.Helper()
	if !testbed.OnModel() {
		tb.Skip("needs the mlx5 model: go test -exec mlx5model")
	}
}

func check(tb testing.TB, what string, result C.long) int {
	if result < 0 {
		tb.Helper()
		tb.Fatalf("the mlx5 model cannot %s: %v", what, syscall.Errno(-result))
	}
	return int(result)
}

// Count returns how many commands of a name this process has made. The names are the kernel's,
// such as "modify_qp" and "reg_mr". "verbs" counts them all, and "rdma_cm" those of the connection manager.
func Count(tb testing.TB, command string) int {
	name := C.CString(command)
	defer C.free(unsafe.Pointer(name))
	return check(tb, "count "+command, C.model_count(name))
}

// Pause makes the NIC leave this process's rings and doorbell registers alone, until Resume or
// the end of the test. Commands still work, and requests from other processes still arrive.
func Pause(tb testing.TB) {
	check(tb, "pause", C.model_pause())
	tb.Cleanup(func() { Resume(tb) })
}

// Resume ends a pause.
func Resume(tb testing.TB) {
	check(tb, "resume", C.model_resume())
}

// Step makes a paused NIC answer the doorbells that have been rung, and returns how many send
// requests it finished. Their completions are in their CQs when it returns.
func Step(tb testing.TB) int {
	return check(tb, "step", C.model_step())
}

// Predict makes a paused NIC write a QP's next completions before their requests are posted.
// Each is like the last one of its queue. The next Step aborts the process unless the requests
// lead to exactly those completions.
func Predict(tb testing.TB, qp qpstate.QPNum, sends, receives int) {
	check(tb, "predict", C.model_predict(C.uint32_t(qp), C.uint32_t(sends), C.uint32_t(receives)))
}
