package sidewaytest

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/internal/bridge"
)

// CheckLeaks fails the test, when it ends, for each object that is made on dev from now
// on and is still open then, and says where each was made. It works on any device. Closing
// a PD or the device closes what it holds, and so counts.
func CheckLeaks(t testing.TB, dev *sideway.Device) {
	t.Helper()
	bridge.Track(dev)
	t.Cleanup(func() {
		t.Helper()
		for _, object := range bridge.OpenObjects(dev) {
			if object.Callers != nil {
				t.Errorf("sidewaytest: this %s was never closed; it was made at%s", object.Kind, origin(object.Callers))
			}
		}
	})
}

// origin formats a call stack, without the frames of package sideway, the drivers and the test runner.
func origin(callers []uintptr) string {
	const (
		library = "github.com/rdma/rdma/sideway."
		drivers = "github.com/rdma/rdma/sideway/internal/driver"
	)
	var text strings.Builder
	for frames := runtime.CallersFrames(callers); ; {
		frame, more := frames.Next()
		if strings.HasPrefix(frame.Function, "testing.") || frame.Function == "runtime.goexit" {
			break
		}
		if !strings.HasPrefix(frame.Function, library) && !strings.HasPrefix(frame.Function, drivers) {
			fmt.Fprintf(&text, "\n\t%s:%d: %s", frame.File, frame.Line, frame.Function)
		}
		if !more {
			break
		}
	}
	return text.String()
}
