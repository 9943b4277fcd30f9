//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// This file makes up for how libibverbs finds its providers.
//
// It loads them once, at the first call that sees a device, from a list in /etc/libibverbs.d.
// If descriptors have run out at that moment, or the list is missing, it never tries again. It
// also leaves out, without an error, any device whose files it cannot open. So when it lists
// fewer devices than the kernel has, we check for a shortage, load the installed providers
// ourselves, and ask again. A provider registers itself with the library as it loads.

// #include "verbs.h"
import "C"

import (
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"unsafe"
)

// deviceList is the library's list of devices, which must be freed.
type deviceList struct {
	raw     **C.struct_sw_ibv_device
	devices []*C.struct_sw_ibv_device
	err     error // why there is no list at all
}

func getDeviceList() deviceList {
	var count C.int
	raw, err := C.sw_get_device_list(&count)
	if raw == nil {
		return deviceList{err: refusal(err)}
	}
	return deviceList{raw: raw, devices: unsafe.Slice(raw, count)}
}

func (l *deviceList) free() {
	if l.raw != nil {
		C.sw_free_device_list(l.raw)
	}
	*l = deviceList{}
}

// withDevices calls use with the library's device list, which is valid only during that call.
func withDevices(use func([]*C.struct_sw_ibv_device) error) error {
	err := loadVerbs()
	if Exhausted(err) {
		return err
	}
	if err != nil {
		return thisHost().whyNone(err)
	}
	list := getDeviceList()
	defer list.free()
	offered, err := thisHost().countOffered()
	if err != nil {
		return err
	}
	if len(list.devices) < offered {
		if err := checkSpareDescriptors(listingDescriptors); err != nil {
			return err
		}
		found, err := loadProviders()
		if err != nil {
			return err
		}
		if found.anyNew || len(list.devices) == 0 {
			list.free()
			list = getDeviceList()
		}
	}
	switch {
	case Exhausted(list.err):
		return list.err
	case list.err != nil && offered > 0:
		return missing("libibverbs cannot list the kernel's devices (%v): check that %s can be read, and install a current rdma-core",
			list.err, thisHost().class("infiniband_verbs", "abi_version"))
	}
	return use(list.devices)
}

// providers is the result of loading the installed providers.
type providers struct {
	loaded []string // such as "mlx5"
	broken []error  // why each of the others did not load
	anyNew bool     // one was loaded that we had not loaded before
}

var (
	providerFile    = regexp.MustCompile(`^lib(\w+)-rdmav\d+\.so$`)
	loadedProviders sync.Map // by path
)

// loadProviders loads the providers that are installed beside libibverbs. It fails only with a shortage.
func loadProviders() (providers, error) {
	return loadProvidersIn(filepath.Join(filepath.Dir(verbsPath()), "libibverbs"))
}

func loadProvidersIn(dir string) (providers, error) {
	var found providers
	files, err := os.ReadDir(dir)
	if Exhausted(err) {
		return found, errnoIn(err)
	}
	for _, file := range files {
		match := providerFile.FindStringSubmatch(file.Name())
		if match == nil {
			continue
		}
		path := filepath.Join(dir, file.Name())
		_, known := loadedProviders.Load(path)
		if !known {
			_, err := dlopen(path)
			if Exhausted(err) {
				return found, err
			}
			if err != nil {
				found.broken = append(found.broken, err)
				continue
			}
			loadedProviders.Store(path, true)
			found.anyNew = true
		}
		found.loaded = append(found.loaded, match[1])
	}
	return found, nil
}
