package rxetest_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdma/rdma/sideway/internal/rig/rxetest"
)

// recorder notes a fatal failure instead of failing the test.
type recorder struct {
	testing.TB
	message string
}

func (r *recorder) Fatal(args ...any) {
	r.message = fmt.Sprint(args...)
	runtime.Goexit()
}

func (r *recorder) Fatalf(format string, args ...any) { r.Fatal(fmt.Sprintf(format, args...)) }

// failureOf returns the message that f fails with.
func failureOf(t *testing.T, f func(testing.TB)) string {
	r, done := &recorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		f(r)
	}()
	<-done
	return r.message
}

func TestHelpersRefuseToRunOutsideTheVM(t *testing.T) {
	t.Setenv("RXEVM", "")
	for name, helper := range map[string]func(testing.TB){
		"Kernel":    func(t testing.TB) { rxetest.Kernel(t) },
		"NewLink":   func(t testing.TB) { rxetest.NewLink(t) },
		"Resources": func(t testing.TB) { rxetest.Resources(t, rxetest.Device) },
		"Start":     func(t testing.TB) { rxetest.Start(t, "true") },
	} {
		assert.Contains(t, failureOf(t, helper), "-exec rxevm", name)
	}
}
