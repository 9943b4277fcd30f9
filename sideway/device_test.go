package sideway_test

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/gid"
	"github.com/rdma/rdma/internal/testbed"
	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

func TestDeviceDescribesItself(t *testing.T) {
	if testbed.OnNIC() {
		t.Skip("a NIC's ports, MTU and tables depend on how it was set up")
	}
	dev := sidewaytest.Open(t)
	require.NotZero(t, dev.Info().GUID)
	require.EqualValues(t, 1, dev.Attributes().Ports)

	port := must(dev.QueryPort(1))
	require.Equal(t, sideway.PortActive, port.State)

	gids := must(dev.QueryGIDs(1))
	require.Equal(t, gids, must(dev.QueryAllGIDs()))
	for _, wrong := range []uint8{0, 2} {
		for _, err := range []error{errOf(dev.QueryPort(wrong)), errOf(dev.QueryGIDs(wrong)), errOf(dev.QueryPKeys(wrong)), errOf(dev.QueryCounters(wrong))} {
			requireRefused(t, err, "numbered 1 to 1")
		}
	}
	if onIWARP(dev) {
		require.Equal(t, sideway.Ethernet, port.LinkLayer)
		require.Len(t, gids, 1)
		require.Empty(t, must(dev.QueryPKeys(1)))
		return
	}

	best := must(gids.Select())
	require.True(t, gids[0].GID.IsLinkLocal())
	if testbed.InfiniBand() {
		require.Equal(t, []any{sideway.InfiniBand, mtu.MTU4096, gid.IB}, []any{port.LinkLayer, port.ActiveMTU, best.Type})
		require.NotZero(t, port.LID)
	} else {
		require.Equal(t, []any{sideway.Ethernet, mtu.MTU1024, gid.RoCEv2}, []any{port.LinkLayer, port.ActiveMTU, best.Type})
		require.True(t, best.GID.IsIPv4())
		require.True(t, best.Subnet.Contains(best.GID.Addr()))
	}
	require.Equal(t, sideway.PKey(0xffff), must(dev.QueryPKeys(1))[0])
}

// Many tests skip by these answers, so a wrong one would silence them instead of failing them.
func TestDeviceReportsTheTransportOfItsSetUp(t *testing.T) {
	if !testbed.InVM() && !testbed.OnModel() {
		t.Skip("only the virtual machine and the model know their transport without asking the device")
	}
	want := sideway.TransportRoCE
	switch {
	case testbed.IWARP():
		want = sideway.TransportIWARP
	case testbed.InfiniBand():
		want = sideway.TransportInfiniBand
	}
	require.Equal(t, want, sidewaytest.Open(t).Transport())
	for _, ability := range []sidewaytest.Ability{
		sidewaytest.UC, sidewaytest.UD, sidewaytest.Atomics, sidewaytest.Windows, sidewaytest.ImmediateData, sidewaytest.QPReuse,
	} {
		require.Equal(t, !testbed.IWARP(), sidewaytest.Has(t, ability), ability)
	}
}

func TestCountersRiseWithTraffic(t *testing.T) {
	a, b := setup{}.pair(t)
	if onIWARP(a.pd.Device()) && len(must(a.pd.Device().QueryCounters(1))) == 0 {
		t.Skip("this device has no counters")
	}
	total := func() (sum uint64) {
		for _, count := range must(a.pd.Device().QueryCounters(1)) {
			sum += count
		}
		return sum
	}
	before := total()
	exchange(t, a, b)
	require.Eventually(t, func() bool { return total() > before }, patience, tick)
}

func TestOpenTakesNamesAsPeopleTypeThem(t *testing.T) {
	name := sidewaytest.Open(t).Name()
	t.Setenv(sideway.DeviceEnv, " "+name+" ")
	for _, typed := range []string{"", " " + strings.ToUpper(name) + "\n"} {
		dev := must(sideway.Open(typed))
		require.Equal(t, name, dev.Name())
		require.NoError(t, dev.Close())
	}
	requireRefused(t, errOf(sideway.Open("mlx5_99")), `"mlx5_99"`, name)
}

func TestOpenNeverFallsBackToTheSoftwareDevice(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, "")
	dev, err := sideway.Open("")
	if err != nil {
		require.ErrorIs(t, err, sideway.ErrNoDevice)
		requireWords(t, err, "SIDEWAY_DEVICE=soft0")
		return
	}
	defer dev.Close()
	require.Contains(t, must(sideway.Devices()), dev.Info())
}

func TestRawPointersExistOnRealDevicesOnly(t *testing.T) {
	a, _ := setup{}.pair(t)
	for _, err := range []error{errOf(a.pd.Device().Raw()), errOf(a.pd.Raw()), errOf(a.mr.Raw()), errOf(a.sendCQ.Raw()), errOf(a.qp.Raw())} {
		if a.pd.Device().Name() == sideway.SoftDevice {
			require.ErrorIs(t, err, errors.ErrUnsupported)
		} else {
			require.NoError(t, err)
		}
	}
}

func TestBuilderKeepsItsFirstErrorsUntilBuild(t *testing.T) {
	dev, other := sidewaytest.Open(t), sidewaytest.Open(t)
	pd, cq := must(dev.AllocPD()), must(dev.CQBuilder().Build())
	good := pd.QPBuilder().SendCQ(cq).RecvCQ(cq)
	bad := good.MaxSendWR(0).MaxRecvSGE(-1).MaxSendWR(8)
	left, right := bad.SendCQ(nil), bad.MaxInlineData(-5)

	requireRefused(t, errOf(left.Build()), "MaxSendWR is 0", "MaxRecvSGE is -1", "SendCQ is nil")
	require.NotContains(t, errOf(right.Build()).Error(), "SendCQ", "copies do not share their errors")
	require.NoError(t, errOf(good.Build()))

	for words, err := range map[string]error{
		"SendCQ is missing; RecvCQ is missing": errOf(pd.QPBuilder().Build()),
		"RecvCQ was made on another Device":    errOf(good.RecvCQ(must(other.CQBuilder().Build())).Build()),
		"SRQ was made on another Device":       errOf(good.SRQ(must(must(other.AllocPD()).SRQBuilder().Build())).Build()),
		"Channel was made on another Device":   errOf(dev.CQBuilder().Channel(must(other.CreateCompletionChannel())).Build()),
		"SRQ is nil":                           errOf(good.SRQ(nil).Build()),
		"Channel is nil":                       errOf(dev.CQBuilder().Channel(nil).Build()),
		"only RC and UD":                       errOf(good.SRQ(must(pd.SRQBuilder().Build())).BuildUC()),
		"BuildRC was called":                   errOf(good.Transport(qpstate.UD).BuildRC()),
		"a few hundred bytes":                  errOf(good.MaxInlineData(1 << 30).Build()),
		"Entries is 0":                         errOf(dev.CQBuilder().Entries(0).Entries(8).Build()),
		"CompletionVector is -1":               errOf(dev.CQBuilder().CompletionVector(-1).Build()),
		"MaxWR is -3":                          errOf(pd.SRQBuilder().MaxWR(-3).Build()),
		"the size is 0":                        errOf(pd.RegisterMR(nil, 0)),
		"the size is -1":                       errOf(pd.AllocMR(-1, 0)),
		"the address is nil":                   errOf(pd.RegisterUncheckedMR(nil, 8, 0)),
		"does not apply to an MR":              errOf(pd.AllocMR(8, 1<<10)),
		"not a file descriptor":                errOf(pd.RegisterUncheckedDMABuf(sideway.DMABuf{FD: -1, Len: 8}, 0)),
		"has length 0":                         errOf(cq.Poll(nil)),
		"not only a capacity":                  errOf(cq.Wait(t.Context(), make([]sideway.Completion, 0, 8))),
	} {
		requireRefused(t, err, words)
	}
	require.Error(t, errOf(pd.AllocMR(int(^uint(0)>>1), 0)))
}

func TestZeroValuesGetAnErrorAndNoPanic(t *testing.T) {
	var (
		reset sideway.RCReset
		rts   sideway.UDRTS
		sends sideway.RCBatch
	)
	sends.Send(1, sideway.Buffer{}).Add(sideway.Buffer{}).Inline()
	fromZero, recvs := rts.Batch(), rts.RecvBatch()
	fromZero.Send(1, sideway.Buffer{}, sideway.Destination{})
	recvs.Recv(1, sideway.Buffer{}).Add(sideway.Buffer{})
	sideway.Request{}.Imm(1).Add(sideway.Buffer{}).Unsignaled()
	require.Zero(t, reset.Num())
	require.Zero(t, reset.Capacity())
	require.NoError(t, reset.Close())
	for i, err := range []error{
		errOf(reset.ToInit(rcToInit)), errOf(reset.ToErr()), errOf(reset.ToReset()), errOf(reset.Query()), errOf(reset.QueryState()),
		errOf(reset.Address()), reset.Drain(t.Context()), reset.QP().Modify(to(qpstate.Init)), errOf(sideway.As[sideway.RCRTS](nil)),
		errOf(rts.ReplyTo(sideway.Datagram{})), sideway.ConnectPair(nil, nil, sideway.ConnectOptions{}),
		sends.Post(), fromZero.Post(), recvs.Post(), errOf(sends.PostAndPoll(make([]sideway.Completion, 1))),
		errOf(sideway.QPBuilder{}.BuildRC()), errOf(sideway.CQBuilder{}.Build()), errOf(sideway.SRQBuilder{}.Build()),
		errOf(new(sideway.PD).AllocMR(8, 0)), errOf(new(sideway.Device).AllocPD()), errOf(new(sideway.QP).Query()),
	} {
		var refused *sideway.RefusedError
		require.ErrorAs(t, err, &refused, "call %d", i)
	}
}

func TestControlCallsRefuseWhatWasNeverMade(t *testing.T) {
	dataPath := regexp.MustCompile(`^(Poll|Wait)(Timestamps)?$`)
	for _, pointer := range []any{
		new(sideway.Device), new(sideway.PD), new(sideway.MR), new(sideway.MW), new(sideway.AH),
		new(sideway.CompletionChannel), new(sideway.CQ), new(sideway.SRQ), new(sideway.QP),
	} {
		for _, unmade := range []reflect.Value{reflect.ValueOf(pointer), reflect.Zero(reflect.TypeOf(pointer))} {
			for method, call := range unmade.Methods() {
				results := call.Type().NumOut()
				if results == 0 || call.Type().Out(results-1) != reflect.TypeFor[error]() || dataPath.MatchString(method.Name) {
					continue
				}
				var args []reflect.Value
				for in := range call.Type().Ins() {
					args = append(args, reflect.Zero(in))
				}
				err, _ := call.Call(args)[results-1].Interface().(error)
				if method.Name == "Close" {
					require.NoError(t, err, "%T", pointer)
				} else {
					require.ErrorAs(t, err, new(*sideway.RefusedError), "%T.%s", pointer, method.Name)
				}
			}
		}
	}
}

func TestControlErrorsShowTheirStackOnRequest(t *testing.T) {
	_, err := sidewaytest.Open(t).CQBuilder().Entries(0).Build()
	require.Contains(t, fmt.Sprintf("%+v", err), "TestControlErrorsShowTheirStackOnRequest")
}
