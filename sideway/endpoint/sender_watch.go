package endpoint

// The bytes of a copied message come from the peer's program, while its device alone answers the
// keepalive. So a peer whose process is stopped could hold the receives of a SharedReceiver, which
// other endpoints need, for ever. This file breaks the connection of such a peer.

import (
	"fmt"
	"syscall"
	"time"
)

// senderWatch looks once in each CancelTimeout, for as long as a shared receive has a large message.
type senderWatch struct {
	timer   *time.Timer // nil between such times
	waited  bool        // the oldest receive waited for data records at the last look
	fetched uint64      // the inbox's count at the last look
}

func (e *Endpoint) watchSender() {
	if e.in.watch.timer == nil {
		e.in.watch = senderWatch{timer: time.AfterFunc(e.cfg.CancelTimeout, e.checkSender)}
	}
}

func (e *Endpoint) checkSender() {
	e.conn.Lock()
	defer e.conn.Unlock()
	e.conn.Poll()
	w, oldest := &e.in.watch, e.in.matched.head
	switch {
	case oldest == nil || !e.working():
		w.timer = nil
	case w.waited && w.fetched == e.in.fetched:
		e.conn.Fail(fmt.Errorf("%w: the connection was broken, for the peer has held a shared receive for %v and sent no more of its message",
			syscall.ECONNABORTED, e.cfg.CancelTimeout))
	default:
		w.waited, w.fetched = oldest.state == taskArriving, e.in.fetched
		w.timer.Reset(e.cfg.CancelTimeout)
	}
}
