package endpoint

// cancelIndex finds posted tasks by their ids. Tasks enter it only when Cancel is called, so a
// program that never cancels pays for no map.
type cancelIndex map[cancelKey]taskList

// cancelKey keeps the ids of a SharedReceiver apart from those of an endpoint.
type cancelKey struct {
	id     uint64
	shared bool
}

func (t *task) cancelKey() cancelKey { return cancelKey{t.id, t.shared != nil} }

// take returns the oldest posted task of a list that has the key and was not canceled, or nil.
func (x *cancelIndex) take(tasks *taskList, key cancelKey) *task {
	if *x == nil {
		*x = cancelIndex{}
	}
	var firstNew *task
	for t := tasks.tail; t != nil && !t.seenByIndex; t = tasks.prev(t) {
		firstNew = t
	}
	for t := firstNew; t != nil; t = tasks.next(t) {
		x.add(t)
	}
	for {
		t := (*x)[key].head
		if t == nil {
			return nil
		}
		x.remove(t)
		if t.canceled == nil {
			return t
		}
	}
}

func (x cancelIndex) add(t *task) {
	t.seenByIndex = true
	if t.caller != callerPosted {
		return
	}
	same := x[t.cancelKey()]
	same.links = indexLinks
	same.push(t)
	x[t.cancelKey()] = same
	t.indexed = true
}

// remove takes a task out of the index, if it is there.
func (x cancelIndex) remove(t *task) {
	if !t.indexed {
		return
	}
	t.indexed = false
	same := x[t.cancelKey()]
	same.remove(t)
	if same.head == nil {
		delete(x, t.cancelKey())
	} else {
		x[t.cancelKey()] = same
	}
}
