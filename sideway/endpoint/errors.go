package endpoint

import (
	"errors"
	"fmt"
	"syscall"
)

// Causes for errors.Is. The others are io.EOF, which is never wrapped, net.ErrClosed after Close,
// a context's error, syscall.ECONNRESET and syscall.ETIMEDOUT for a peer that has died, and those
// of packages cm and sideway.
var (
	// ErrShutdown is the cause when either side has shut the connection down, and nothing more can be sent.
	ErrShutdown = errors.New("the connection was shut down")
	// ErrUnconfirmed is the cause when the context of a blocking send or write has ended, and the
	// peer did not answer in time. The memory is the caller's again, but the data may have arrived,
	// or may yet. It does not match the context's error, which means that it never will.
	ErrUnconfirmed = errors.New("the data may or may not arrive")
	// ErrWrongPhase is the cause when a call comes too early or too late in an endpoint's life.
	ErrWrongPhase = errors.New("wrong phase")
	// ErrTooLarge is the cause when a message, or the data for a peer, is past its limit.
	ErrTooLarge = errors.New("too large")
	// ErrProtocol is the cause when the peer speaks something else, or breaks the protocol.
	ErrProtocol = errors.New("protocol error")
)

func protocolErrorf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// TruncatedError reports a receive that was shorter than its message. The receive holds the
// message's start, the rest is dropped, and the connection goes on.
type TruncatedError struct {
	Len int // of the message
	Cap int // of the receive
}

func (e *TruncatedError) Error() string {
	return fmt.Sprintf("a message of %d bytes was cut to the %d of its receive; give a larger buffer, or use RecvMessage", e.Len, e.Cap)
}

// RejectError reports that the listener's program has refused the request. It matches
// syscall.ECONNREFUSED, as does the error for a port on which nobody listens.
type RejectError struct {
	// Data is what it passed to Reject.
	Data []byte
}

func (e *RejectError) Error() string {
	if len(e.Data) == 0 {
		return "the peer rejected the request"
	}
	return fmt.Sprintf("the peer rejected the request with %q", e.Data)
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }
