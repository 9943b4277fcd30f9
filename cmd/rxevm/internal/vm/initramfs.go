//go:build linux

package vm

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"

	"github.com/pkg/errors"
	"golang.org/x/sys/unix"

	"github.com/rdma/rdma/cmd/rxevm/internal/protocol"
)

// archive builds a cpio archive in the "newc" format that the kernel unpacks.
type archive struct{ bytes.Buffer }

func (a *archive) add(name string, mode uint32, data []byte) {
	a.WriteString("070701")
	// Inode, mode, user, group, links, time, size, four device numbers, name size, checksum.
	for _, field := range []int{0, int(mode), 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0} {
		fmt.Fprintf(a, "%08x", field)
	}
	for _, part := range [][]byte{[]byte(name + "\x00"), data} {
		a.Write(part)
		a.Write(make([]byte, -a.Len()&3)) // padding to a multiple of 4
	}
}

// initramfs packs the init program and the modules of the kernel in kernelDir.
func initramfs(kernelDir string, program []byte) ([]byte, error) {
	file, err := elf.NewFile(bytes.NewReader(program))
	if err != nil || file.Section(".interp") != nil {
		return nil, errors.New("rxevm must be statically linked; build it with CGO_ENABLED=0 and without -race or -buildmode")
	}
	var a archive
	a.add("init", unix.S_IFREG|0o755, program)
	a.add(protocol.ModuleDir, unix.S_IFDIR|0o755, nil)
	entries, err := os.ReadDir(filepath.Join(kernelDir, protocol.ModuleDir))
	if err != nil {
		return nil, errors.WithStack(err)
	}
	for _, entry := range entries {
		name := filepath.Join(protocol.ModuleDir, entry.Name())
		image, err := os.ReadFile(filepath.Join(kernelDir, name))
		if err != nil {
			return nil, errors.WithStack(err)
		}
		a.add(name, unix.S_IFREG|0o644, image)
	}
	a.add("TRAILER!!!", 0, nil)
	return a.Bytes(), nil
}
