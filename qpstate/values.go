package qpstate

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"
)

// QPNum is the 24-bit number of a queue pair, unique on its device.
type QPNum uint32

// PSN is a 24-bit packet sequence number.
type PSN uint32

// QKey is the key that a datagram must carry for a UD queue pair to receive it. Keys with the top
// bit set are privileged.
type QKey uint32

// RetryCount is how often a packet is sent again after a timeout, from 0 to 7.
// Soft-RoCE takes 7 to mean for ever.
type RetryCount uint8

// RNRRetry is how often a send is tried again when the peer has no receive posted ("receiver not
// ready"), from 0 to 6, or [RNRRetryForever].
type RNRRetry uint8

// The largest values that the wire can carry.
const (
	MaxQPNum        QPNum      = 1<<24 - 1
	MaxPSN          PSN        = 1<<24 - 1
	MaxRetryCount   RetryCount = 7
	RNRRetryForever RNRRetry   = 7
	MaxTimeout      Timeout    = 31
	MaxRNRTimer     RNRTimer   = 31
)

// RandomPSN returns a random first sequence number, so that stray packets of an earlier connection
// between the same queue pair numbers are unlikely to be taken for this one's.
func RandomPSN() PSN { return rand.N(MaxPSN + 1) } //nolint:gosec // A PSN travels in the clear; it is no secret.

// String returns k in hex.
func (k QKey) String() string { return fmt.Sprintf("%#x", uint32(k)) }

// String returns the count, or "7 (for ever)".
func (r RNRRetry) String() string {
	if r == RNRRetryForever {
		return "7 (for ever)"
	}
	return strconv.Itoa(int(r))
}

// Timeout is the verbs code for how long a sender waits for an acknowledgement: 4.096 µs times
// 2 to the power of the code, from 1 to 31. Code 0 waits for ever.
type Timeout uint8

// TimeoutFor returns the shortest timeout of at least d, or the longest there is (2.4 hours).
// As elsewhere in Go, a d of 0 means no timeout.
func TimeoutFor(d time.Duration) Timeout {
	if d == 0 {
		return 0
	}
	t := Timeout(1)
	for t < MaxTimeout && t.Duration() < d {
		t++
	}
	return t
}

// Duration returns the time that t stands for. It is 0 for code 0 and for codes out of range.
func (t Timeout) Duration() time.Duration {
	if t == 0 || t > MaxTimeout {
		return 0
	}
	return 4096 * time.Nanosecond << t
}

// String returns the code and its duration, such as "14 (67.1ms)".
func (t Timeout) String() string {
	if t == 0 {
		return "0 (for ever)"
	}
	return timerString(uint8(t), t.Duration())
}

// RNRTimer is the verbs code for how long a sender waits after "receiver not ready". Codes 1 to 31
// rise from 10 µs to 492 ms. Code 0 is the longest, 655 ms.
type RNRTimer uint8

// RNRTimerFor returns the shortest timer of at least d, or the longest there is (code 0).
func RNRTimerFor(d time.Duration) RNRTimer {
	for t := RNRTimer(1); t <= MaxRNRTimer; t++ {
		if t.Duration() >= d {
			return t
		}
	}
	return 0
}

// Duration returns the time that t stands for, or 0 for a code out of range.
func (t RNRTimer) Duration() time.Duration {
	// From code 2 on, the time doubles with every second code; 0 follows 31.
	switch {
	case t > MaxRNRTimer:
		return 0
	case t == 0:
		return 10 * time.Microsecond << 16
	case t == 1 || t%2 == 0:
		return 10 * time.Microsecond << (t / 2)
	default:
		return 15 * time.Microsecond << (t / 2)
	}
}

// String returns the code and its duration, such as "12 (640µs)".
func (t RNRTimer) String() string { return timerString(uint8(t), t.Duration()) }

func timerString(code uint8, d time.Duration) string {
	if d == 0 {
		return strconv.Itoa(int(code))
	}
	unit := time.Nanosecond
	for d/unit >= 1000 { // three significant digits
		unit *= 10
	}
	return fmt.Sprintf("%d (%v)", code, d.Round(unit))
}
