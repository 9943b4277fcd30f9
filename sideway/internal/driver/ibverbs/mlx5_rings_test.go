//go:build model && cgo && linux && (amd64 || arm64)

package ibverbs

import (
	"bytes"
	flags "flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
	"github.com/rdma/rdma/sideway/internal/rig/mlx5test"
)

// These tests hold package mlx5 to libmlx5. Each random list of requests is posted twice: through
// libmlx5 to a real QP on the model, and through package mlx5 to a twin of that QP's memory. Rings,
// doorbell records and registers must then be equal. The CQEs that the model writes are copied to
// the twin, and both must make the same completions of them.

var (
	ringRounds = flags.Int("ring-rounds", 400, "lists of requests for each kind of queue")
	ringSeed   = flags.Uint64("ring-seed", 1, "the seed of those lists")
)

func TestRingsEqualThoseOfLibmlx5(t *testing.T) {
	cases := []struct {
		transport qpstate.Transport
		shared    bool
		setting   [2]string
		blueFlame mlx5.BlueFlame
	}{
		{transport: qpstate.RC, blueFlame: mlx5.BlueFlameAlways},
		{transport: qpstate.RC, shared: true, setting: [2]string{"MLX5_POST_SEND_PREFER_BF", "0"}, blueFlame: mlx5.BlueFlameInline},
		{transport: qpstate.UC, blueFlame: mlx5.BlueFlameAlways},
		{transport: qpstate.UC, setting: [2]string{"MLX5_SHUT_UP_BF", "1"}, blueFlame: mlx5.BlueFlameNever},
		{transport: qpstate.UD, blueFlame: mlx5.BlueFlameAlways},
		{transport: qpstate.UD, shared: true, blueFlame: mlx5.BlueFlameAlways},
	}
	for i, c := range cases {
		t.Run(fmt.Sprintf("%v, SRQ %t, %s", c.transport, c.shared, c.setting[0]), func(t *testing.T) {
			if c.setting[0] != "" {
				t.Setenv(c.setting[0], c.setting[1])
			}
			w := newTwin(t, c.transport, c.shared, rand.New(rand.NewPCG(*ringSeed, uint64(i))))
			require.Equal(t, c.blueFlame, w.blueFlame)
			for round := range *ringRounds {
				w.play(round)
			}
			require.Greater(t, w.requests, 10*len(w.sendRing.real)/64, "the send ring was to wrap many times")
			require.Positive(t, w.failures)
			require.Positive(t, w.refusals)
		})
	}
}

// memoryPair is a piece of libmlx5's memory, and ours.
type memoryPair struct {
	name       string
	real, ours []byte
}

func pairOf[T any](name string, start *T, size uint32) *memoryPair {
	real := unsafe.Slice((*byte)(unsafe.Pointer(start)), size)
	return &memoryPair{name, real, slices.Clone(real)}
}

func (p *memoryPair) start() unsafe.Pointer { return unsafe.Pointer(unsafe.SliceData(p.ours)) }
func (p *memoryPair) follow()               { copy(p.ours, p.real) }

// twin is a QP that is its own peer, with its CQ and perhaps an SRQ, on both paths.
type twin struct {
	*rig
	random    *rand.Rand
	transport qpstate.Transport
	blueFlame mlx5.BlueFlame

	qp       driver.QP
	receiver driver.Receiver
	ah       driver.AH
	window   driver.MW

	ourQP       *mlx5.QP
	ourCQ       mlx5.CQ
	ourReceiver driver.Receiver
	cqLayout    mlx5.CQLayout

	sendRing, qpRecord, register, cqRing, cqRegister *memoryPair
	compared                                         []*memoryPair

	state                        programState
	requests, failures, refusals int
}

// programState is what the next request depends on.
type programState struct {
	key        uint32
	bound      bool
	unsignaled int
}

func (w *twin) TakeRing() (mlx5.CQLayout, error)              { return w.cqLayout, nil }
func (w *twin) SwitchRing(uint32, func(unsafe.Pointer)) error { panic("a twin is never resized") }

func (w *twin) compare(p *memoryPair) *memoryPair {
	w.compared = append(w.compared, p)
	return p
}

func newTwin(t *testing.T, transport qpstate.Transport, shared bool, random *rand.Rand) *twin {
	w := &twin{rig: newRig(t, testbed.Device, false), random: random, transport: transport}
	cqConfig := w.cqConfig(63)
	cqConfig.Extended, cqConfig.Timestamps = shared, shared
	w.cq = own(t, func() (driver.CQ, error) { return w.device.CreateCQ(cqConfig) })
	config := w.qpConfig(transport)
	config.OwnRegister, config.Capacity.MaxSendWR, config.Capacity.MaxInlineData = true, 8, 300
	ourSRQ := w.shareReceives(&config, shared)
	w.qp = w.looped(config)
	w.ah = own(t, func() (driver.AH, error) { return w.pd.CreateAH(w.address) })
	t.Cleanup(w.closeWindow)
	w.renewWindow()

	layout, err := w.qp.(mlx5.QPSource).Rings()
	require.NoError(t, err)
	w.blueFlame = layout.BlueFlame
	w.sendRing = w.compare(pairOf("the send ring", (*byte)(layout.Send.Start), layout.Send.Entries*layout.Send.Stride))
	recvRing := w.compare(pairOf("the receive ring", (*byte)(layout.Recv.Start), layout.Recv.Entries*layout.Recv.Stride))
	w.qpRecord = w.compare(pairOf("the QP's doorbell record", layout.Record, 8))
	w.register = w.compare(pairOf("the QP's register", (*byte)(layout.Register), max(2*layout.RegisterSize, 8)))
	layout.Send.Start, layout.Recv.Start = w.sendRing.start(), recvRing.start()
	layout.Record, layout.Register = (*[2]uint32)(w.qpRecord.start()), w.register.start()
	w.ourQP, err = mlx5.NewQP(layout, w.qp.Num(), transport, w.qp.Capacity(), ourSRQ)
	require.NoError(t, err)
	if !shared {
		w.receiver, w.ourReceiver = w.qp, &w.ourQP.Recv
	}

	w.cqLayout, err = w.cq.(mlx5.CQSource).TakeRing()
	require.NoError(t, err)
	cq := &w.cqLayout
	w.cqRing = pairOf("the CQ's ring", (*byte)(cq.Ring), cq.Entries*cq.EntrySize)
	w.cqRegister = w.compare(pairOf("the CQ's register", (*byte)(cq.UAR), 0x28))
	cq.Record = (*[2]uint32)(w.compare(pairOf("the CQ's doorbell record", cq.Record, 8)).start())
	cq.Ring, cq.UAR = w.cqRing.start(), w.cqRegister.start()
	require.NoError(t, w.ourCQ.TakeOver(w))
	w.ourCQ.Add(w.ourQP)
	mlx5test.Pause(t)
	return w
}

func (w *twin) shareReceives(config *driver.QPConfig, shared bool) *mlx5.SRQ {
	if !shared {
		return nil
	}
	config.SRQ = own(w.t, func() (driver.SRQ, error) {
		return w.pd.CreateSRQ(driver.SRQConfig{MaxWR: 15, MaxSGE: 3, OnEvent: w.onEvent})
	})
	layout, err := config.SRQ.(mlx5.SRQSource).Ring()
	require.NoError(w.t, err)
	layout.Start = w.compare(pairOf("the SRQ's ring", (*byte)(layout.Start), (layout.Tail+1)*layout.Stride)).start()
	layout.Record = (*uint32)(w.compare(pairOf("the SRQ's doorbell record", layout.Record, 4)).start())
	ours := mlx5.NewSRQ(layout)
	w.receiver, w.ourReceiver = config.SRQ, ours
	return ours
}

func (w *twin) closeWindow() {
	if w.window != nil {
		require.NoError(w.t, w.window.Close())
	}
}

func (w *twin) renewWindow() {
	w.closeWindow()
	var err error
	w.window, err = w.pd.AllocMW()
	require.NoError(w.t, err)
	w.state = programState{key: w.window.RKey()}
}

func (w *twin) requireEqual(after string) {
	w.t.Helper()
	for _, p := range w.compared {
		if !bytes.Equal(p.real, p.ours) {
			require.Equal(w.t, slices.Clone(p.real), p.ours, "%s after %s", p.name, after)
		}
	}
}

// play posts receives and sends, lets the NIC work or not, and polls some of the completions.
// Now and then it arms the CQ, or makes a request fail and starts again from RESET.
func (w *twin) play(round int) {
	w.postReceives()
	wrongKey := round%50 == 49
	w.postSends(1+w.random.IntN(1+w.random.IntN(12)), wrongKey)
	if w.random.IntN(5) > 0 {
		w.step()
	}
	for w.poll() > 0 && w.random.IntN(4) > 0 {
		continue
	}
	if wrongKey {
		w.restart(round%100 == 99)
	}
}

func (w *twin) step() {
	mlx5test.Step(w.t)
	for _, p := range []*memoryPair{w.cqRing, w.register, w.cqRegister} {
		p.follow()
	}
}

func (w *twin) restart(solicitedOnly bool) {
	w.step()
	for w.poll() > 0 {
		continue
	}
	require.NoError(w.t, w.cq.Arm(solicitedOnly))
	require.NoError(w.t, w.ourCQ.Arm(solicitedOnly))
	w.requireEqual("arming")
	require.NoError(w.t, w.qp.Modify(&qpstate.Attributes{State: qpstate.Err}, qpstate.MaskState))
	w.step()
	w.postSends(1, false) // which is flushed
	w.step()
	select {
	case <-w.notified:
		w.ourCQ.Notified()
	case <-time.After(patience):
		w.t.Fatal("the armed CQ had no event")
	}
	for w.poll() > 0 {
		continue
	}
	require.NoError(w.t, w.qp.Modify(&qpstate.Attributes{State: qpstate.Reset}, qpstate.MaskState))
	w.qpRecord.follow() // libmlx5 clears it on both paths
	w.ourQP.Reset()
	w.renewWindow()
	w.bringUp(w.qp, w.transport)
}

func (w *twin) postReceives() {
	var list driver.RecvList
	for range 20 {
		pieces := 1 + w.random.IntN(3)
		list.WRs = append(list.WRs, driver.RecvWR{ID: w.random.Uint64(), NumSGE: int32(pieces)})
		for range pieces {
			list.SGEs = append(list.SGEs, w.sge(secondHalf+w.random.IntN(8192), 1100+w.random.IntN(100)))
		}
	}
	list.WRs = list.WRs[:10+w.random.IntN(11)]
	posted, err := w.receiver.PostRecv(&list)
	ours, ourErr := w.ourReceiver.PostRecv(&list)
	require.Equal(w.t, []any{posted, err}, []any{ours, ourErr})
	w.requireEqual("posting receives")
}

func (w *twin) postSends(count int, wrongKey bool) {
	var list driver.SendList
	states := []programState{w.state}
	for range count {
		w.addRequest(&list)
		states = append(states, w.state)
		if list.WRs[len(list.WRs)-1].Op == driver.OpBind {
			break // the cgo core would call libmlx5 again for the rest, which rings once more
		}
	}
	if wrongKey && len(list.SGEs) > 0 {
		list.SGEs[0].LKey ^= 0xff00
	}
	block := w.nextBlock()
	posted, err := w.qp.PostSend(&list)
	ours, ourErr := w.ourQP.Send.PostSend(&list)
	require.Equal(w.t, []any{posted, err}, []any{ours, ourErr})
	w.state = states[posted]
	w.requests += posted
	if err != nil {
		w.refusals++
	}
	for _, wr := range list.WRs[:posted] {
		block = w.excuseUnset(block, wr.Op, posted == 1)
	}
	w.requireEqual(fmt.Sprintf("posting %+v", list.WRs[:posted]))
}

// nextBlock returns where the next WQE starts, by the doorbell record.
func (w *twin) nextBlock() int { return int(w.qpRecord.real[6])<<8 | int(w.qpRecord.real[7]) }

// field is a range of bytes in a WQE.
type field struct {
	name         string
	offset, size int
}

// unsetFields are those that libmlx5 leaves as they were, and we clear.
var unsetFields = func() map[driver.SendOp][]field {
	window := []field{
		{"mkey.reserved1", 65, 1}, {"mkey.sf", 67, 1}, {"mkey.reserved2", 72, 4}, {"mkey.flags_pd", 76, 4},
		{"mkey.bsf_octword_size to mkey.reserved", 96, 32},
	}
	return map[driver.SendOp][]field{
		driver.OpFetchAdd:        {{"atomic.compare", 40, 8}},
		driver.OpBind:            window,
		driver.OpLocalInvalidate: append([]field{{"mkey.access_flags", 66, 1}, {"mkey.start_addr", 80, 8}, {"mkey.len", 88, 8}}, window...),
	}
}()

// excuseUnset gives the unset fields of the WQE at a block libmlx5's bytes, and returns the block after it.
func (w *twin) excuseUnset(block int, op driver.SendOp, alone bool) int {
	ring := w.sendRing
	start := block * 64
	for _, f := range unsetFields[op] {
		for i := f.offset; i < f.offset+f.size; i++ {
			at := (start + i) % len(ring.real)
			require.Zero(w.t, ring.ours[at], f.name)
			ring.ours[at] = ring.real[at]
			half := len(w.register.real) / 2
			if alone && w.blueFlame == mlx5.BlueFlameAlways {
				w.register.ours[i], w.register.ours[half+i] = w.register.real[i], w.register.real[half+i]
			}
		}
	}
	segments := int(ring.real[(start+7)%len(ring.real)])
	return block + (segments+3)/4
}

func (w *twin) randomOp() driver.SendOp {
	ops := []driver.SendOp{driver.OpSend, driver.OpSendImm}
	if w.transport != qpstate.UD {
		ops = append(ops, driver.OpWrite, driver.OpWriteImm, driver.OpBind)
	}
	if w.transport == qpstate.RC {
		ops = append(ops, driver.OpRead, driver.OpCompareSwap, driver.OpFetchAdd)
	}
	op := ops[w.random.IntN(len(ops))]
	if op == driver.OpBind && w.state.bound {
		return driver.OpLocalInvalidate
	}
	if op == driver.OpSend && w.state.bound && w.transport == qpstate.RC && w.random.IntN(2) == 0 {
		return driver.OpSendInvalidate
	}
	return op
}

// addRequest adds a valid request, with junk where a reused descriptor has it.
func (w *twin) addRequest(list *driver.SendList) {
	r, state := w.random, &w.state
	wr := driver.SendWR{ID: r.Uint64(), Op: w.randomOp(), Flags: driver.SendFlags(r.IntN(8)), Imm: r.Uint32()}
	state.unsignaled++
	if state.unsignaled > 3 || wr.Flags&driver.Signaled != 0 {
		wr.Flags, state.unsignaled = wr.Flags|driver.Signaled, 0
	}
	target := w.addr(secondHalf + 8*r.IntN(1024))
	wr.SetAtomic(target, w.mr.RKey(), r.Uint64(), r.Uint64())

	var sges []driver.SGE
	switch wr.Op {
	case driver.OpCompareSwap, driver.OpFetchAdd:
		sges = append(sges, w.sge(8*r.IntN(1024), 8))
	case driver.OpBind:
		wr.SetBindKeys(state.key, w.mr.LKey())
		state.key, state.bound = state.key&^0xff|(state.key+1)&0xff, true
		access := qpstate.Access(r.Uint32()) & (rigAccess&^qpstate.LocalWrite | qpstate.ZeroBased)
		wr.Bind = driver.Bind{MW: w.window.Handle(), RKey: state.key, MR: w.mr.Handle(), Addr: target, Len: 1 + r.Uint64N(4096), Access: uint32(access)}
	case driver.OpLocalInvalidate, driver.OpSendInvalidate:
		wr.Imm, state.bound = state.key, false
	default:
		wr.SetRemote(target, w.mr.RKey())
		pieces := []int{0, 1, 1, 1, 1, 2, 3, 4}[r.IntN(8)]
		for range pieces {
			sges = append(sges, w.sge(r.IntN(8192), 1+r.IntN(300/pieces)))
		}
		if wr.Op != driver.OpRead && r.IntN(3) == 0 {
			wr.Flags |= driver.Inline
		}
	}
	if w.transport == qpstate.UD {
		wr.SetDestination(w.ah.Handle(), uint32(w.qp.Num()), rigQKey)
		wr.SetAddressVector(w.ah.(mlx5.AHSource).AddressVector())
	}
	wr.NumSGE = int32(len(sges))
	list.WRs, list.SGEs = append(list.WRs, wr), append(list.SGEs, sges...)
}

// poll requires the same completions on both paths, and returns their number.
func (w *twin) poll() int {
	room := 1 + w.random.IntN(20)
	real, ours := make([]driver.Completion, room), make([]driver.Completion, room)
	ticks, ourTicks := make([]uint64, room), make([]uint64, room)
	for i := range ours {
		ours[i].Outcome = driver.Outcome{Status: 9, Op: 9, Flags: 0xff, Len: 9} // what an earlier poll left
	}
	var n int
	var err error
	if w.cq.(*cq).timestamps {
		n, err = w.cq.PollTimestamps(real, ticks)
	} else {
		n, err = w.cq.Poll(real)
		ourTicks = nil
	}
	require.NoError(w.t, err)
	ourN, err := w.ourCQ.PollTimestamps(ours, ourTicks)
	require.NoError(w.t, err)
	require.Equal(w.t, n, ourN)
	for i := range n {
		require.Equal(w.t, w.defined(real[i]), w.defined(ours[i]))
		if ourTicks != nil && real[i].Status == driver.Success {
			require.NotZero(w.t, ticks[i])
			require.Equal(w.t, ticks[i], ourTicks[i])
		}
		if real[i].Status != driver.Success {
			w.failures++
		}
	}
	w.requireEqual("a poll")
	return n
}

// defined returns the fields of a completion that mean something, by ibv_poll_cq(3).
func (w *twin) defined(c driver.Completion) driver.Completion {
	d := driver.Completion{ID: c.ID, Outcome: driver.Outcome{Status: c.Status, QPNum: c.QPNum}}
	if c.Status != driver.Success {
		d.VendorError = c.VendorError
		return d
	}
	d.Op = c.Op
	if c.Op == driver.DoneRead {
		d.Len = c.Len
	}
	if c.Op&driver.DoneRecv == 0 {
		return d
	}
	d.Len, d.Flags = c.Len, c.Flags&(driver.HasImm|driver.HasInvalidated)
	if d.Flags != 0 {
		d.Imm = c.Imm
	}
	if w.transport == qpstate.UD {
		d.Flags |= c.Flags & driver.HasGRH
		d.SourceQPNum, d.SourceLID, d.ServiceLevel, d.PathBits = c.SourceQPNum, c.SourceLID, c.ServiceLevel, c.PathBits
	}
	return d
}
