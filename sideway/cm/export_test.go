package cm

import (
	"testing"
	"time"

	"github.com/rdma/rdma/sideway"
)

// SetAnswerLimit shortens the wait of blocking steps for one test.
func SetAnswerLimit(t testing.TB, limit time.Duration) {
	before := answerLimit
	answerLimit = limit
	t.Cleanup(func() { answerLimit = before })
}

// SetLateAnswerLimit changes, for one test, how long an id whose peer has disconnected waits for its sends.
func SetLateAnswerLimit(t testing.TB, limit time.Duration) {
	before := lateAnswerLimit
	lateAnswerLimit = limit
	t.Cleanup(func() { lateAnswerLimit = before })
}

// ShareAsSoft makes dev the software device of ids that are given none, as if another id held it.
func ShareAsSoft(t testing.TB, dev *sideway.Device) {
	s := &sharedDevice{key: deviceKey{name: sideway.SoftDevice}, dev: dev, refs: 1}
	shared.mu.Lock()
	defer shared.mu.Unlock()
	shared.devices[s.key] = s
	t.Cleanup(s.stopSharing)
}

// ExplainRoute gives what a failure to resolve the id's route would say.
func (id *ID) ExplainRoute(err error) error { return id.explainRoute(err) }
