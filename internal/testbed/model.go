package testbed

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// OnModel reports whether the test runs under mlx5model.
func OnModel() bool { return os.Getenv("MLX5MODEL") != "" }

// InfiniBand reports whether the devices' ports are InfiniBand ones, which only the model has.
func InfiniBand() bool { return os.Getenv("MLX5MODEL") == "ib" }

func modelEnd(index int) End {
	return End{
		Device:    fmt.Sprintf("mlx5_%d", index),
		Interface: "lo",
		Addr:      netip.AddrFrom4([4]byte{127, 5, 0, byte(index + 1)}),
	}
}

// modelIndex returns the number in the name of one of the model's devices.
func modelIndex(device string) (index int, found bool) {
	_, err := fmt.Sscanf(device, "mlx5_%d", &index)
	return index, err == nil && OnModel()
}

// askModel gives the model one of the orders that cmd/mlx5model/model/operator.c lists.
func askModel[Answer any](t testing.TB, format string, args ...any) (answer Answer) {
	t.Helper()
	order := fmt.Sprintf(format, args...)
	conn, err := net.Dial("unixpacket", os.Getenv("MLX5MODEL_SOCKET")+".op")
	require.NoError(t, err)
	defer conn.Close()
	_, err = io.WriteString(conn, order)
	require.NoError(t, err)
	require.NoError(t, json.NewDecoder(conn).Decode(&answer), "the model refused %q; a link needs three devices", order)
	return answer
}

func modelResources(t testing.TB, device string) Counts {
	t.Helper()
	index, found := modelIndex(device)
	require.True(t, found, "the model has no device %s", device)
	return askModel[Counts](t, "resources %d", index)
}

// modelCable lies between the model's second and third devices. The model has only the one.
type modelCable struct {
	t             testing.TB
	droppedBefore int
}

func newModelLink(t testing.TB) *Link {
	t.Helper()
	cable := &modelCable{t: t}
	cable.droppedBefore = cable.Dropped()
	t.Cleanup(func() {
		cable.SetLoss(0)
		cable.Up()
	})
	return &Link{A: modelEnd(1), B: modelEnd(2), Cable: cable}
}

func (c *modelCable) SetLoss(percent float64) {
	askModel[bool](c.t, "loss 1 %f", percent/100)
	askModel[bool](c.t, "loss 2 %f", percent/100)
}

func (c *modelCable) Dropped() int {
	return askModel[int](c.t, "dropped 1") + askModel[int](c.t, "dropped 2") - c.droppedBefore
}

func (c *modelCable) Down() {
	askModel[bool](c.t, "down 1")
	askModel[bool](c.t, "down 2")
}

func (c *modelCable) Up() {
	askModel[bool](c.t, "up 1")
	askModel[bool](c.t, "up 2")
}
