// Rxevm runs a command in a virtual machine that has a Soft-RoCE device, rxe0, or with
// -device siw0 a Soft-iWARP one.
//
//	rxevm ibv_devinfo
//	go test -exec "rxevm -kernel 6.1" ./...
//
// The command sees the host's files, and keeps its arguments, working folder,
// environment, streams and exit status. The machine has no network card, and
// needs neither root nor KVM. docs/rxevm.md is the manual.
//
// One executable plays both sides. On the host it describes the command as a job (this package), and
// runs QEMU (package vm). In the guest it is the init process (package guest), which sets up the device
// and runs the job. The two talk over a virtio serial port (package protocol).
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

func main() {
	serveIfGuest()
	status := protocol.StatusFailure
	opts, err := parseOptions(os.Args[1:])
	if errors.Is(err, flag.ErrHelp) {
		printUsage(os.Stdout)
		return
	}
	if err == nil {
		status, err = run(opts)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "rxevm:", err)
	}
	os.Exit(status)
}
