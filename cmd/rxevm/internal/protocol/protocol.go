// Package protocol is what rxevm on the host and its init process in the guest
// say to each other over one virtio serial port.
//
// Once booted, the guest sends the byte Ready, and the host takes a snapshot.
// Each run resumes from there: the host sends a Job, then both sides send
// Messages. The encoding is gob, which keeps strings that are not UTF-8 intact.
package protocol

import (
	"encoding/gob"
	"io"
	"sync"
	"time"
)

const (
	// Ready is the byte that the guest sends when it can be snapshotted.
	Ready = 'R'
	// GuestVariable names the Device. The kernel's command line sets it, for init alone. It also
	// tells rxevm that it is the guest's init, and not process 1 of a container.
	GuestVariable = "RXEVM_INIT"
	// ReadOnlyTag names the 9p export of the host's files.
	ReadOnlyTag = "root"
	// WritableTag names the 9p export that shared paths are taken from.
	WritableTag = "shared"
	// ModuleDir is where the initramfs keeps kernel modules, named in load order.
	ModuleDir = "modules"
	// ChunkSize is the most that one Message carries.
	ChunkSize = 64 << 10
)

// Job is a command, with the environment and the files that it needs.
type Job struct {
	Args    []string
	Env     []string
	Dir     string
	Umask   int
	Scratch []string // folders that take writes, which the host never sees
	Shared  []string // files and folders whose writes reach the host
	// Merged is set when stdout and stderr lead to one file. They then share a
	// pipe, which keeps their order.
	Merged bool
	// Now and Seed replace the clock and the random state of the snapshot.
	Now  time.Time
	Seed []byte
}

// Kind says what a Message means.
type Kind uint8

// The kinds of Message.
const (
	Stdin     Kind = iota + 1 // to the guest: Data, or the end of input if empty
	Signal                    // to the guest: signal number Code
	WantStdin                 // to the host: there is room for one more Stdin
	Stdout                    // to the host: Data
	Stderr                    // to the host: Data
	Exit                      // to the host, last: status Code, and in Data why the command never ran
)

// Message is one event of a running Job.
type Message struct {
	Kind Kind
	Code int
	Data []byte
}

// Exit statuses that do not come from the command. They match timeout(1) and env(1).
const (
	StatusTimeout   = 124
	StatusFailure   = 125
	StatusCannotRun = 126
	StatusNotFound  = 127
	StatusSignal    = 128 // plus the signal's number
)

// Conn is one end of the port. Any goroutine may send; one may receive.
type Conn struct {
	mu  sync.Mutex
	enc *gob.Encoder
	dec *gob.Decoder
}

// NewConn speaks the protocol over port.
func NewConn(port io.ReadWriter) *Conn {
	return &Conn{enc: gob.NewEncoder(port), dec: gob.NewDecoder(port)}
}

// SendJob starts the conversation.
func (c *Conn) SendJob(job Job) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.enc.Encode(job)
}

// ReceiveJob waits for SendJob.
func (c *Conn) ReceiveJob() (job Job, err error) {
	err = c.dec.Decode(&job)
	return job, err
}

// Send sends one message.
func (c *Conn) Send(m Message) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.enc.Encode(m)
}

// Receive waits for the next message.
func (c *Conn) Receive() (m Message, err error) {
	err = c.dec.Decode(&m)
	return m, err
}
