package testbed_test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/rdma/rdma/internal/testbed"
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

func TestHelpersRefuseToRunWithoutATestbed(t *testing.T) {
	t.Setenv("RXEVM", "")
	t.Setenv("MLX5MODEL", "")
	for name, helper := range map[string]func(testing.TB){
		"RequireVM": func(t testing.TB) { testbed.RequireVM(t) },
		"NewLink":   func(t testing.TB) { testbed.NewLink(t) },
		"Resources": func(t testing.TB) { testbed.Resources(t, testbed.Device) },
		"Start":     func(t testing.TB) { testbed.Start(t, "true") },
	} {
		assert.Contains(t, failureOf(t, helper), "-exec rxevm", name)
	}
}
