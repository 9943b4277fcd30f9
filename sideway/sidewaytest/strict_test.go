package sidewaytest_test

import (
	"bytes"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway"
	"github.com/rdma/rdma/sideway/sidewaytest"
)

// strictPair is a pair on a software device, whichever device the suite runs on.
func strictPair(t testing.TB) (a, b *sidewaytest.End) {
	dev := sidewaytest.NewDevice(t, sidewaytest.Shape{Name: "strict"})
	return sidewaytest.PairOn(t, dev.Device, dev.Device, sideway.ConnectOptions{})
}

func post(t *testing.T, from *sidewaytest.End, add func(*sideway.RCBatch)) {
	batch := from.QP.Batch()
	add(batch)
	require.NoError(t, batch.Post())
}

func postRecv(t *testing.T, at *sidewaytest.End, into sideway.Buffer) {
	batch := at.QP.RecvBatch()
	batch.Recv(7, into)
	require.NoError(t, batch.Post())
}

func send(t *testing.T, from *sidewaytest.End, text string) {
	post(t, from, func(batch *sideway.RCBatch) { batch.Send(1, from.MR.Range(0, copy(from.MR.Bytes(), text))) })
}

func succeed(t *testing.T, end *sidewaytest.End, completions int) {
	t.Helper()
	for range completions {
		require.NoError(t, end.Next(t).Err())
	}
}

func requireNothingToPoll(t *testing.T, end *sidewaytest.End) {
	t.Helper()
	n, err := end.CQ.Poll(make([]sideway.Completion, 1))
	require.NoError(t, err)
	require.Zero(t, n)
}

func TestABufferChangedTooEarlyFailsTheTest(t *testing.T) {
	for name, c := range map[string]struct {
		kind    string
		mistake func(t *testing.T, a, b *sidewaytest.End)
	}{
		"write": {"write with id 1", func(t *testing.T, a, b *sidewaytest.End) {
			write(t, a, b, "first")
			a.MR.Bytes()[4]++
			succeed(t, a, 1)
		}},
		"never polled": {"write with id 1", func(t *testing.T, a, b *sidewaytest.End) {
			write(t, a, b, "first")
			a.MR.Bytes()[0]++
		}},
		"second of a list": {"write with id 1", func(t *testing.T, a, b *sidewaytest.End) {
			post(t, a, func(batch *sideway.RCBatch) {
				batch.Write(1, a.MR.Range(0, 8), b.MR.Remote()).Add(a.MR.Range(100, 500_000))
			})
			a.MR.Bytes()[300_000]++
			succeed(t, a, 1)
		}},
		"unsignaled": {"write with id 1", func(t *testing.T, a, b *sidewaytest.End) {
			post(t, a, func(batch *sideway.RCBatch) { batch.Write(1, a.MR.Range(0, 8), b.MR.Remote()).Unsignaled() })
			a.MR.Bytes()[0]++
			post(t, a, func(batch *sideway.RCBatch) { batch.Write(2, a.MR.Range(8, 8), b.MR.Remote()) })
			succeed(t, a, 1)
		}},
		"before the answer is polled": {"send with id 1", func(t *testing.T, a, b *sidewaytest.End) {
			postRecv(t, a, a.MR.Range(100, 8))
			postRecv(t, b, b.MR.Range(100, 8))
			send(t, a, "ping")
			send(t, b, "pong")
			a.MR.Bytes()[0]++
			succeed(t, a, 2)
		}},
		"receive": {"receive with id 7", func(t *testing.T, a, b *sidewaytest.End) {
			postRecv(t, b, b.MR.Range(0, 8))
			send(t, a, "hello")
			clear(b.MR.Bytes()[:8])
			succeed(t, b, 1)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			r := &recorder{TB: t}
			a, b := strictPair(r)
			c.mistake(t, a, b)
			r.end()
			require.Len(t, r.errors, 1)
			require.Contains(t, r.errors[0], "the buffer of the "+c.kind+" was changed before its completion was polled")
			require.Regexp(t, `it was posted at\n\t\S*_test.go:\d+: \S*sidewaytest_test\.(write|post|postRecv)\n`, r.errors[0])
		})
	}
}

func TestOpenIsStrictButThePlainDeviceIsNot(t *testing.T) {
	t.Setenv(sideway.DeviceEnv, sideway.SoftDevice)
	plain, err := sideway.Open("")
	require.NoError(t, err)
	defer plain.Close()
	r := &recorder{TB: t}
	a, b := sidewaytest.PairOn(r, sidewaytest.Open(r), plain, sideway.ConnectOptions{})
	write(t, b, a, "plain")
	b.MR.Bytes()[0]++
	succeed(t, b, 1)
	require.Empty(t, r.errors)

	write(t, a, b, "strict")
	a.MR.Bytes()[0]++
	succeed(t, a, 1)
	require.Len(t, r.errors, 1)
	r.end()
}

func TestWhatArrivesLooksWrongUntilItIsPolled(t *testing.T) {
	a, b := strictPair(t)
	const text = "the same as before"
	copy(b.MR.Bytes(), text)
	postRecv(t, b, b.MR.Range(0, 100))
	send(t, a, text)
	succeed(t, a, 1)
	for i := range len(text) {
		require.NotEqual(t, text[i], b.MR.Bytes()[i])
	}
	succeed(t, b, 1)
	require.Equal(t, text+"\x00", string(b.MR.Bytes()[:len(text)+1]))

	fetched := a.MR.Range(1000, len(text))
	post(t, a, func(batch *sideway.RCBatch) { batch.Read(2, fetched, b.MR.Remote()) })
	require.NotEqual(t, text, string(fetched.Bytes()))
	succeed(t, a, 1)
	require.Equal(t, text, string(fetched.Bytes()))
}

// Each of these fails by the device's report, or by its own assertion.
func TestRightProgramsPass(t *testing.T) {
	for name, program := range map[string]func(t *testing.T, a, b *sidewaytest.End){
		"inline data is free at once": func(t *testing.T, a, b *sidewaytest.End) {
			post(t, a, func(batch *sideway.RCBatch) { batch.Write(1, a.MR.Range(0, 8), b.MR.Remote()).Inline() })
			a.MR.Bytes()[0]++
			succeed(t, a, 1)
		},
		"a fence forwards what a read brought": func(t *testing.T, a, b *sidewaytest.End) {
			copy(b.MR.Bytes(), "relay")
			post(t, a, func(batch *sideway.RCBatch) {
				batch.Read(1, a.MR.Range(0, 5), b.MR.Remote())
				batch.Write(2, a.MR.Range(0, 5), b.MR.Remote().Range(100, 5)).Fence()
			})
			succeed(t, a, 2)
			require.Equal(t, "relay", string(b.MR.Bytes()[100:105]))
		},
		"one buffer sends and receives": func(t *testing.T, a, b *sidewaytest.End) {
			postRecv(t, a, a.MR.Range(0, 4))
			postRecv(t, b, b.MR.Range(100, 4))
			send(t, a, "ping")
			send(t, b, "pong")
			succeed(t, a, 2)
			require.Equal(t, "pong", string(a.MR.Bytes()[:4]))
		},
		"receives share a buffer": func(t *testing.T, a, b *sidewaytest.End) {
			for _, text := range []string{"one", "two"} {
				postRecv(t, b, b.MR.Range(0, 3))
				send(t, a, text)
				succeed(t, a, 1)
			}
			succeed(t, b, 2)
			require.Equal(t, "two", string(b.MR.Bytes()[:3]))
		},
		"the peer's write answers a write": func(t *testing.T, a, b *sidewaytest.End) {
			write(t, a, b, "ping")
			post(t, b, func(batch *sideway.RCBatch) { batch.Write(1, b.MR.Range(0, 4), a.MR.Remote().Range(100, 4)) })
			write(t, a, b, "next")
			succeed(t, a, 2)
		},
		"a drained QP has given its buffers back": func(t *testing.T, a, b *sidewaytest.End) {
			send(t, a, "no receive waits")
			require.NoError(t, a.QP.QP().Drain(t.Context()))
			clear(a.MR.Bytes()[:8])
			require.Equal(t, sideway.StatusFlushed, a.Next(t).Status())
		},
		"a closed MR has its message": func(t *testing.T, a, b *sidewaytest.End) {
			memory := make([]byte, 5)
			mr, err := b.PD.RegisterMR(memory, qpstate.LocalWrite)
			require.NoError(t, err)
			postRecv(t, b, mr.All())
			send(t, a, "hello")
			require.NoError(t, mr.Close())
			require.Equal(t, "hello", string(memory))
			succeed(t, b, 1)
		},
	} {
		t.Run(name, func(t *testing.T) {
			a, b := strictPair(t)
			program(t, a, b)
		})
	}
}

func TestAPollDoesNotSpoilAMessageThatIsLandingInTheSameBuffer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := newHosts(t)
		require.NoError(t, h.near.SetSpeed(1, 800))
		second := bytes.Repeat([]byte{2}, megabyte) // takes 10 ms
		copy(h.a.MR.Bytes()[100:], second)
		postRecv(t, h.b, h.b.MR.All())
		postRecv(t, h.b, h.b.MR.All())
		send(t, h.a, "first")
		post(t, h.a, func(batch *sideway.RCBatch) { batch.Send(2, h.a.MR.Range(100, megabyte)) })
		time.Sleep(5 * time.Millisecond)
		succeed(t, h.b, 2)
		require.True(t, bytes.Equal(second, h.b.MR.Bytes()[:megabyte]))
	})
}

func TestOnlyAPollFreesASlot(t *testing.T) {
	a, b := strictPair(t)
	for range a.QP.QP().Capacity().MaxSendWR {
		write(t, a, b, "")
	}
	batch := a.QP.Batch()
	batch.Write(1, a.MR.Range(0, 1), b.MR.Remote())
	require.ErrorIs(t, batch.Post(), sideway.ErrQueueFull)
	succeed(t, a, 1)
	write(t, a, b, "")
}

func TestClosingAQPDropsItsCompletions(t *testing.T) {
	a, b := strictPair(t)
	postRecv(t, b, b.MR.All())
	send(t, a, "unpolled")
	require.NoError(t, a.QP.Close())
	require.NoError(t, b.QP.Close())
	requireNothingToPoll(t, a)
	requireNothingToPoll(t, b)
}
