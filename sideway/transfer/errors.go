package transfer

import "errors"

// Causes for errors.Is. The others are a context's error, net.ErrClosed after a Close, and those of
// packages endpoint and sideway.
var (
	// ErrBadBlock is the cause when a block's range or rights are wrong. Nothing has moved.
	ErrBadBlock = errors.New("wrong block")
	// ErrNoRegion is the cause when the peer has no region for a descriptor: it was closed, or is
	// that of another agent, such as the one from before a restart.
	ErrNoRegion = errors.New("the peer has no such region")
	// ErrRestarted is the cause when another agent answers at the peer's address. That Peer is of no
	// further use: open a new one, and get new descriptors.
	ErrRestarted = errors.New("the peer has restarted")
	// ErrUnreachable is the cause when no path has worked for Config.Timeout. The Peer keeps trying.
	ErrUnreachable = errors.New("the peer cannot be reached")
	// ErrUndefined is the cause when a write has lost a path, and the peer has not confirmed that it
	// closed that path. Some of the data may still land. The error does not match a context's.
	ErrUndefined = errors.New("the remote range is undefined, and may still change")
	// ErrUnconfirmed is the cause when all the data has moved, and the peer has not confirmed the
	// notice. It gets that once or never. The error does not match a context's.
	ErrUnconfirmed = errors.New("the data has moved, but the notice may or may not arrive")
)
