package soft

import (
	"encoding/binary"
	"sync/atomic"
	"unsafe"
)

const (
	// maxPayload bounds the data in one frame, so that a long message is copied out of
	// a ring while the rest of it is still being copied in.
	maxPayload = 32 << 10

	lengthSize = 8
	frameAlign = len(cacheLine{})
	maxBody    = requestSize + maxPayload
	maxFrame   = (lengthSize + maxBody + frameAlign - 1) &^ (frameAlign - 1)
	ringSize   = 512 << 10
)

// ring carries frames one way between two processes, in memory that both map. The other process can write any
// of it at any time. So each side keeps a private copy of its own position, and checks all that it reads.
type ring struct {
	tail          atomic.Uint64 // bytes ever written
	_             cacheLine
	head          atomic.Uint64 // bytes ever read
	_             cacheLine
	wantsDoorbell atomic.Uint32 // the reader wants the doorbell rung
	wantsRoom     atomic.Uint32 // the writer wants to hear when there is room
	_             [frameAlign - 24]byte
	// data has room for one frame past ringSize, so that a frame that starts near the end is never split.
	data [ringSize + maxFrame]byte
}

// sharedMemory is what the two ends of a link map. Replies have a ring of their own
// because reading them never needs room to write, so two full rings cannot deadlock.
type sharedMemory struct {
	requests, replies ring
}

const sharedSize = int(unsafe.Sizeof(sharedMemory{}))

func frameSize(body int) uint64 {
	return uint64((lengthSize + body + frameAlign - 1) &^ (frameAlign - 1))
}

type ringWriter struct {
	*ring
	written uint64
	read    uint64 // the ring's head, when it was last loaded
}

// hasRoom reports whether the longest frame would fit, and two replies without data too. If not, the reader
// will ring the doorbell once it has read some frames.
func (w *ringWriter) hasRoom() bool {
	if w.fits() {
		return true
	}
	w.read = w.head.Load()
	if w.fits() {
		return true
	}
	w.wantsRoom.Store(1)
	w.read = w.head.Load()
	return w.fits()
}

func (w *ringWriter) fits() bool { return w.written-w.read <= uint64(ringSize-maxFrame-2*frameAlign) }

// body returns the place for the next frame, which hasRoom must have allowed.
func (w *ringWriter) body() []byte { return w.data[w.written%ringSize+lengthSize:][:maxBody] }

// publish hands the first n bytes of body to the reader.
func (w *ringWriter) publish(n int) {
	binary.NativeEndian.PutUint32(w.data[w.written%ringSize:], uint32(n))
	w.written += frameSize(n)
	frameSent()
	w.tail.Store(w.written)
}

type ringReader struct {
	*ring
	read uint64
}

// unread returns how many bytes the writer claims to have published beyond those read.
func (r *ringReader) unread() uint64 { return r.tail.Load() - r.read }

// next returns the body of the oldest frame among the unread bytes, and moves past it. It returns nil if they
// hold no well-formed frame. The body is valid until release.
func (r *ringReader) next(unread uint64) []byte {
	frame := r.data[r.read%ringSize:]
	n := binary.NativeEndian.Uint32(frame)
	if unread > ringSize || n > uint32(maxBody) || frameSize(int(n)) > unread {
		return nil
	}
	r.read += frameSize(int(n))
	frameReceived()
	return frame[lengthSize:][:n]
}

// release gives the frames that have been read back to the writer, and reports whether it waits for room.
func (r *ringReader) release() bool {
	r.head.Store(r.read)
	return testAndClear(&r.wantsRoom)
}

// testAndClear clears a flag and reports whether it was set.
func testAndClear(flag *atomic.Uint32) bool { return flag.Load() != 0 && flag.Swap(0) != 0 }

// bytesOf returns the memory of v, which holds no pointer. Both ends of a link are on one machine, so headers
// need no encoding.
func bytesOf[T request | reply | route](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}
