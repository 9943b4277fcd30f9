package compare

import (
	"bufio"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rdma/rdma/sideway/internal/engine/enginetest"
)

// childEnv makes the test binary a helper: "hog", or a transport's name and an address to serve on.
const childEnv = "COMPARE_CHILD"

var hogs = flag.String("hogs", "", `run beside "goroutines" or "processes" that use all the CPU`)

func TestMain(m *testing.M) {
	role, address, _ := strings.Cut(os.Getenv(childEnv), " ")
	switch role {
	case "":
		enginetest.Main(m)
		return
	case "hog":
		go spin(new(atomic.Bool))
		fmt.Println()
	default:
		flag.Parse()
		startHogGoroutines()
		l := transports[slices.IndexFunc(transports, func(t transport) bool { return t.name == role })].listen(address)
		go serve(l)
		fmt.Println(l.address)
	}
	must(io.Copy(io.Discard, os.Stdin)) // until the parent is gone
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// startChild returns the first line that the helper prints.
func startChild(b *testing.B, role string) string {
	cmd := exec.Command(os.Args[0], "-hogs="+*hogs, fmt.Sprint("-buffer=", *buffer))
	cmd.Env = append(os.Environ(), childEnv+"="+role)
	cmd.Stderr = os.Stderr
	input, output := must(cmd.StdinPipe()), must(cmd.StdoutPipe())
	check(cmd.Start())
	b.Cleanup(func() {
		check(input.Close())
		check(cmd.Wait())
	})
	return strings.TrimSpace(must(bufio.NewReader(output).ReadString('\n')))
}

func spin(stop *atomic.Bool) {
	for !stop.Load() {
	}
}

func startHogGoroutines() (stop func()) {
	var stopped atomic.Bool
	if *hogs == "goroutines" {
		for range runtime.GOMAXPROCS(0) {
			go spin(&stopped)
		}
	}
	return func() { stopped.Store(true) }
}

func startHogs(b *testing.B) {
	b.Cleanup(startHogGoroutines())
	if *hogs == "processes" {
		for range runtime.NumCPU() {
			startChild(b, "hog")
		}
	}
}

func startServer(b *testing.B, t transport, processes int) (address string) {
	if processes == 2 {
		return startChild(b, t.name+" "+enginetest.Address(b))
	}
	l := t.listen(enginetest.Address(b))
	var serving sync.WaitGroup
	serving.Go(func() { serve(l) })
	b.Cleanup(func() {
		check(l.Close())
		serving.Wait()
	})
	return l.address
}

func serve(l listener) {
	var conns sync.WaitGroup
	defer conns.Wait()
	for {
		c, err := l.accept()
		if err != nil {
			return
		}
		conns.Go(func() {
			defer c.Close()
			_ = answer(c) // the client sees a failure
		})
	}
}

// answer reads a size and a count, and from then on sends one message for each count that it receives.
func answer(c conn) error {
	var order [8]byte
	if err := c.recv(order[:]); err != nil {
		return err
	}
	p, count := make([]byte, binary.BigEndian.Uint32(order[:])), binary.BigEndian.Uint32(order[4:])
	for err := c.send(order[:]); err == nil; err = c.send(p) {
		for range count {
			if err := c.recv(p); err != nil {
				return err
			}
		}
	}
	return nil
}

// connect returns a connection whose server is in answer's loop.
func connect(b *testing.B, t transport, address string, size, count int) conn {
	c := must(t.dial(address))
	b.Cleanup(func() { check(c.Close()) })
	order := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, uint32(size)), uint32(count))
	check(c.send(order))
	check(c.recv(order))
	return c
}
