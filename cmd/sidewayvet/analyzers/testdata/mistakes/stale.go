package mistakes

import (
	"errors"
	"fmt"
	"log"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/cmd/sidewayvet/analyzers/testdata/mistakes/helper"
	"github.com/rdma/rdma/qpstate"
	verbs "github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/connecter"
)

func twice(reset verbs.RCReset) error {
	if _, err := reset.ToInit(toInit); err != nil {
		return err
	}
	_, _, err := reset.Prepare(verbs.ConnectOptions{}) // want `Prepare would fail with ErrStale: ToInit on line \d+ has succeeded; go on from the handle that it returned`
	return err
}

func successKnownFromHelpers(t *testing.T, tb testing.TB, a, b, c, d, e, f, g verbs.RCReset) {
	must(a.ToInit(toInit))
	a.ToInit(toInit) // want `ErrStale`

	helper.Must(b.ToInit(toInit))
	b.ToInit(toInit) // want `ErrStale`

	_, err := c.ToInit(toInit)
	require.NoError(t, err)
	c.ToInit(toInit) // want `ErrStale`

	if _, err = d.ToInit(toInit); err != nil {
		tb.Fatalf("%v", err)
	}
	d.ToInit(toInit) // want `ErrStale`

	_, err = e.ToInit(toInit)
	check(err)
	e.ToInit(toInit) // want `ErrStale`

	init, _ := f.ToInit(toInit)
	defer init.Close()
	f.ToInit(toInit) // want `ErrStale`

	_, err = g.ToInit(toInit)
	switch {
	case nil == err:
		g.ToInit(toInit) // want `ErrStale`
	default:
		g.ToInit(toInit)
	}
}

func successNotKnown(t *testing.T, a, b, c, d, e verbs.RCReset) {
	_, err := a.ToInit(toInit)
	warn(err)
	a.ToInit(toInit)

	_, err = b.ToInit(toInit)
	assert.Error(t, err)
	b.ToInit(toInit)

	if _, err = c.ToInit(toInit); err == nil {
		t.Error("want a refusal")
	}
	c.ToInit(toInit)

	_, _ = d.ToInit(toInit)
	d.ToInit(toInit)

	_, err = e.ToInit(toInit)
	if errors.Is(err, verbs.ErrClosed) {
		return
	}
	e.ToInit(toInit)
}

type myHandle = verbs.RCInit

func copiesAndAliases(init myHandle) {
	other := init
	must(init.Connect(peer))
	if helper.Maybe() {
		other.Connect(peer) // want `Connect would fail with ErrStale`
	}
}

func captured(b verbs.QPBuilder) (err error) {
	reset, err := b.BuildRC()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, reset.Close()) }()
	if _, err = reset.ToInit(toInit); err != nil {
		return err
	}
	_, err = reset.ToInit(toInit) // want `ErrStale`
	return err
}

func insideAClosure(reset verbs.RCReset) func() {
	return func() {
		must(reset.ToInit(toInit))
		reset.ToInit(toInit) // want `ErrStale`
	}
}

func whatStillWorks(reset verbs.RCReset) {
	defer reset.Close()
	init := must(reset.ToInit(toInit))
	must(init.ToInit(qpstate.RCInitToInit()))
	rts := must(init.Connect(peer))
	must(rts.ToRTS(qpstate.RCRTSToRTS()))
	must(rts.ToRTS(qpstate.RCRTSToRTS()))
	fmt.Println(reset.Num(), reset.QP(), must(reset.Query()), must(init.QueryState()), must(init.Address()))
	check(init.RecvBatch().Post())
	must(init.ToErr())
	check(rts.Batch().Post())
	check(reset.Drain(ctx))
	must(reset.ToReset())
	check(rts.Close())
}

func retry(init verbs.RCInit, other verbs.QPAddress) (verbs.RCRTS, error) {
	rts, err := init.Connect(peer)
	if err != nil {
		rts, err = init.Connect(other)
	}
	if err != nil {
		return init.Connect(peer)
	}
	return rts, nil
}

func retryLoops(a, b, c, d, e verbs.RCInit) {
	for range 3 {
		if _, err := a.Connect(peer); err == nil {
			break
		}
	}
	for done := false; !done; {
		rts, err := b.Connect(peer)
		helper.Take(rts)
		done = err == nil
	}
	err := errors.New("not yet")
	for i := 0; i < 3 && err != nil; i++ {
		var rts verbs.RCRTS
		rts, err = c.Connect(peer)
		helper.Take(rts)
	}
	for i := range 3 {
		if i == 0 {
			must(d.Connect(peer))
		}
	}
	for i := 0; i < 3; i++ {
		if rts, err := e.Connect(peer); err == nil {
			helper.Take(rts)
			i = 3
		}
	}
}

func oneQPForManyPeers(a, b, c, d, e verbs.RCInit, peers []verbs.QPAddress, byName map[string]verbs.QPAddress) error {
	for _, p := range peers {
		rts, err := a.Connect(p) // want `Connect on line \d+ has succeeded in an earlier round of the loop; leave the loop`
		if err != nil {
			continue
		}
		if err := rts.Batch().Post(); err != nil {
			return err
		}
	}
	for range 2 {
		must(b.Connect(peer)) // want `earlier round`
	}
	for i := 0; i < len(peers); i++ {
		must(c.Connect(peers[i])) // want `earlier round`
		if helper.Maybe() {
			log.Print(i)
		}
	}
	for _, p := range byName {
		must(d.Connect(p)) // want `earlier round`
	}
	for {
		must(e.Connect(peer)) // want `earlier round`
	}
}

func newHandleEachRound(b verbs.QPBuilder, reset verbs.RCReset, all []verbs.RCReset) {
	for range 2 {
		must(must(b.BuildRC()).ToInit(toInit))
	}
	for range 2 {
		init := must(reset.ToInit(toInit))
		reset = must(init.ToReset())
	}
	for i := range all {
		must(all[i].ToInit(toInit))
	}
	for _, one := range all {
		must(one.ToInit(toInit))
	}
}

func oldHandleEachRound(reset verbs.RCReset) {
	for range 2 {
		init := must(reset.ToInit(toInit)) // want `ToInit would fail with ErrStale`
		must(init.ToReset())
	}
}

func branches(a, b, c, d verbs.RCReset, early bool) {
	if early {
		must(a.ToInit(toInit))
	} else {
		a.ToInit(toInit)
	}

	if early {
		must(b.ToInit(toInit))
	}
	if !early {
		must(b.ToInit(toInit))
	}

	if early {
		must(c.ToInit(toInit))
	}
	c.ToInit(toInit) // want `has succeeded on one way here`

	moved := false
	if helper.Maybe() {
		must(d.ToInit(toInit))
		moved = true
	}
	if helper.Maybe() {
		log.Print("between")
	}
	if !moved {
		d.ToInit(toInit)
	}
}

func pause(rts verbs.RCRTS) {
	sqd := must(rts.ToSQD(qpstate.RCRTSToSQD()))
	check(sqd.WaitPaused(ctx))
	rts.ToRTS(qpstate.RCRTSToRTS()) // want `ToSQD on line`
}

func resume(a, b verbs.RCRTS, sqe verbs.UDSQE) {
	sqd := must(a.ToSQD(qpstate.RCRTSToSQD()))
	must(sqd.ToRTS(qpstate.RCSQDToRTS()))
	must(a.ToSQD(qpstate.RCRTSToSQD()))

	helper.Take(must(b.ToSQD(qpstate.RCRTSToSQD())))
	must(b.ToSQD(qpstate.RCRTSToSQD()))

	for range 2 {
		must(sqe.ToRTS(qpstate.UDSQEToRTS()))
	}
}

func afterReset(init verbs.RCInit) {
	receives := init.RecvBatch()
	rts := must(init.Connect(peer))
	must(rts.ToReset())
	receives.Post()         // want `Post would fail with ErrStale: ToReset on line \d+ has succeeded; make a new batch`
	init.RecvBatch().Post() // want `a post of this RecvBatch would fail`
	rts.Batch().Post()      // want `a post of this Batch would fail`
	rts.Drain(ctx)          // want `Drain would fail`
	init.ToErr()            // want `ToErr would fail`
	rts.ToReset()           // want `ToReset would fail`
	rts.Close()
}

func afterDrain(rts verbs.RCRTS) {
	check(rts.Drain(ctx))
	rts.ToSQD(qpstate.RCRTSToSQD()) // want `call ToReset`
	rts.ToReset()
}

func resetInReset(reset verbs.RCReset) {
	must(reset.ToReset())
	check(reset.Drain(ctx))
	must(reset.ToInit(toInit))
}

func throughTheConnecter(conn *connecter.Conn, reset verbs.RCReset) {
	if _, err := conn.ConnectRC(ctx, reset, connecter.Options{}); err != nil {
		must(conn.ConnectRC(ctx, reset, connecter.Options{}))
	}
	reset.ToInit(toInit) // want `ConnectRC on line`
}

type session struct{ reset, spare verbs.RCReset }

func (s *session) inAField() error {
	if _, err := s.reset.ToInit(toInit); err != nil {
		return fmt.Errorf("init: %w", err)
	}
	must(s.spare.ToInit(toInit))
	return nil
}

func (s *session) inAFieldTwice() {
	must(s.reset.ToInit(toInit))
	s.reset.ToInit(toInit) // want `ErrStale`
}

func (s *session) fieldIsRenewed(renew func()) {
	init := must(s.reset.ToInit(toInit))
	s.reset = must(init.ToReset())
	must(s.reset.ToInit(toInit))
	renew()
	must(s.reset.ToInit(toInit))
}

func (s *session) fieldIsSwapped() {
	old := s.reset
	s.reset = s.spare
	must(old.ToInit(toInit))
	must(s.reset.ToInit(toInit))
}

func assignedInAClosure(reset verbs.RCReset, b verbs.QPBuilder) {
	renew := func() { reset = must(b.BuildRC()) }
	must(reset.ToInit(toInit))
	renew()
	must(reset.ToInit(toInit))
}

func errOf[T any](_ T, err error) error { return err }

func errorPassedOn(t *testing.T, reset verbs.RCReset) {
	require.NoError(t, errOf(reset.ToInit(toInit)))
	reset.ToInit(toInit) // want `ErrStale`
}

func errorTestedIndirectly(init verbs.RCInit) {
	for {
		rts, err := init.Connect(peer)
		helper.Take(rts)
		if errors.Join(err, helper.Try()) == nil {
			return
		}
	}
}

func refusalGivesAZeroHandle(t *testing.T, reset verbs.RCReset) {
	init, _ := reset.ToInit(toInit)
	require.Zero(t, init)
	reset.ToInit(toInit)
}

func otherWaysToCall[T any](reset *verbs.RCReset, wrapped struct{ verbs.RCReset }, all func(func(T) bool)) {
	move := wrapped.ToInit
	must(move(toInit))
	must(verbs.RCReset.ToErr(wrapped.RCReset))
	defer wrapped.ToReset()
	for range all {
		must(reset.ToInit(toInit))
		reset.ToInit(toInit) // want `ErrStale`
		must(reset.ToErr())
	}
}
