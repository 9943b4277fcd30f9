//go:build !rxe

package soft

import (
	"encoding/binary"
	"flag"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/alloctest"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// freshDir gives the test a private folder of its own, with a short name.
func freshDir(t testing.TB) string {
	dir := must(os.MkdirTemp("", "soft"))
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	t.Setenv(DirVariable, dir)
	return dir
}

func TestAKilledPeerExceedsTheRetriesAndLeavesNothingBehind(t *testing.T) {
	dir := freshDir(t)
	a, victim := newPeer(t, Default()), startChild(t)
	busy, _ := pair(a, victim.peer, qpstate.RC)
	idle, _ := pair(a, victim.peer, qpstate.RC)
	member := victim.create(Spec{Transport: qpstate.UD})
	call(victim.peer, "Attach", (*Host).Attach, Contact{Num: member.Num, GID: gid.MustParse("ff0e::1")})
	busy.send(word)
	busy.send(word)
	victim.kill()
	a.expect(driver.RetryExceeded, driver.Flushed)
	idle.send(word)
	a.expect(driver.RetryExceeded)
	eventually(t, func() bool { return len(a.device().node.allLinks()) == 0 })

	next := startChild(t)
	x, _ := pair(a, next.peer, qpstate.RC)
	x.post(Request{Op: driver.OpWrite})
	a.succeed(1)
	next.exit()
	require.NoError(t, a.close())
	require.Empty(t, must(filepath.Glob(filepath.Join(dir, "qp*"))))
}

func TestDatagramsOutliveTheirSender(t *testing.T) {
	a, sender := newPeer(t, Default()), startChild(t)
	x, y := pair(a, sender.peer, qpstate.UD)
	x.receiveMany(100, 0, Span{0, 64})
	for range 100 {
		y.send(word)
	}
	sender.kill()
	a.succeed(100)
}

func TestBothProcessesFloodEachOtherAtOnce(t *testing.T) {
	a, b := newPeer(t, Default()), startChild(t).peer
	const size, each = ringSize + 1, 6
	var ends []*end
	for range 3 {
		x, y := pair(a, b, qpstate.RC)
		ends = append(ends, x, y)
	}
	for i := range each {
		for _, e := range ends {
			e.post(Request{Op: []driver.SendOp{driver.OpRead, driver.OpWrite}[i%2], At: 2 << 20, Spans: []Span{{i % 2 << 20, size}}})
		}
	}
	a.succeed(3 * each)
	b.succeed(3 * each)
}

func TestALostReplyDoesNotRepeatAnAtomic(t *testing.T) {
	a, b := newPeer(t, Default()), startChild(t).peer
	x, y := a.create(Spec{Transport: qpstate.RC}), b.create(Spec{Transport: qpstate.RC})
	x.connect(y.Contact, patient)
	y.connect(x.Contact, patient).receiveMany(2, 0)
	b.scramble(word)
	x.post(Request{Op: driver.OpWrite})
	a.succeed(1)

	l := a.device().node.linkTo(blockOf(uint32(y.Num)))
	l.inMu.Lock() // the replies wait until this end has gone deaf
	x.send()
	x.post(Request{Op: driver.OpFetchAdd, Operand: 1, Spans: []Span{word}})
	x.post(Request{Op: driver.OpRead, Spans: []Span{{8, 8}}})
	a.device().SetSilent(true)
	l.inMu.Unlock()
	eventually(t, x.waiting)
	a.device().SetSilent(false)
	x.expire()

	a.succeed(3)
	require.Equal(t, pattern(word), a.read(word))
	require.Equal(t, b.read(word), a.read(Span{8, 8}))
	require.Equal(t, binary.NativeEndian.Uint64(pattern(word))+1, binary.NativeEndian.Uint64(b.read(word)))
	require.EqualValues(t, 3, b.counter("duplicate_request"))
	require.EqualValues(t, 1, b.counter("rdma_recvs"))
}

func TestManyIdleQPsCostNoGoroutine(t *testing.T) {
	a, b := newPeer(t, Default()), startChild(t).peer
	before := runtime.NumGoroutine()
	numbers := map[qpstate.QPNum]bool{}
	for range blockSize + 10 {
		numbers[a.create(Spec{Transport: qpstate.RC}).Num] = true
	}
	require.Len(t, numbers, blockSize+10)
	require.LessOrEqual(t, runtime.NumGoroutine(), before+1, "more than the second block's listener")
	_, y := pair(a, b, qpstate.RC)
	y.post(Request{Op: driver.OpWrite})
	b.succeed(1)
}

func TestWithoutAFolderTheDeviceStillServesItsProcess(t *testing.T) {
	dir := freshDir(t)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), nil, 0o600))
	for _, bad := range []string{"file", strings.Repeat("long", 20)} {
		t.Setenv(DirVariable, filepath.Join(dir, bad))
		_, err := privateDir()
		require.ErrorContains(t, err, DirVariable)

		p := newPeer(t, Default())
		require.Contains(t, must(p.ctx.Query()).Isolation, err.Error())
		x, _ := pair(p, p, qpstate.RC)
		x.post(Request{Op: driver.OpWrite, At: 8, Spans: []Span{word}})
		p.succeed(1)
		require.NoError(t, p.close())
	}
}

func TestSteadyTrafficDoesNotAllocate(t *testing.T) {
	bothWays(t, func(t *testing.T, a, b *peer) {
		rc, _ := pair(a, b, qpstate.RC)
		ud, _ := pair(a, b, qpstate.UD)
		loop, back := pair(a, a, qpstate.RC)
		group := Contact{Num: qpstate.MaxQPNum, GID: gid.MustParse("239.1.2.4")}
		receive := driver.RecvList{WRs: []driver.RecvWR{{NumSGE: 3}}, SGEs: a.sges(split(4096, 64)...)}
		done := make([]driver.Completion, 1)
		for i, r := range []Request{
			rc.request(Request{Op: driver.OpWrite, Spans: split(0, 100_000)}),
			rc.request(Request{Op: driver.OpWrite, Spans: []Span{word}, Flags: driver.Inline}),
			rc.request(Request{Op: driver.OpRead, Spans: split(0, 100)}),
			rc.request(Request{Op: driver.OpCompareSwap, Spans: []Span{word}}),
			ud.request(Request{Op: driver.OpSend, Spans: split(0, 100)}),
			ud.request(Request{Op: driver.OpSend, Peer: group}),
			loop.request(Request{Op: driver.OpSend, Spans: []Span{word}, Quiet: true}),
		} {
			list, q, receiver := a.list(r), a.qps[r.Num], back.qp()
			t.Log("request", i)
			alloctest.RequireNone(t, 50, func() {
				if r.Quiet {
					must(receiver.PostRecv(&receive))
				}
				_ = a.cq.Arm(false)
				must(q.PostSend(list))
				for must(a.cq.Poll(done)) == 0 {
					runtime.Gosched()
				}
			})
			require.Equal(t, driver.Success, done[0].Status)
		}
	})
}

// A lost wake-up would hang this. The spins make each side pass between polling and parking.
func TestNoWakeUpIsLostBetweenProcesses(t *testing.T) {
	a, far := newPeer(t, Default()), startChild(t)
	write := Request{Op: driver.OpWriteImm, At: 64, Spans: []Span{word}}
	for _, spins := range []int{0, 3, 100, 1000} {
		x, y := pair(a, far.peer, qpstate.RC)
		x.receiveMany(8, 0)
		y.receiveMany(8, 0)
		other := far.client.Go("Host.Play", Rally{Request: y.request(write), Rounds: *rallies, Spins: spins}, nil, nil)
		require.NoError(t, x.Play(Rally{Request: x.request(write), Rounds: *rallies, Spins: spins, Serve: true}, nil))
		require.NoError(t, (<-other.Done).Error)
	}
}

var rallies = flag.Int("rallies", 300, "round trips in each run of the wake-up test")

func TestAPollerThatWalksAwayStrandsNoRequest(t *testing.T) {
	a, b := newPeer(t, Default()), startChild(t).peer
	_, y := pair(a, b, qpstate.RC)
	y.post(Request{Op: driver.OpWrite})
	b.succeed(1)
	l := a.device().node.allLinks()[0]
	for range 20 {
		l.inMu.Lock()
		l.noticeArm()
		l.polls = maxPollsNeeded // as if it had been polling hard
		l.inMu.Unlock()
		for range 3 {
			y.post(Request{Op: driver.OpWrite})
			b.succeed(1)
		}
	}
	eventually(t, func() bool { return l.in.wantsDoorbell.Load() != 0 })
}

func TestWhatThePeerHasReceivedIsNotFlushed(t *testing.T) {
	a, b := newPeer(t, Default()), startChild(t).peer
	x, y := pair(a, b, qpstate.RC)
	y.receiveMany(2, 0)
	x.send()
	a.succeed(1)
	l := a.device().node.linkTo(blockOf(uint32(y.Num)))
	eventually(t, func() bool { return l.in.wantsDoorbell.Swap(0) != 0 }) // as if its goroutine got no CPU
	x.send()
	b.succeed(2)
	x.moveTo(qpstate.Err)
	a.succeed(1)
}
