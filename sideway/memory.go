package sideway

import (
	"os"
	"unsafe"
)

// memory is what AllocMR registers.
type memory struct {
	bytes   []byte
	mapped  int    // the length of the whole pages under bytes, if they are huge ones
	retire  func() // frees the pages after Close, but leaves the addresses valid for callers that still hold the bytes
	discard func() // frees the pages and their addresses, when no caller can hold the bytes
}

// heapMemory takes whole pages, so that registering them exposes no neighbour to the device.
func heapMemory(size int) memory {
	page := os.Getpagesize()
	whole := (size + page - 1) / page * page
	p := make([]byte, whole)
	if pageOffset(p) != 0 {
		p = make([]byte, whole+page)
		p = p[(page-pageOffset(p))%page:]
	}
	return memory{bytes: p[:size:size], retire: func() {}, discard: func() {}}
}

func pageOffset(p []byte) int {
	return int(uintptr(unsafe.Pointer(&p[0])) % uintptr(os.Getpagesize()))
}
