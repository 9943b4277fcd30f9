package connecter

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"

	"github.com/pkg/errors"
)

// A frame is a little-endian length and that much JSON.
const (
	headerLen = 8
	maxFrame  = 64 << 10
)

// kind is what a frame carries, in the words of an error message.
type kind string

const (
	kindQP     kind = "a queue pair"
	kindBuffer kind = "a buffer"
	kindReady  kind = `"ready"`
)

// statusFrame says that the sender is ready, or why it has failed.
type statusFrame struct {
	Ready bool    `json:"ready,omitempty"`
	Error *string `json:"error,omitempty"`
}

// encodeFrame gives header and body in one piece, for one write.
func encodeFrame[T any](v T) ([]byte, error) {
	body, err := json.Marshal(v)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(body))), body...), nil
}

// readFrame returns a frame's body, and reads no byte past it.
func readFrame(r io.Reader) ([]byte, error) {
	var header [headerLen]byte
	n, err := io.ReadFull(r, header[:])
	if n == 0 && errors.Is(err, io.EOF) {
		return nil, errors.Wrap(err, "the peer closed the connection")
	}
	if err != nil {
		return nil, truncatedFrame(err)
	}
	size := binary.LittleEndian.Uint64(header[:])
	if size > maxFrame {
		if bytes.HasPrefix(header[:], []byte{0x16, 0x03}) { // the start of a TLS handshake record
			return nil, badFrame("the peer speaks TLS; set Config.TLS on both sides or on neither")
		}
		return nil, badFrame("it announces %d bytes, but the limit is %d; is the peer a connecter?", size, maxFrame)
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, truncatedFrame(err)
	}
	return body, nil
}

func truncatedFrame(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return errors.Wrap(io.ErrUnexpectedEOF, "the peer closed the connection in the middle of a frame")
	}
	return errors.WithStack(err)
}

// decodeFrame reads a body that must be of the given kind. An error frame gives a *PeerError.
func decodeFrame[T any](body []byte, want kind) (v T, err error) {
	got, err := kindOf(body)
	if err != nil {
		return v, err
	}
	if got != want {
		return v, badFrame("the peer sent %s where %s is due; both sides must make matching calls in the same order", got, want)
	}
	if err := json.Unmarshal(body, &v); err != nil {
		return v, badFrame("in %s: %v", want, err)
	}
	return v, nil
}

// kindOf tells the kind of a frame by its fields, since rrddmma's frames have no tag.
func kindOf(body []byte) (kind, error) {
	var fields struct {
		statusFrame
		Num  json.RawMessage `json:"num"`
		Addr json.RawMessage `json:"addr"`
	}
	if err := json.Unmarshal(body, &fields); err != nil {
		return "", badFrame("it is not a JSON object of the protocol: %v", err)
	}
	switch {
	case fields.Error != nil:
		return "", errors.WithStack(&PeerError{Reason: printable(*fields.Error)})
	case fields.Num != nil:
		return kindQP, nil
	case fields.Addr != nil:
		return kindBuffer, nil
	case fields.Ready:
		return kindReady, nil
	}
	return "", badFrame("it has none of the fields num, addr, ready and error; is the peer a connecter?")
}
