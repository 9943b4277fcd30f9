package sidewaytest_test

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/rdma/rdma/sideway/sidewaytest"
)

// outside lets an example run where there is no test. A test passes its own t.
type outside struct {
	testing.TB
	cleanup func()
}

func (*outside) Helper()            {}
func (o *outside) Cleanup(f func()) { o.cleanup = f }

func ExampleDevice_FailNext() {
	t := &outside{}
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{})
	defer t.cleanup()

	dev.FailNext(sidewaytest.AllocPD, syscall.ENOMEM)
	_, first := dev.AllocPD()
	_, second := dev.AllocPD()
	fmt.Println(errors.Is(first, syscall.ENOMEM), second)
	// Output: true <nil>
}
