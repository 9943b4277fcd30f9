package sidewaytest

import (
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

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
		// On iWARP a dial that was given up frees its queues in the background, once the peer has answered.
		deadline := time.Now().Add(abandonedDialWait)
		for dev.Transport() == sideway.TransportIWARP && len(leaks(dev)) > 0 && time.Now().Before(deadline) {
			time.Sleep(time.Millisecond)
		}
		for _, object := range leaks(dev) {
			t.Errorf("sidewaytest: this %s was never closed; it was made at%s", object.Kind, origin(object.Callers))
		}
	})
}

// abandonedDialWait is how long CheckLeaks waits on iWARP before it reports an object.
const abandonedDialWait = 2 * time.Second

// leaks returns the open objects that were made since CheckLeaks was called.
func leaks(dev *sideway.Device) []bridge.Object {
	return slices.DeleteFunc(bridge.OpenObjects(dev), func(object bridge.Object) bool { return object.Callers == nil })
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
