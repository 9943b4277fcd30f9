//go:build rxe || model

package cmcheck

/*
#cgo LDFLAGS: -lrdmacm -libverbs
#include <stdint.h>
const char *cmcheck_name(unsigned index);
const char *cmcheck_run(unsigned index, uint32_t host);
*/
import "C"

import (
	"encoding/binary"
	"errors"
	"net/netip"
)

// checks returns each check by its name. A check takes the IPv4 address of a device, and only one
// may run at a time.
func checks() map[string]func(netip.Addr) error {
	all := map[string]func(netip.Addr) error{}
	for index := C.uint(0); C.cmcheck_name(index) != nil; index++ {
		all[C.GoString(C.cmcheck_name(index))] = func(host netip.Addr) error {
			failure := C.cmcheck_run(index, C.uint32_t(binary.BigEndian.Uint32(host.AsSlice())))
			if failure != nil {
				return errors.New(C.GoString(failure))
			}
			return nil
		}
	}
	return all
}
