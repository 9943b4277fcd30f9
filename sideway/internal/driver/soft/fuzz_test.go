//go:build !rxe

package soft

import (
	"encoding/binary"
	"net"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// The fuzzed peer is given the middle third of this many bytes.
const fuzzBytes = 3 * 4096

// victim is three QPs whose peer is the fuzzer, with requests out and receives posted.
type victim struct {
	*peer
	ends   []*end
	shared *sharedMemory
	link   *link
}

func newVictim(t *testing.T, p *peer, dialed bool) *victim {
	v := &victim{peer: &peer{t: t, Host: p.Host}, shared: new(sharedMemory)}
	clear(p.memory[:fuzzBytes])
	conn := new(net.UnixConn) // never open: ringing and closing fail quietly
	v.link = &link{conn: conn, dialed: dialed, to: 1}
	v.link.attach(v.shared)
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		e := v.create(Spec{Transport: transport})
		e.connect(Contact{Num: blockSize, GID: e.GID}, patient).receiveMany(2, 0, split(4096, 2000)...)
		v.ends = append(v.ends, e)
	}
	t.Cleanup(func() {
		for _, e := range v.ends {
			require.NoError(t, e.qp().Close())
			delete(p.qps, e.Num)
		}
		for must(p.cq.Poll(make([]driver.Completion, 16))) > 0 {
		}
		require.Equal(t, make([]byte, 4096), p.memory[:4096])
		require.Equal(t, make([]byte, 4096), p.memory[2*4096:fuzzBytes])
	})
	return v
}

// feed cuts script into frames, each after its length, lets aim point each at the victim, and delivers them.
func (v *victim) feed(script []byte, aim func(body []byte)) {
	w := ringWriter{ring: v.link.in.ring}
	for len(script) >= 2 && w.hasRoom() {
		n := min(int(binary.LittleEndian.Uint16(script)), len(script)-2, maxBody)
		aim(w.body()[:copy(w.body(), script[2:][:n])])
		w.publish(n)
		script = script[2+n:]
	}
	v.link.work()
}

func frame(parts ...[]byte) []byte {
	body := slices.Concat(parts...)
	return append(binary.LittleEndian.AppendUint16(nil, uint16(len(body))), body...)
}

func TestAnEmptyPacketCannotClaimMoreThanAReceiveHolds(t *testing.T) {
	p, _ := shaped(t, Shape{})
	v := newVictim(t, p, false)
	q := v.ends[0].qp().(*qp)
	write := request{
		op: driver.OpWrite, transport: uint8(qpstate.RC), mtu: usual.PathMTU, dest: q.num, src: blockSize,
		psn: uint32(usual.RQPSN), addr: p.addr(4096), key: p.mr.RKey(), total: 4096, size: 3000,
	}
	send := write
	send.op, send.total, send.offset, send.size = driver.OpSend, write.size, write.size, 0
	back := bytesOf(&q.route) // both ends have one address
	v.feed(slices.Concat(frame(bytesOf(&write), back, make([]byte, write.size)), frame(bytesOf(&send), back)), func([]byte) {})
	v.expectNone()
	require.Equal(t, write.size, q.rq.offset)
}

func FuzzRequests(f *testing.F) {
	for _, transport := range []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD} {
		for op := range driver.OpSendInvalidate + 1 {
			r := request{op: op, transport: uint8(transport), mtu: usual.PathMTU, total: 8, size: 8}
			data := []byte("not zero")
			if isReadOrAtomic(op) {
				data = nil
			}
			if isAtomic(op) {
				r.size = 0
			}
			first := frame(bytesOf(&r), bytesOf(&route{}), data)
			r.psn++
			f.Add(slices.Concat(first, first, frame(bytesOf(&r), bytesOf(&route{}), data)))
		}
	}
	p, _ := shaped(f, Shape{})
	mr := keep(p.Host, must(p.pd.RegisterMR(driver.MRConfig{Addr: unsafe.Pointer(&p.memory[4096]), Len: 4096, Access: allRights})))
	f.Fuzz(func(t *testing.T, script []byte) {
		v := newVictim(t, p, false)
		v.feed(script, func(body []byte) {
			if len(body) < requestSize {
				return
			}
			// What the fuzzer cannot guess is given as a difference from the right value.
			r := (*request)(unsafe.Pointer(&body[0]))
			target := v.ends[(int(r.transport)+3-int(qpstate.RC))%3].qp().(*qp)
			r.dest, r.src, r.psn = target.num, r.src^blockSize, (r.psn+uint32(usual.RQPSN))&psnMask
			if r.addr += p.addr(4096); target.transport == qpstate.UD {
				r.key ^= testQKey
			} else if r.key ^= mr.RKey(); r.key == p.mr.RKey() {
				r.key = 0
			}
			back := must(target.port.route(p.addressOf(v.ends[0].Contact)))
			back.pkey = target.route.pkey
			for i, b := range bytesOf(&back) {
				body[requestSize-len(bytesOf(&back))+i] ^= b
			}
		})
	})
}

func FuzzReplies(f *testing.F) {
	for v := range replyLost + 1 {
		f.Add(frame(bytesOf(&reply{kind: v, value: uint64(driver.RemoteAccessError)})))
	}
	f.Add(slices.Concat(
		frame(bytesOf(&reply{kind: replyAck, psn: 1})),
		frame(bytesOf(&reply{kind: replyData, psn: 2, size: 8}), []byte("not zero")),
		frame(bytesOf(&reply{kind: replyData, psn: 3, value: 1})),
	))
	p, _ := shaped(f, Shape{})
	f.Fuzz(func(t *testing.T, script []byte) {
		v := newVictim(t, p, true)
		x := v.ends[0]
		q := x.qp().(*qp)
		q.sq.link = v.link
		ops := []driver.SendOp{driver.OpSend, driver.OpWrite, driver.OpRead, driver.OpFetchAdd, driver.OpSend}
		for i, op := range ops {
			x.post(Request{ID: uint64(100 + i), Op: op, Spans: []Span{{4096, 8}}})
		}
		epoch := q.sq.attempt
		v.feed(script, func(body []byte) {
			if len(body) >= replySize {
				r := (*reply)(unsafe.Pointer(&body[0]))
				r.dest, r.attempt, r.psn = q.num, r.attempt+epoch, (r.psn+uint32(usual.SQPSN))&psnMask
			}
		})
		// Whatever the peer said, each request completes once and in order.
		x.moveTo(qpstate.Err)
		done := slices.DeleteFunc(v.await(len(ops)+2), func(c driver.Completion) bool { return c.ID < 100 })
		require.Len(t, done, len(ops))
		for i, c := range done {
			require.EqualValues(t, 100+i, c.ID)
		}
		v.expectNone()
	})
}

// FuzzRing gives a reader any bytes at any position, under any claim of how many there are.
func FuzzRing(f *testing.F) {
	f.Add(uint16(0), uint64(64), []byte{8, 0, 0, 0})
	f.Add(uint16(ringSize/frameAlign-1), uint64(ringSize), binary.NativeEndian.AppendUint32(nil, uint32(maxBody)))
	f.Add(uint16(0), uint64(1<<63), []byte{0xff, 0xff, 0xff, 0xff})
	f.Fuzz(func(t *testing.T, position uint16, unread uint64, data []byte) {
		r := ringReader{ring: new(ring), read: uint64(position) * uint64(frameAlign)}
		copy(r.data[r.read%ringSize:], data)
		for start := r.read; ; {
			body := r.next(unread - (r.read - start))
			require.LessOrEqual(t, r.read-start, min(unread, ringSize))
			require.LessOrEqual(t, len(body), maxBody)
			if len(body) == 0 {
				return
			}
		}
	})
}
