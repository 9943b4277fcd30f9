//go:build (rxe || model) && cgo

// Package cecho is a peer for tests that is written in C, on librdmacm's own rsockets.
package cecho

/*
#cgo LDFLAGS: -lrdmacm
#include <stdint.h>
int cecho_run(int listens, uint32_t host, uint16_t port, int buffer, int queue, int keepalive);
*/
import "C"

import (
	"encoding/binary"
	"net/netip"
)

// Run listens on an IPv4 address or dials it, and echoes one connection in pieces of odd sizes.
// At the end of the stream it half-closes, and then closes. Its buffers have so many bytes,
// and its queues so many entries. With keepAlive it sends an empty write each second.
func Run(listens bool, addr netip.AddrPort, buffer, queue int, keepAlive bool) error {
	host := binary.BigEndian.Uint32(addr.Addr().AsSlice())
	failed, err := C.cecho_run(cBool(listens), C.uint32_t(host), C.uint16_t(addr.Port()), C.int(buffer), C.int(queue), cBool(keepAlive))
	if failed != 0 {
		return err
	}
	return nil
}

func cBool(b bool) C.int {
	if b {
		return 1
	}
	return 0
}
