//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package fakeverbs

/*
#cgo LDFLAGS: -ldl
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

static void *library;

static int load(const char *path) { return (library = dlopen(path, RTLD_NOW)) != NULL; }
static void set(const char *name, int64_t value) { ((void (*)(const char *, int64_t))dlsym(library, "fake_set"))(name, value); }
static int64_t get(const char *name) { return ((int64_t (*)(const char *))dlsym(library, "fake_get"))(name); }
static void reset(void) { ((void (*)(void))dlsym(library, "fake_reset"))(); }
static void hang_up(void *context) { ((void (*)(void *))dlsym(library, "fake_hang_up"))(context); }

static int raise_event(void *context, uint32_t kind, uintptr_t element)
{
	return ((int (*)(void *, uint32_t, uintptr_t))dlsym(library, "fake_raise"))(context, kind, element);
}
*/
import "C"

import (
	"context"
	"embed"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/sideway/internal/driver"
)

// Name is the device's name.
const Name = "fake0"

// The sources are embedded so that Go's test cache sees them change.
//
//go:embed lib
var sources embed.FS

// Vintage says which age of libibverbs the library stands for.
type Vintage int

const (
	// Current has everything that the core can use.
	Current Vintage = iota
	// Old has no optional symbol, no extended verb and no memory window.
	Old
)

// Load builds the library in dir, an empty folder, and loads it. The device's sysfs
// folder is dir/sysfs, which the caller may fill. The working folder must be this package's.
func Load(ctx context.Context, dir string, vintage Vintage) error {
	if err := os.CopyFS(dir, sources); err != nil {
		return errors.Wrap(err, "unpack the fake library")
	}
	headers, err := filepath.Abs("../../driver/ibverbs")
	if err != nil {
		return errors.Wrap(err, "find abi.h")
	}
	path := filepath.Join(dir, "libibverbs.so.1")
	args := []string{
		"-g", "-Wall", "-shared", "-fPIC", "-pthread", "-fno-strict-aliasing",
		"-I", headers,
		"-DSYSFS=" + strconv.Quote(filepath.Join(dir, "sysfs")),
		"-Wl,-soname,libibverbs.so.1,--version-script,versions.map",
		"-o", path, "device.c", "objects.c", "queues.c",
	}
	if vintage == Old {
		args = append(args, "-DOLD")
	}
	gcc := exec.CommandContext(ctx, "gcc", args...)
	gcc.Dir = filepath.Join(dir, "lib")
	if output, err := gcc.CombinedOutput(); err != nil {
		return errors.Wrapf(err, "build the fake library: %s", output)
	}
	name := C.CString(path)
	defer C.free(unsafe.Pointer(name))
	if C.load(name) == 0 {
		return errors.Errorf("load %s: is its file system mounted noexec?", path)
	}
	return nil
}

// Set tells the device what it lacks ("lacks.odp") or what a call returns ("fail.destroy").
// The sources in lib show the names. Everything starts at 0.
func Set(name string, value int64) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	C.set(text, C.int64_t(value))
}

// Get returns the last value that reached the device under a name, such as "mr.access".
func Get(name string) int64 {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	return int64(C.get(text))
}

// Reset forgets all that was set and recorded.
func Reset() { C.reset() }

// Raise queues an async event on an ibv_context, and reports whether it could. element is
// a port number or the address of an object, which must outlive the event.
func Raise(device unsafe.Pointer, kind driver.EventType, element uintptr) bool {
	return C.raise_event(device, C.uint32_t(kind), C.uintptr_t(element)) != 0
}

// Remove simulates the removal of the device in its hardest form. No event comes, and the
// context's descriptor and every control call fail with EIO.
func Remove(device unsafe.Pointer) {
	Set("removed", 1)
	C.hang_up(device)
}
