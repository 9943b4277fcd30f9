package pingpong

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/rdma/rdma/sideway"
)

const (
	recvID = 1 + iota
	sendID
)

// Game is one side of a ping-pong: the client sends a message, and the server sends it back.
type Game struct {
	// Out is the message to send, and In the buffer of every receive.
	Out, In sideway.Buffer
	// Timestamps says that the CQ has them, and that Play is to report them.
	Timestamps bool

	opts     *Options
	cq       *sideway.CQ
	receives *sideway.RecvBatch
	posted   int  // receives that have not completed
	inline   bool // Out fits in a request
	gaps     gaps
}

// NewGame allocates the message, with header bytes before it for a receive, and posts the first receives.
func (o *Options) NewGame(qp *sideway.QP, header int, access sideway.Access) (*Game, error) {
	slot := header + o.Size
	mr, err := qp.PD().AllocMR(max(2*slot, 1), access)
	if err != nil {
		return nil, err
	}
	g := &Game{opts: o, cq: qp.RecvCQ(), receives: qp.RecvBatch(), inline: o.Size <= qp.Capacity().MaxInlineData}
	g.In = mr.Range(0, slot)
	g.Out = mr.Range(header, o.Size) // the server sends from where it received
	if o.isClient() {
		g.Out = mr.Range(slot, o.Size)
		copy(g.Out.Bytes(), o.message())
	}
	return g, g.refill()
}

// message is what the C client sends: a filler, and with --chk a zero at the start of each page.
func (o *Options) message() []byte {
	message := bytes.Repeat([]byte{0x7b}, o.Size)
	if o.Check {
		for page := range slices.Chunk(message, os.Getpagesize()) {
			page[0] = 0
		}
	}
	return message
}

// refill posts receives until --rx-depth of them are posted.
func (g *Game) refill() error {
	for ; g.posted < g.opts.RecvDepth; g.posted++ {
		g.receives.Recv(recvID, g.In)
	}
	return g.receives.Post()
}

// Play bounces the message and prints the result. send adds Out to a batch under the given id,
// and post posts that batch.
func (g *Game) Play(ctx context.Context, send func(id uint64) sideway.Request, post func() error) error {
	var (
		done           [2]sideway.Completion
		stamps         [2]sideway.Ticks
		started        int // sends posted
		sent, received int // requests completed
		lead           int // how many sends this side may be ahead of its receives
	)
	if g.opts.isClient() {
		lead = 1
	}
	start := time.Now()
	rounds := g.opts.Iterations
	for sent < rounds || received < rounds {
		if started == sent && started < min(received+lead, rounds) {
			request := send(sendID)
			if g.inline {
				request.Inline()
			}
			if err := post(); err != nil {
				return err
			}
			started++
		}
		n, err := g.next(ctx, done[:], stamps[:])
		if err != nil {
			return err
		}
		for i := range done[:n] {
			if err := done[i].Err(); err != nil {
				return err
			}
			if done[i].ID == sendID {
				sent++
				continue
			}
			received++
			if err := g.arrived(&done[i], stamps[i]); err != nil {
				return err
			}
		}
	}
	g.report(time.Since(start))
	if g.opts.Check {
		return g.check()
	}
	return nil
}

// next takes completions. With --events it waits for one; otherwise it may return none.
func (g *Game) next(ctx context.Context, done []sideway.Completion, stamps []sideway.Ticks) (n int, err error) {
	switch {
	case g.opts.Events && g.Timestamps:
		return g.cq.WaitTimestamps(ctx, done, stamps)
	case g.opts.Events:
		return g.cq.Wait(ctx, done)
	case g.Timestamps:
		n, err = g.cq.PollTimestamps(done, stamps)
	default:
		n, err = g.cq.Poll(done)
	}
	if n == 0 {
		runtime.Gosched() // the software device has goroutines of its own
	}
	return n, err
}

// arrived accounts for a completed receive.
func (g *Game) arrived(c *sideway.Completion, stamp sideway.Ticks) error {
	if g.opts.Check && c.Len() != g.In.Len() {
		return fmt.Errorf("a message is %d bytes short; give both sides the same --size", g.In.Len()-c.Len())
	}
	g.gaps.add(stamp)
	g.posted--
	if g.posted <= 1 {
		return g.refill()
	}
	return nil
}

func (g *Game) report(elapsed time.Duration) {
	rounds := g.opts.Iterations
	seconds := elapsed.Seconds()
	total := 2 * int64(g.opts.Size) * int64(rounds)
	fmt.Printf("%d bytes in %.2f seconds = %.2f Mbit/sec\n", total, seconds, float64(total)*8/1e6/seconds)
	fmt.Printf("%d iters in %.2f seconds = %.2f usec/iter\n", rounds, seconds, seconds*1e6/float64(rounds))
	if g.Timestamps {
		fmt.Print(g.gaps)
	}
}

// check compares every byte of the last message.
func (g *Game) check() (err error) {
	got := g.In.Bytes()[g.In.Len()-g.opts.Size:]
	want := g.opts.message()
	size := os.Getpagesize()
	for start := 0; start < len(want); start += size {
		end := min(start+size, len(want))
		if !bytes.Equal(got[start:end], want[start:end]) {
			fmt.Printf("invalid data in page %d\n", start/size)
			err = errors.New("the data is not what a client with --chk sends; does the client have that flag?")
		}
	}
	return err
}

// gaps sums up the times between receives, by the device's clock.
type gaps struct {
	seen                           int
	first, last, shortest, longest sideway.Ticks
}

func (g *gaps) add(stamp sideway.Ticks) {
	if g.seen == 0 {
		g.first = stamp
		g.shortest = math.MaxUint64
	} else {
		g.shortest = min(g.shortest, stamp-g.last)
		g.longest = max(g.longest, stamp-g.last)
	}
	g.last = stamp
	g.seen++
}

func (g gaps) String() string {
	if g.seen < 2 {
		return ""
	}
	return fmt.Sprintf("Max receive completion clock cycles = %d\nMin receive completion clock cycles = %d\n"+
		"Average receive completion clock cycles = %f\n", g.longest, g.shortest, float64(g.last-g.first)/float64(g.seen-1))
}
