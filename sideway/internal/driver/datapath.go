package driver

// Sender is the data path of a send queue.
type Sender interface {
	// PostSend posts a list that is never empty, and returns how many requests were
	// taken. A full queue is ENOMEM.
	PostSend(*SendList) (int, error)
}

// PollingSender is a Sender that can post and poll in one call, which saves a crossing into C.
type PollingSender interface {
	Sender
	// PostSendAndPoll is PostSend and, if that took the whole list, Poll of the send CQ.
	PostSendAndPoll(list *SendList, done []Completion) (posted, polled int, err error)
}

// Receiver is the data path of a receive queue, shared or not.
type Receiver interface {
	// PostRecv posts a list that is never empty, and returns how many requests were
	// taken. A full queue is ENOMEM.
	PostRecv(*RecvList) (int, error)
}

// Poller is the data path of a completion queue.
type Poller interface {
	// Poll fills the front of done, which is never empty.
	Poll(done []Completion) (int, error)
	// PollTimestamps is Poll with the device's clock for each completion. The slices are equally long.
	PollTimestamps(done []Completion, ticks []uint64) (int, error)
	// Arm asks for one Notify at the next completion, or the next solicited or failed one.
	Arm(solicitedOnly bool) error
}
