package soft

// deferredWork is the work that must wait until no queue is locked and the
// acknowledgements are out.
type deferredWork struct {
	failed []*qp // failed as responders, with their sends still to flush
	notify []*cq
}

func (a deferredWork) run() {
	for _, q := range a.failed {
		q.runSendQueue()
	}
	for _, c := range a.notify {
		if c.notify != nil {
			c.notify()
		}
	}
}

func (a *deferredWork) reset() {
	clear(a.failed)
	clear(a.notify)
	a.failed, a.notify = a.failed[:0], a.notify[:0]
}
