package connecter

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/pkg/errors"
)

// ErrProtocol is the cause when the peer sends a frame that is too long, malformed, or not
// of the kind that is due.
var ErrProtocol error = protocolError{}

type protocolError struct{}

func (protocolError) Error() string { return "bad frame" }

func badFrame(format string, args ...any) error {
	return errors.WithStack(fmt.Errorf("%w: %s", ErrProtocol, printable(fmt.Sprintf(format, args...))))
}

// PeerError reports that the peer gave up.
type PeerError struct {
	// Reason is in the peer's words, as one printable line of at most 1,024 bytes.
	Reason string
}

func (e *PeerError) Error() string { return "the peer gave up: " + e.Reason }

const maxReason = 1024

// printable makes text safe for a terminal or a log: one line, no control characters, bounded.
func printable(text string) string {
	const cut = "..."
	text = strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return ' '
	}, text)
	if len(text) > maxReason {
		return strings.ToValidUTF8(text[:maxReason-len(cut)], "") + cut
	}
	return text
}

// timeoutError is the error of a wait that ran into Config.Timeout.
type timeoutError time.Duration

func (e timeoutError) Error() string {
	return fmt.Sprintf("the peer was silent for %v; check that it makes the matching call, with TLS on both sides or neither, or raise Config.Timeout", time.Duration(e))
}

func (timeoutError) Unwrap() error { return os.ErrDeadlineExceeded }

// contextError returns an error that matches both the context's Err and its cause.
func contextError(ctx context.Context) error {
	cause := context.Cause(ctx)
	if errors.Is(cause, ctx.Err()) || errors.Is(cause, os.ErrDeadlineExceeded) {
		return errors.WithStack(cause)
	}
	return errors.WithStack(fmt.Errorf("%w: %w", ctx.Err(), cause))
}
