//go:build rxe || model

// Package cpeer is an RC queue pair written in C against the real libibverbs headers. It shares
// no code with the SDK, so a mistake that the SDK makes on both of its own ends shows against it.
//
// A Peer is on port 1, starts at PSN 0, has a path MTU of 1024, and takes 8 messages without
// data. It belongs to one goroutine.
package cpeer

/*
#cgo LDFLAGS: -libverbs
#include <stdlib.h>
#include "peer.h"
*/
import "C"

import (
	"errors"
	"unsafe"
)

// Peer is the queue pair.
type Peer struct{ c C.struct_cpeer }

// Message is a send, or a write, with immediate data and nothing else.
type Message struct {
	Write bool
	// Imm is the memory of C's imm_data, which goes to and from the wire as it is.
	Imm [4]byte
}

func failure(what *C.char) error {
	if what == nil {
		return nil
	}
	return errors.New("cpeer: failed: " + C.GoString(what))
}

// Open makes a queue pair on the named device.
func Open(device string, gidIndex int) (*Peer, error) {
	name := C.CString(device)
	defer C.free(unsafe.Pointer(name))
	p := new(Peer)
	if err := failure(C.cpeer_open(&p.c, name, C.int(gidIndex))); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Address returns what the other side must know.
func (p *Peer) Address() (gid [16]byte, lid uint16, qpNum uint32) {
	return p.c.gid, uint16(p.c.lid), uint32(p.c.qp.qp_num)
}

// Connect brings the queue pair up to RTS.
func (p *Peer) Connect(gid [16]byte, lid uint16, qpNum, psn uint32) error {
	return failure(C.cpeer_connect(&p.c, (*C.uint8_t)(&gid[0]), C.uint16_t(lid), C.uint32_t(qpNum), C.uint32_t(psn)))
}

// Send posts a message, and waits for its completion.
func (p *Peer) Send(m Message) error {
	var write C.int
	if m.Write {
		write = 1
	}
	return failure(C.cpeer_send(&p.c, write, (*C.uint8_t)(&m.Imm[0])))
}

// Receive waits for a message.
func (p *Peer) Receive() (m Message, err error) {
	var write C.int
	err = failure(C.cpeer_receive(&p.c, &write, (*C.uint8_t)(&m.Imm[0])))
	m.Write = write != 0
	return m, err
}

// Close frees everything. Call it once.
func (p *Peer) Close() { C.cpeer_close(&p.c) }
