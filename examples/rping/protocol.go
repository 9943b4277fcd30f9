package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
)

// One ping is two exchanges:
//
//  1. The client sends the remote buffer that holds its text. The server reads the text, and answers.
//  2. The client sends an empty remote buffer. The server writes the text there, and answers.
//
// Every message describes a remote buffer: address, key and length, big-endian. In an answer these
// are not used. Each side has a receive posted before the other may send, as iWARP requires.
const messageSize = 16

// conn is an id with one message buffer for each direction.
type conn struct {
	*cm.ID
	in, out sideway.Buffer
}

// prepare makes the QP and posts the first receive, before the peer can send.
func prepare(id *cm.ID) (conn, error) {
	if _, err := id.CreateQP(cm.QPConfig{}); err != nil {
		return conn{}, err
	}
	mr, err := id.RegisterMessages(make([]byte, 2*messageSize))
	if err != nil {
		return conn{}, err
	}
	c := conn{id, mr.Range(0, messageSize), mr.Range(messageSize, messageSize)}
	return c, c.PostRecv(0, c.in)
}

// complete waits for the completion of a request, unless its post has failed with postErr.
func (c conn) complete(ctx context.Context, postErr error) error {
	if postErr != nil {
		return postErr
	}
	_, err := c.WaitSend(ctx)
	return err
}

func (c conn) send(ctx context.Context, remote sideway.RemoteBuffer) error {
	out := c.out.Bytes()
	binary.BigEndian.PutUint64(out, remote.Addr())
	binary.BigEndian.PutUint32(out[8:], uint32(remote.Key()))
	binary.BigEndian.PutUint32(out[12:], uint32(remote.Len()))
	return c.complete(ctx, c.PostSend(0, c.out))
}

func (c conn) receive(ctx context.Context) (sideway.RemoteBuffer, error) {
	done, err := c.WaitRecv(ctx)
	if err != nil {
		return sideway.RemoteBuffer{}, err
	}
	if done.Len() != messageSize {
		return sideway.RemoteBuffer{}, fmt.Errorf("got a message of %d bytes, not %d; is the peer an rping?", done.Len(), messageSize)
	}
	in := c.in.Bytes()
	addr := binary.BigEndian.Uint64(in)
	key := sideway.RKey(binary.BigEndian.Uint32(in[8:]))
	length := int(binary.BigEndian.Uint32(in[12:]))
	return sideway.NewRemoteBuffer(addr, length, key), c.PostRecv(0, c.in)
}

func (o options) ping(ctx context.Context, cfg cm.Config, address string) error {
	id, err := cfg.Resolve(ctx, address)
	if err != nil {
		return err
	}
	defer id.Close()
	c, err := prepare(id)
	if err != nil {
		return err
	}
	text, err := id.RegisterRead(make([]byte, o.size))
	if err != nil {
		return err
	}
	echo, err := id.RegisterWrite(make([]byte, o.size))
	if err != nil {
		return err
	}
	if err := id.Connect(ctx, cm.Params{}); err != nil {
		return err
	}
	for n := 0; o.count == 0 || n < o.count; n++ {
		fill(text.Bytes(), n)
		for _, mr := range []*sideway.MR{text, echo} {
			if err := c.send(ctx, mr.Remote()); err != nil {
				return err
			}
			if _, err := c.receive(ctx); err != nil {
				return err
			}
		}
		if o.validate && !bytes.Equal(text.Bytes(), echo.Bytes()) {
			return fmt.Errorf("ping %d came back changed", n)
		}
		o.show("ping data", echo.Bytes())
	}
	return id.Disconnect()
}

// fill writes the text of ping n: its number, a run of letters that shifts each time, and a zero byte.
func fill(text []byte, n int) {
	const letters = 'z' - 'A' + 1
	head := copy(text, fmt.Sprintf("rdma-ping-%d: ", n))
	for i := range text[head:] {
		text[head+i] = byte('A' + (n+i)%letters)
	}
	text[len(text)-1] = 0
}

func (o options) show(label string, text []byte) {
	if o.verbose {
		text, _, _ = bytes.Cut(text, []byte{0})
		fmt.Fprintf(o.out, "%s: %s\n", label, bytes.Map(printable, text))
	}
}

// printable replaces control characters, so that a peer cannot send any to the terminal.
func printable(r rune) rune {
	if r < ' ' || r > '~' {
		return '?'
	}
	return r
}

func (o options) serve(ctx context.Context, cfg cm.Config, address string) error {
	l, err := cfg.Listen(ctx, address)
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Fprintln(o.out, "listening on", l.Addr())
	if o.persistent {
		return o.serveAll(ctx, l)
	}
	id, err := l.Next(ctx)
	if err != nil {
		return err
	}
	return errors.Join(l.Close(), o.answer(ctx, id))
}

// listener is what serveAll needs of a *cm.Listener.
type listener interface {
	Next(context.Context) (*cm.ID, error)
	Err() error
}

func (o options) serveAll(ctx context.Context, l listener) error {
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		id, err := l.Next(ctx)
		if err != nil {
			if ctx.Err() != nil || l.Err() != nil {
				return err
			}
			fmt.Fprintln(o.out, err) // only that request has failed
			continue
		}
		clients.Go(func() {
			if err := o.answer(ctx, id); err != nil && ctx.Err() == nil {
				fmt.Fprintf(o.out, "client %v: %v\n", id.RemoteAddr(), err)
			}
		})
	}
}

// answer serves one client until it disconnects.
func (o options) answer(ctx context.Context, id *cm.ID) error {
	defer id.Close()
	c, err := prepare(id)
	if err != nil {
		return err
	}
	text, err := id.RegisterMessages(make([]byte, maxSize))
	if err != nil {
		return err
	}
	err = id.Accept(ctx, cm.Params{})
	for err == nil {
		err = o.answerPing(ctx, c, text)
	}
	if errors.Is(err, cm.ErrDisconnected) {
		return nil
	}
	return err
}

func (o options) answerPing(ctx context.Context, c conn, mr *sideway.MR) error {
	source, err := c.receive(ctx)
	if err != nil {
		return err
	}
	if source.Len() > mr.Len() {
		return fmt.Errorf("the client's ping has %d bytes, and the most is %d", source.Len(), mr.Len())
	}
	text := mr.Range(0, source.Len())
	if err := c.complete(ctx, c.PostRead(0, text, source)); err != nil {
		return err
	}
	o.show("server ping data", text.Bytes())
	if err := c.send(ctx, sideway.RemoteBuffer{}); err != nil {
		return err
	}
	sink, err := c.receive(ctx)
	if err != nil {
		return err
	}
	if err := c.complete(ctx, c.PostWrite(0, text, sink.Range(0, text.Len()))); err != nil {
		return err
	}
	return c.send(ctx, sideway.RemoteBuffer{})
}
