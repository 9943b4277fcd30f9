//go:build (rxe || model) && cgo

// Package cecho is a peer for tests that is written in C, on librdmacm's own rsockets.
package cecho

/*
#cgo LDFLAGS: -lrdmacm
#include <stdint.h>
int cecho_run(int listens, uint32_t host, uint16_t port, int buffer, int queue);
*/
import "C"

import (
	"encoding/binary"
	"net/netip"
)

// Run listens on an IPv4 address or dials it, and echoes one connection in pieces of odd sizes.
// At the end of the stream it half-closes, and then closes. Its buffers have so many bytes,
// and its queues so many entries.
func Run(listens bool, addr netip.AddrPort, buffer, queue int) error {
	var flag C.int
	if listens {
		flag = 1
	}
	host := binary.BigEndian.Uint32(addr.Addr().AsSlice())
	if rc, err := C.cecho_run(flag, C.uint32_t(host), C.uint16_t(addr.Port()), C.int(buffer), C.int(queue)); rc != 0 {
		return err
	}
	return nil
}
