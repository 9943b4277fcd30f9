package cm

import (
	"testing"
	"time"
)

// SetAnswerLimit shortens the wait of blocking steps for one test.
func SetAnswerLimit(t testing.TB, limit time.Duration) {
	before := answerLimit
	answerLimit = limit
	t.Cleanup(func() { answerLimit = before })
}
