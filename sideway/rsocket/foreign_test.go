package rsocket_test

import (
	"encoding/binary"
	"errors"
	"io"
	"math"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
	"github.com/rdma/rdma/sideway/rsocket"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// The wire format is spelled out again here, so that the tests share no mistake with the package.
const (
	opCredit  = 4 << 29
	opControl = 7 << 29
	shutdown  = opControl | 2

	foreignSlots   = 3
	foreignCredits = 16
	slotsAt        = 4096 // in a foreigner's memory, after its buffer
	scratchAt      = 5000
	foreignRecvs   = 64
	// On iWARP, these are the buffers of its sends and of its receives.
	sendWordAt  = 7600
	recvWordsAt = 7700
)

// foreigner is a peer that is driven message by message.
type foreigner struct {
	t              *testing.T
	id             *cm.ID
	qp             *sideway.QP
	sendCQ, recvCQ *sideway.CQ
	mr             *sideway.MR
	posted         int // receives
	// What the other end has announced.
	credits       uint32
	slots, buffer sideway.RemoteBuffer
}

func newForeigner(t *testing.T, id *cm.ID) *foreigner {
	pd, cqs := must(id.PD()), id.Device().CQBuilder()
	f := &foreigner{t: t, id: id, sendCQ: must(cqs.Build()), recvCQ: must(cqs.Build()), mr: must(pd.AllocMR(8192, sideway.RemoteWrite))}
	f.qp = must(pd.QPBuilder().SendCQ(f.sendCQ).RecvCQ(f.recvCQ).MaxSendWR(16).MaxRecvWR(foreignRecvs).Build())
	t.Cleanup(func() { check(errors.Join(f.qp.Close(), f.sendCQ.Close(), f.recvCQ.Close(), id.Close())) })
	return f
}

func appendSlot(p []byte, order binary.AppendByteOrder, addr uint64, key sideway.RKey, length uint32) []byte {
	return order.AppendUint32(order.AppendUint32(order.AppendUint64(p, addr), uint32(key)), length)
}

func readSlot(p []byte, order binary.ByteOrder, unit int) sideway.RemoteBuffer {
	return sideway.NewRemoteBuffer(order.Uint64(p), unit*int(order.Uint32(p[12:])), sideway.RKey(order.Uint32(p[8:])))
}

// hello claims a big-endian host.
func (f *foreigner) hello() []byte {
	own := f.mr.Remote()
	p := appendSlot([]byte{1, 1, 0, foreignCredits, 0, 0, 0, 0}, binary.BigEndian, own.Addr()+slotsAt, own.Key(), foreignSlots)
	return appendSlot(p, binary.BigEndian, own.Addr(), own.Key(), slotsAt)
}

func dialForeign(t *testing.T, l *rsocket.Listener, change func(hello []byte)) (*foreigner, error) {
	id := must(cm.Config{}.Resolve(t.Context(), l.Addr().String()))
	f := newForeigner(t, id)
	check(id.AttachQP(f.qp))
	for range foreignRecvs {
		f.postRecv()
	}
	hello := f.hello()
	change(hello)
	if err := id.Connect(enginetest.Context(t), cm.Params{}.PrivateData(hello)); err != nil {
		return nil, err
	}
	p := id.Peer().PrivateData
	f.credits = uint32(binary.BigEndian.Uint16(p[2:]))
	f.slots, f.buffer = readSlot(p[8:], binary.BigEndian, 16), readSlot(p[24:], binary.BigEndian, 1)
	return f, nil
}

func foreignPair(t *testing.T, l *rsocket.Listener) (*foreigner, *rsocket.Conn) {
	return must(dialForeign(t, l, func([]byte) {})), accept(t, l)
}

func (f *foreigner) onIWARP() bool { return f.id.Device().Transport() == sideway.TransportIWARP }

func (f *foreigner) postRecv() {
	at := recvWordsAt + 4*(f.posted%foreignRecvs)
	f.posted++
	var word sideway.Buffer
	if f.onIWARP() {
		word = f.mr.Range(at, 4)
	}
	recvs := f.qp.RecvBatch()
	recvs.Recv(uint64(at), word)
	check(recvs.Post())
}

// write may fail, if the other end hangs up at once.
func (f *foreigner) write(imm uint32, data []byte, to sideway.RemoteBuffer) {
	b := f.qp.Batch()
	from := f.mr.Range(scratchAt, copy(f.mr.Bytes()[scratchAt:], data))
	if f.onIWARP() {
		if len(data) > 0 {
			b.Write(0, from, to).Unsignaled()
		}
		binary.BigEndian.PutUint32(f.mr.Bytes()[sendWordAt:], imm) // in the order that its hello claims
		b.Send(0, f.mr.Range(sendWordAt, 4))
	} else {
		b.Write(0, from, to).Imm(imm)
	}
	check(b.Post())
	sidewaytest.Next(f.t, f.sendCQ)
}

func (f *foreigner) say(imm uint32) { f.write(imm, nil, sideway.RemoteBuffer{}) }

func (f *foreigner) offer(slot int, addr uint64, length uint32) {
	f.write(opCredit|foreignCredits, appendSlot(nil, binary.NativeEndian, addr, f.mr.Remote().Key(), length), f.slots.Range(16*slot, 16))
}

func (f *foreigner) next() uint32 {
	done := sidewaytest.Next(f.t, f.recvCQ)
	require.NoError(f.t, done.Err())
	if f.onIWARP() {
		return binary.NativeEndian.Uint32(f.mr.Bytes()[done.ID:])
	}
	imm, _ := done.Imm()
	return imm
}

func TestOffersFollowThePeersByteOrderAndSlotCount(t *testing.T) {
	const half = rsocket.MinBuffer / 2
	f, conn := foreignPair(t, listen(t, withBuffers(2*half, 0)))
	part := f.buffer
	for n := uint32(1); n < 2*foreignSlots; n++ {
		require.Equal(t, opCredit|(f.credits+n-1), f.next())
		offered := readSlot(f.mr.Bytes()[slotsAt+16*(n%foreignSlots):], binary.BigEndian, 1)
		require.Equal(t, sideway.NewRemoteBuffer(f.buffer.Addr()+uint64(n%2*half), half, f.buffer.Key()), offered)
		data := noise(half + int(n))[:half]
		f.write(half, data, part)
		requireSame(t, data, readN(t, conn, half))
		part = offered
	}
}

func TestDialerChoosesTheTrafficClass(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.RoCE) // on InfiniBand, the subnet manager chooses
	l := must(cm.Listen(enginetest.Address(t)))
	defer l.Close()
	dialed := inBackground(func() error { return errOf(rsocket.Config{TOS: 104}.Dial(t.Context(), l.Addr().String())) })
	id := must(l.Next(enginetest.Context(t)))
	require.EqualValues(t, 104, must(id.QPAttributes(qpstate.RTR)).Attributes().AddressVector.TrafficClass)
	require.NoError(t, id.Reject(nil))
	require.ErrorIs(t, dialed(), syscall.ECONNREFUSED)
}

func TestSenderKeepsWithinItsCredits(t *testing.T) {
	cfg := calm
	cfg.NoDelay = true
	f, conn := foreignPair(t, listen(t, cfg))
	f.next() // the second half
	const usable, total = foreignCredits / 2, 100
	data := noise(total)
	for i := range data {
		must(conn.Write(data[i : i+1]))
	}
	for range usable {
		require.EqualValues(t, 1, f.next())
	}
	f.say(opCredit | (foreignCredits + usable))
	require.EqualValues(t, total-usable, f.next(), "the rest has waited, and comes as one")
	require.Equal(t, data, f.mr.Bytes()[:total])
}

// A plain write and then an empty one with the immediate data look like one write to a device that
// reports no length.
func TestLengthOfAWriteIsNotNeeded(t *testing.T) {
	f, conn := foreignPair(t, listen(t, calm))
	f.next() // the second half
	writeWithNoLength := func(imm uint32, data []byte, to sideway.RemoteBuffer) {
		b := f.qp.Batch()
		b.Write(0, f.mr.Range(scratchAt, copy(f.mr.Bytes()[scratchAt:], data)), to)
		check(b.Post())
		sidewaytest.Next(t, f.sendCQ)
		f.say(imm)
	}
	const offerAt, offered = 6000, 100
	own := f.mr.Remote()
	writeWithNoLength(opCredit|foreignCredits, appendSlot(nil, binary.NativeEndian, own.Addr()+offerAt, own.Key(), offered), f.slots.Range(16, 16))
	writeWithNoLength(5, []byte("hello"), f.buffer)
	require.Equal(t, "hello", string(readN(t, conn, 5)))

	data := noise(slotsAt + offered)
	must(conn.Write(data))
	for got := uint32(0); got < slotsAt+offered; {
		got += f.next()
	}
	require.Equal(t, data[slotsAt:], f.mr.Bytes()[offerAt:][:offered])
}

// A C peer replaces its used receives only inside its own calls, so it can run out of them.
func TestPeerThatHasNoReceiveLeftIsNotDead(t *testing.T) {
	sidewaytest.Needs(t, sidewaytest.Retries)
	cfg := calm
	cfg.NoDelay = true
	l := listen(t, cfg)
	const writes = 80 // and the foreigner has 64 receives
	f := must(dialForeign(t, l, func(hello []byte) { hello[3] = 2 * writes }))
	conn := accept(t, l)
	data := noise(writes)
	for i := range data {
		must(conn.Write(data[i : i+1]))
	}
	require.NoError(t, conn.SetKeepAlive(brisk))
	time.Sleep(2 * (brisk.Idle + time.Duration(brisk.Count)*brisk.Interval))

	f.next() // the second half
	for got := uint32(0); got < writes; {
		f.postRecv()
		got += f.next()
	}
	require.Equal(t, data, f.mr.Bytes()[:writes])
	require.NoError(t, conn.Close())
}

func TestCloseTellsWhatHasArrivedAndThenEnds(t *testing.T) {
	f, conn := foreignPair(t, listen(t, calm))
	f.next() // the second half
	f.write(1, []byte{1}, f.buffer)
	readN(t, conn, 1)
	require.NoError(t, conn.Close())
	require.Equal(t, opCredit|(f.credits+1), f.next())
	require.EqualValues(t, uint32(opControl), f.next())
}

// A dialer that keeps its QP to itself gets no greeting from package cm, as a C one gets none.
func TestSideThatAcceptsOnIWARPWaitsASecondForACDialerToSendFirst(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		cfg := calm
		cfg.Device = sidewaytest.NewDevice(t, sidewaytest.Shape{Profile: sidewaytest.IWARP}).Device
		l := listen(t, cfg)
		f := newForeigner(t, must(cm.Config{Device: cfg.Device}.Resolve(t.Context(), l.Addr().String())))
		check(f.qp.Modify(must(f.id.QPAttributes(qpstate.Init))))
		f.postRecv()
		f.postRecv()
		check(f.id.Connect(t.Context(), cm.Params{}.PrivateData(f.hello()).QPNum(f.qp.Num())))
		start := time.Now()
		must(accept(t, l).Write([]byte("first")))
		f.next() // the second half
		require.EqualValues(t, 5, f.next())
		require.WithinDuration(t, start.Add(time.Second), time.Now(), 10*time.Millisecond)
		require.Equal(t, "first", string(f.mr.Bytes()[:5]))
	})
}

func TestWrongGreetingIsRejected(t *testing.T) {
	l := listen(t, calm)
	for name, change := range map[string]func([]byte){
		"version":       func(p []byte) { p[0] = 2 },
		"no credits":    func(p []byte) { p[3] = 0 },
		"one slot":      func(p []byte) { p[23] = 1 },
		"endless slots": func(p []byte) { p[20] = 0xff },
		"empty buffer":  func(p []byte) { clear(p[36:]) },
		"wrapping":      func(p []byte) { binary.BigEndian.PutUint64(p[24:], math.MaxUint64-5) },
	} {
		var rejected *cm.RejectError
		require.ErrorAs(t, errOf(dialForeign(t, l, change)), &rejected, name)
	}
	foreignPair(t, l)
}

func TestDialRefusesAnotherKindOfServer(t *testing.T) {
	l := must(cm.Listen(enginetest.Address(t)))
	defer l.Close()
	served := inBackground(func() error {
		id := must(l.Next(t.Context()))
		_ = id.Accept(t.Context(), cm.Params{}.PrivateData([]byte("HTTP"))) // the dialer may be gone first
		<-id.Done()
		return id.Close()
	})
	require.ErrorIs(t, errOf(rsocket.Dial(t.Context(), l.Addr().String())), rsocket.ErrProtocol)
	require.NoError(t, served())
}

func TestWrongMessageEndsThatConnectionOnly(t *testing.T) {
	const half = rsocket.MinBuffer / 2
	l := listen(t, withBuffers(2*half, 0))
	bystander, served := dial(t, calm, l.Addr().String()), accept(t, l)
	for words, misbehave := range map[string]func(f *foreigner){
		"wrote 536870911 bytes": func(f *foreigner) { f.write(1<<29-1, []byte{1}, f.buffer) },
		"had room for 2046": func(f *foreigner) {
			f.write(2*half, make([]byte, 2*half), sideway.NewRemoteBuffer(f.buffer.Addr(), 2*half, f.buffer.Key()))
		},
		"grants messages up to 17": func(f *foreigner) { f.say(opCredit | (foreignCredits + 1)) },
		"grants messages up to 15": func(f *foreigner) { f.say(opCredit | (foreignCredits - 1)) },
		"offers 0 bytes":           func(f *foreigner) { f.offer(1, 4096, 0) },
		"offers 4294967295 bytes":  func(f *foreigner) { f.offer(1, 4096, math.MaxUint32) },
		"at 0xffffffffffffffff":    func(f *foreigner) { f.offer(1, math.MaxUint64, 16) },
		"not yet full":             func(f *foreigner) { f.offer(1, 4096, 16); f.offer(0, 4096, 16) },
		"unknown message 0xa0":     func(f *foreigner) { f.say(5 << 29) },
		"unknown message 0xe0":     func(f *foreigner) { f.say(opControl | 9) },
		"a message that is no": func(f *foreigner) {
			b := f.qp.Batch()
			b.Send(0, sideway.Buffer{})
			check(b.Post())
		},
	} {
		f, conn := foreignPair(t, l)
		f.write(2, []byte("ok"), f.buffer)
		f.buffer = sideway.NewRemoteBuffer(f.buffer.Addr()+2, half-2, f.buffer.Key())
		misbehave(f)
		got, err := io.ReadAll(conn)
		require.Equal(t, "ok", string(got), words)
		require.ErrorIs(t, err, rsocket.ErrProtocol, words)
		require.ErrorContains(t, err, words)
	}
	echoed := inBackground(func() error { return echo(served) })
	requireEcho(t, bystander, 10000)
	require.NoError(t, echoed())
}

func TestDataAfterTheEndIsNotRead(t *testing.T) {
	f, conn := foreignPair(t, listen(t, calm))
	f.say(shutdown)
	f.write(1, []byte{1}, f.buffer)
	<-f.id.Done()
	require.Empty(t, must(io.ReadAll(conn)))
	require.ErrorIs(t, errOf(conn.Write([]byte{1})), rsocket.ErrProtocol)
}

func TestOfferOfMemoryThatThePeerLacksIsAnError(t *testing.T) {
	l := listen(t, calm)
	must(dialForeign(t, l, func(hello []byte) { hello[35]++ })) // the buffer's key
	conn := accept(t, l)
	must(conn.Write([]byte{1}))
	require.ErrorIs(t, errOf(io.ReadAll(conn)), syscall.ECONNRESET)
	require.ErrorContains(t, conn.Close(), "may not have reached")
}

func TestKeyOfOneConnectionIsUselessOnAnother(t *testing.T) {
	l := listen(t, calm)
	first, conn := foreignPair(t, l)
	second, _ := foreignPair(t, l)
	first.write(4, []byte("mine"), first.buffer)
	for f, add := range map[*foreigner]func(*sideway.Batch){
		second: func(b *sideway.Batch) { b.Write(0, second.mr.Range(0, 4), first.buffer) },
		first:  func(b *sideway.Batch) { b.Read(0, first.mr.Range(0, 4), first.buffer) },
	} {
		b := f.qp.Batch()
		add(b)
		check(b.Post())
		done := sidewaytest.Next(t, f.sendCQ)
		if f.onIWARP() { // where a write completes before the peer has refused it
			<-f.id.Done()
		} else {
			require.Error(t, done.Err())
		}
	}
	require.Equal(t, "mine", string(readN(t, conn, 4)))
}
