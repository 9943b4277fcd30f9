package cm

// A step, such as ResolveAddr or Connect, starts work in the driver and ends with an event. This
// file runs a step in either style, and bounds the wait for that event.

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway/internal/throttle"
)

// answerLimit bounds the wait for a peer where no context's deadline does. The kernel gives up on a
// silent peer within 100 s. But it never does once its own QP for connection messages has failed,
// as that of Soft-RoCE does when it sends on a link that is down.
var answerLimit = 2 * time.Minute

// runAsync begins a step of the event style, in which the program takes the event from a Channel.
func (id *ID) runAsync(op string, start func() error) error {
	if id.blocking {
		return id.wrapError(op, errors.New("the id has no Channel for the event; use the method without Start, or Channel.NewID"))
	}
	return start()
}

// runBlocking begins a step of the blocking style, and waits for the event of which isLast is true.
// With a nil isLast it does not wait. A step that has begun cannot be taken back, so a context that
// ends meanwhile ends the id.
func (id *ID) runBlocking(ctx context.Context, op string, start func() error, isLast func(Event) bool) (Event, error) {
	if !id.blocking {
		return Event{}, id.wrapError(op, errors.New("the id's events go to its Channel; use the Start method, or Config.NewID"))
	}
	if !id.inBlockingCall.CompareAndSwap(false, true) {
		return Event{}, id.wrapError(op, errors.New("another call is waiting on the id; take one step at a time"))
	}
	defer id.inBlockingCall.Store(false)
	if err := ctx.Err(); err != nil {
		return Event{}, id.wrapError(op, err)
	}
	if err := throttle.Do(ctx, id.Device(), start); err != nil {
		return Event{}, id.wrapError(op, err)
	}
	if isLast == nil {
		return Event{}, nil
	}
	ctx, cancel := id.withAnswerLimit(ctx, op)
	defer cancel()
	for {
		event, err := id.channel.next(ctx)
		switch {
		case err != nil:
			noAnswer, ok := errors.AsType[noAnswerError](context.Cause(ctx))
			if ok {
				err = noAnswer
			}
			id.callMu.Lock()
			defer id.callMu.Unlock()
			return Event{}, id.abort(op, err)
		case isLast(event):
			return event, nil
		case event.Err != nil && event.Type != MulticastError: // which is of another group, and does not end the id
			return Event{}, event.Err
		}
	}
}

func eventIs(types ...EventType) func(Event) bool {
	return func(e Event) bool { return slices.Contains(types, e.Type) }
}

// withAnswerLimit gives a context that has no deadline one of answerLimit.
func (id *ID) withAnswerLimit(ctx context.Context, op string) (context.Context, context.CancelFunc) {
	_, hasDeadline := ctx.Deadline()
	if hasDeadline {
		return ctx, func() {}
	}
	limit := answerLimit
	if op == opResolve {
		limit += id.cfg.ResolveTimeout
	}
	return context.WithTimeoutCause(ctx, limit, noAnswerError(limit))
}

// startAnswerTimer ends an id of the event style that is still in the waiting state after answerLimit.
func (id *ID) startAnswerTimer(op string, waiting idState) {
	if id.blocking {
		return
	}
	limit := answerLimit
	id.mu.Lock()
	defer id.mu.Unlock()
	id.answerTimer = time.AfterFunc(limit, func() {
		id.mu.Lock()
		defer id.mu.Unlock()
		if id.err == nil && id.state == waiting {
			id.endWithEvent(Unreachable, op, noAnswerError(limit))
		}
	})
}

// stopAnswerTimer is called when the answer has come or the id has ended. The caller holds id.mu.
func (id *ID) stopAnswerTimer() {
	if id.answerTimer != nil {
		id.answerTimer.Stop()
	}
}

// untilEnd returns a context that also ends when the id does.
func (id *ID) untilEnd(ctx context.Context) (_ context.Context, stop func()) {
	if ctx.Done() == nil {
		return id.ctx, func() {}
	}
	both, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(id.ctx, cancel)
	return both, func() {
		unlink()
		cancel()
	}
}
