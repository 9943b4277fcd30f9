//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

import (
	"errors"
	"net/netip"

	"golang.org/x/sys/unix"
)

// TCPPortTaken reports whether a TCP socket has the port of addr, on any address of its family.
// It reports false if it cannot tell.
func TCPPortTaken(addr netip.AddrPort) bool {
	family := unix.AF_INET
	var every unix.Sockaddr = &unix.SockaddrInet4{Port: int(addr.Port())}
	if addr.Addr().Is6() {
		family = unix.AF_INET6
		every = &unix.SockaddrInet6{Port: int(addr.Port())}
	}
	// Package net would set SO_REUSEADDR, which hides the sockets that are still closing.
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	return errors.Is(unix.Bind(fd, every), unix.EADDRINUSE)
}
