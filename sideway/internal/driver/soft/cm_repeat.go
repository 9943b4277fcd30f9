package soft

import (
	"time"

	"github.com/pkg/errors"
)

// The kernel repeats a message until it is answered. Sockets lose nothing, so here a message is held
// wherever a link is down or a device silent, and tried again from there. As in the kernel, only a
// connection's latest message is repeated: a disconnect overtakes a "ready" that did not get through.

const cmRepeatEvery = 10 * time.Millisecond

var errCMUnheard = errors.New("the port is down or silent")

// cmHeld is a message that did not get through.
type cmHeld struct {
	*cmMessage
	sender *cmID // nil if it is on its way in
	until  time.Time
}

// cmWay is one direction of one connection.
type cmWay struct {
	conn uint64
	out  bool
}

// hold needs the node's lock.
func (l *cmLink) hold(m *cmMessage, sender *cmID) {
	if l.ids == nil {
		return
	}
	l.held[cmWay{m.Conn, sender != nil}] = cmHeld{m, sender, time.Now().Add(cmPatience)}
	if l.repeater == nil {
		l.repeater = time.AfterFunc(cmRepeatEvery, l.repeat)
	}
}

func (l *cmLink) repeat() {
	l.sending.Lock() // from here, or a later message could get ahead of one that was just released
	defer l.sending.Unlock()
	for _, m := range l.retry() {
		l.write(m)
	}
}

// retry lets in the held messages that are heard now, and returns those that are due out.
func (l *cmLink) retry() (out []*cmMessage) {
	l.node.mu.Lock()
	defer l.node.mu.Unlock()
	for way, h := range l.held {
		switch {
		case time.Now().After(h.until):
		case way.out && !h.sender.reachable():
			continue
		case way.out:
			out = append(out, h.cmMessage)
		default:
			answer, err := l.receive(h.cmMessage)
			if errors.Is(err, errCMUnheard) {
				continue
			}
			if answer != nil {
				out = append(out, answer)
			}
		}
		delete(l.held, way)
	}
	if len(l.held) > 0 {
		l.repeater.Reset(cmRepeatEvery)
	} else {
		l.repeater = nil
	}
	return out
}
