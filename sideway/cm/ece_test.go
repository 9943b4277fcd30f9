package cm_test

import (
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/cm"
	"github.com/rdma/rdma/sideway/internal/bridge"
	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// eceQP gives a software QP the ECE of libmlx5, where options that were asked for are granted at
// the next modify, as far as the device has them.
type eceQP struct {
	driver.QP
	supported driver.ECE
	asked     *driver.ECE
	askedIn   qpstate.State
}

func (q *eceQP) SetECE(ece driver.ECE) (err error) {
	q.asked = &ece
	q.askedIn, err = q.QueryState()
	return err
}

func (q *eceQP) QueryECE() (driver.ECE, error) {
	state, err := q.QueryState()
	granted := q.supported
	switch {
	case q.asked == nil:
	case state == q.askedIn:
		granted.Options = 0
	default:
		granted.Options &= q.asked.Options
	}
	return granted, err
}

// giveECE makes the QPs of some devices eceQPs, and returns the way to them.
func giveECE(t *testing.T, supported map[*sideway.Device]driver.ECE) (of func(*sideway.QP) *eceQP) {
	var qps sync.Map
	plain := bridge.UseQP
	t.Cleanup(func() { bridge.UseQP = plain })
	bridge.UseQP = func(qp bridge.QP, f func(driver.QP) error) error {
		return plain(qp, func(drv driver.QP) error {
			q, _ := qps.LoadOrStore(qp, &eceQP{QP: drv, supported: supported[qp.(*sideway.QP).PD().Device()]})
			return f(q.(*eceQP))
		})
	}
	return func(qp *sideway.QP) *eceQP {
		q, found := qps.Load(qp)
		require.True(t, found, "the QP's options were never looked at")
		return q.(*eceQP)
	}
}

func TestECESettlesOnTheOptionsThatBothDevicesHave(t *testing.T) {
	needsInfiniBandCM(t)
	sidewaytest.Needs(t, sidewaytest.QPQuery)
	const vendor = 0x15b3
	for name, c := range map[string]struct {
		near, far driver.ECE
		want      uint32
	}{
		"one vendor":         {driver.ECE{VendorID: vendor, Options: 0b0111}, driver.ECE{VendorID: vendor, Options: 0b1101}, 0b0101},
		"two vendors":        {driver.ECE{VendorID: vendor, Options: 7}, driver.ECE{VendorID: 0x8086, Options: 7}, 0},
		"a dialer without":   {driver.ECE{}, driver.ECE{VendorID: vendor, Options: 7}, 0},
		"a listener without": {driver.ECE{VendorID: vendor, Options: 7}, driver.ECE{}, 0},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
			of := giveECE(t, map[*sideway.Device]driver.ECE{f.near.Device: c.near, f.far.Device: c.far})
			client, server := f.connect(t)
			assert.Equal(t, cm.ECE(c.near), server.Peer().ECE)
			assert.Equal(t, c.want, must(of(client.QP()).QueryECE()).Options)
			assert.Equal(t, c.want, must(of(server.QP()).QueryECE()).Options)
			if c.want != 0 {
				assert.Equal(t, qpstate.Init, of(client.QP()).askedIn, "options apply at the move to RTR")
			}
		})
	}
}

// On a NIC each modify is a command to the firmware.
func TestConnectionTakesThreeModifiesAndItsEndOne(t *testing.T) {
	needsInfiniBandCM(t)
	f := newFabric(t, sidewaytest.Shape{}, sidewaytest.Shape{})
	modifies := func() []int { return []int{f.near.Calls(sidewaytest.ModifyQP), f.far.Calls(sidewaytest.ModifyQP)} }
	client, server := f.connect(t)
	require.Equal(t, []int{3, 3}, modifies())

	require.NoError(t, client.Close()) // destroying a QP needs no move to ERR
	require.ErrorIs(t, awaitEnd(t, server), cm.ErrDisconnected)
	require.NoError(t, server.Disconnect())
	require.NoError(t, server.Close())
	require.Equal(t, []int{3, 4}, modifies())
}
