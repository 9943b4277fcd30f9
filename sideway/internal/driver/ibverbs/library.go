//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include "verbs.h"

// dlerror belongs to the thread, so it is read before Go can move us to another.
static void *sw_open_library(const char *name, char *reason, size_t room)
{
	void *handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);

	if (!handle)
		snprintf(reason, room, "%s", dlerror());
	return handle;
}

static const char *sw_file_of(void *symbol)
{
	Dl_info info;

	return dladdr(symbol, &info) ? info.dli_fname : NULL;
}

// libibverbs exports most names twice, with different ABIs, so we ask for a version. musl has no
// dlvsym, and its dlsym finds the newer one.
static void *sw_find_symbol(void *handle, const char *name, const char *version)
{
#ifdef __GLIBC__
	return dlvsym(handle, name, version);
#else
	return dlsym(handle, name);
#endif
}
*/
import "C"

import (
	"errors"
	"strings"
	"sync"
	"syscall"
	"unsafe"
)

// library is a shared library, open until the process ends.
type library struct {
	name   string
	handle unsafe.Pointer
}

// symbol is a function to find, and the C function pointer to store it in.
type symbol struct {
	slot          **[0]byte
	name, version string
	optional      bool // leave the slot nil if the library lacks it
}

// dlopen loads a library. It fails with a shortage (see Exhausted), or else with the loader's message.
func dlopen(file string) (unsafe.Pointer, error) {
	name := C.CString(file)
	defer C.free(unsafe.Pointer(name))
	var text [512]C.char
	handle := C.sw_open_library(name, &text[0], C.size_t(len(text)))
	if handle != nil {
		return handle, nil
	}
	reason := C.GoString(&text[0])
	for _, errno := range shortages {
		if strings.HasSuffix(strings.ToLower(reason), errno.Error()) { // dlopen sets no errno
			return nil, &problem{"cannot load " + file + ": " + errno.Error(), errno}
		}
	}
	return nil, errors.New(reason)
}

// openLibrary is dlopen with a remedy in its error.
func openLibrary(soname string) (library, error) {
	handle, err := dlopen(soname)
	if err == nil || Exhausted(err) {
		return library{soname, handle}, err
	}
	stem, _, _ := strings.Cut(soname, ".")
	remedy := "install " + stem + "1 (Debian, Ubuntu) or " + stem + " (RHEL, Fedora)"
	if strings.HasPrefix(err.Error(), soname+": cannot open") && !strings.HasSuffix(err.Error(), "Permission denied") {
		return library{}, missing("%s is not installed: %s", soname, remedy)
	}
	return library{}, missing("%s does not load (%v): re%s", soname, err, remedy)
}

// verbsPath returns the file that libibverbs was loaded from, or nothing if it is not loaded.
func verbsPath() string {
	return C.GoString(C.sw_file_of(unsafe.Pointer(C.sw_verbs.ibv_get_device_list)))
}

func (l library) resolve(symbols []symbol) error {
	for _, s := range symbols {
		name, version := C.CString(s.name), C.CString(s.version)
		*s.slot = (*[0]byte)(C.sw_find_symbol(l.handle, name, version))
		C.free(unsafe.Pointer(name))
		C.free(unsafe.Pointer(version))
		if *s.slot == nil && !s.optional {
			return missing("%s lacks %s@%s: install a current rdma-core", l.name, s.name, s.version)
		}
	}
	return nil
}

// untilLoaded is like sync.OnceValue, but tries again after a failure, whose cause may pass.
func untilLoaded(load func() error) func() error {
	var mu sync.Mutex
	var loaded bool
	return func() (err error) {
		mu.Lock()
		defer mu.Unlock()
		if !loaded {
			err = load()
			loaded = err == nil
		}
		return err
	}
}

var loadVerbs = untilLoaded(func() error {
	lib, err := openLibrary("libibverbs.so.1")
	if err != nil {
		return err
	}
	const v1 = "IBVERBS_1.1"
	t := &C.sw_verbs
	return lib.resolve([]symbol{
		{&t.ibv_get_device_list, "ibv_get_device_list", v1, false},
		{&t.ibv_free_device_list, "ibv_free_device_list", v1, false},
		{&t.ibv_get_device_guid, "ibv_get_device_guid", v1, false},
		{&t.ibv_open_device, "ibv_open_device", v1, false},
		{&t.ibv_close_device, "ibv_close_device", v1, false},
		{&t.ibv_get_async_event, "ibv_get_async_event", v1, false},
		{&t.ibv_ack_async_event, "ibv_ack_async_event", v1, false},
		{&t.ibv_query_device, "ibv_query_device", v1, false},
		{&t.ibv_query_port, "ibv_query_port", v1, false},
		{&t.ibv_query_pkey, "ibv_query_pkey", v1, false},
		{&t.ibv_alloc_pd, "ibv_alloc_pd", v1, false},
		{&t.ibv_dealloc_pd, "ibv_dealloc_pd", v1, false},
		{&t.ibv_reg_mr, "ibv_reg_mr", v1, false},
		{&t.ibv_dereg_mr, "ibv_dereg_mr", v1, false},
		{&t.ibv_create_ah, "ibv_create_ah", v1, false},
		{&t.ibv_destroy_ah, "ibv_destroy_ah", v1, false},
		{&t.ibv_create_comp_channel, "ibv_create_comp_channel", "IBVERBS_1.0", false},
		{&t.ibv_destroy_comp_channel, "ibv_destroy_comp_channel", "IBVERBS_1.0", false},
		{&t.ibv_get_cq_event, "ibv_get_cq_event", v1, false},
		{&t.ibv_ack_cq_events, "ibv_ack_cq_events", v1, false},
		{&t.ibv_create_cq, "ibv_create_cq", v1, false},
		{&t.ibv_resize_cq, "ibv_resize_cq", v1, false},
		{&t.ibv_destroy_cq, "ibv_destroy_cq", v1, false},
		{&t.ibv_create_srq, "ibv_create_srq", v1, false},
		{&t.ibv_modify_srq, "ibv_modify_srq", v1, false},
		{&t.ibv_query_srq, "ibv_query_srq", v1, false},
		{&t.ibv_destroy_srq, "ibv_destroy_srq", v1, false},
		{&t.ibv_create_qp, "ibv_create_qp", v1, false},
		{&t.ibv_modify_qp, "ibv_modify_qp", v1, false},
		{&t.ibv_query_qp, "ibv_query_qp", v1, false},
		{&t.ibv_destroy_qp, "ibv_destroy_qp", v1, false},
		{&t.ibv_attach_mcast, "ibv_attach_mcast", v1, false},
		{&t.ibv_detach_mcast, "ibv_detach_mcast", v1, false},

		{&t._ibv_query_gid_table, "_ibv_query_gid_table", "IBVERBS_1.11", true},
		{&t.ibv_reg_mr_iova2, "ibv_reg_mr_iova2", "IBVERBS_1.8", true},
		{&t.ibv_reg_dmabuf_mr, "ibv_reg_dmabuf_mr", "IBVERBS_1.12", true},
		{&t.ibv_rereg_mr, "ibv_rereg_mr", v1, true},
		{&t.ibv_query_qp_data_in_order, "ibv_query_qp_data_in_order", "IBVERBS_1.14", true},
		{&t.ibv_qp_to_qp_ex, "ibv_qp_to_qp_ex", "IBVERBS_1.6", true},
	})
})

// errnoOf turns the status of a C wrapper into an error.
func errnoOf(status C.int) error {
	errno := syscall.Errno(status)
	switch errno {
	case 0:
		return nil
	case syscall.ENOSYS, syscall.EPROTONOSUPPORT, kernelNotSupported:
		return syscall.EOPNOTSUPP
	default:
		return errno
	}
}

// kernelNotSupported is ENOTSUPP, which is private to the kernel and leaks from some drivers.
const kernelNotSupported syscall.Errno = 524

// refusal returns the error of a wrapper that returned NULL. Its argument is the second result of the cgo call.
func refusal(errno error) error {
	number, ok := errors.AsType[syscall.Errno](errno)
	if ok {
		return errnoOf(C.int(max(int32(number), -int32(number)))) // some providers store it negated
	}
	return syscall.EINVAL // bnxt_re sets no errno when it refuses a size
}
