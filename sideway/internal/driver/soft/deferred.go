package soft

// deferredWork is work that must wait until no queue is locked, and until the acknowledgements have been
// sent.
type deferredWork struct {
	// failed is the QPs whose responder has moved them to ERR. Their sends are still to be flushed.
	failed []*qp
	// notify is the CQs that were armed and have got a completion.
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
	a.failed = a.failed[:0]
	a.notify = a.notify[:0]
}
