//go:build linux

package vm

import (
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/pkg/errors"
)

const (
	memoryFile    = "memory"
	stateFile     = "state"
	initramfsFile = "initramfs"

	bootLimit      = 5 * time.Minute
	snapshotMaxAge = 24 * time.Hour
)

// snapshot is a booted machine on disk. Its memory is a sparse file that each run maps copy-on-write, so
// resuming reads very little, and concurrent runs share pages.
type snapshot struct {
	dir      string
	hardware []string
	cfg      Config
}

// loadSnapshot finds the snapshot for cfg, and first makes whatever the cache lacks.
func loadSnapshot(cfg Config) (*snapshot, error) {
	kernelDir := filepath.Join(cfg.CacheDir, "kernels", cfg.Kernel+"-"+digest(modulesFor(cfg.Device)...))
	needs := slices.Concat(neededToRun, []string{providerOf[cfg.Device]})
	if !touch(kernelDir) {
		needs = slices.Concat(needs, neededToFetch, neededToBuild[cfg.Device])
	}
	if err := checkInstalled(needs...); err != nil {
		return nil, err
	}
	if err := cached(kernelDir, func(dir string) error { return fetchKernel(dir, cfg.Kernel, cfg.Device) }); err != nil {
		return nil, err
	}
	program, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		return nil, errors.WithStack(err)
	}

	cpu := hostCPU()
	s := &snapshot{hardware: hardware(cfg, kernelDir, cpu), cfg: cfg}
	inputs := append([]string{cpu, fmt.Sprint(sha256.Sum256(program))}, s.hardware...)
	qemu, _ := findProgram(qemuProgram)
	for _, path := range []string{qemu, filepath.Join(kernelDir, kernelFile)} {
		info, err := os.Stat(path)
		if err != nil {
			return nil, errors.WithStack(err)
		}
		inputs = append(inputs, fmt.Sprint(info.Size(), info.ModTime().Unix()))
	}
	s.dir = filepath.Join(cfg.CacheDir, "snapshots", cfg.Kernel+"-"+digest(inputs...))
	return s, cached(s.dir, func(dir string) error {
		prune(filepath.Dir(dir), snapshotMaxAge)
		image, err := initramfs(kernelDir, program)
		if err != nil {
			return err
		}
		return errors.Wrapf(s.create(dir, image), "boot kernel %s", cfg.Kernel)
	})
}

// start runs QEMU on the memory file in dir, which it writes to if share is "on".
func (s *snapshot) start(dir, share string, args ...string) (*machine, error) {
	memory := fmt.Sprintf("memory-backend-file,id=ram,size=%dM,mem-path=%s,share=%s", s.cfg.MemoryMiB, memoryFile, share)
	return startMachine(dir, slices.Concat(s.hardware, []string{"-object", memory}, args), s.cfg.Console)
}

// create boots a machine with the initramfs image, and saves it in dir.
func (s *snapshot) create(dir string, image []byte) error {
	if err := os.WriteFile(filepath.Join(dir, initramfsFile), image, 0o600); err != nil {
		return errors.WithStack(err)
	}
	state, err := os.Create(filepath.Join(dir, stateFile))
	if err != nil {
		return errors.WithStack(err)
	}
	defer state.Close()
	m, err := s.start(dir, "on", "-initrd", initramfsFile)
	if err != nil {
		return err
	}
	limit := time.AfterFunc(bootLimit, m.kill)
	err = m.save(state)
	if !limit.Stop() {
		err = errors.Errorf("the guest was not ready after %v", bootLimit)
	}
	if err := m.stop(err); err != nil {
		return err
	}
	return errors.WithStack(os.Remove(filepath.Join(dir, initramfsFile)))
}

// save waits for the guest to boot, and writes all but its memory to state.
func (m *machine) save(state *os.File) error {
	if _, err := io.ReadFull(m.port, make([]byte, 1)); err != nil {
		return errors.New("the guest stopped")
	}
	if err := m.migrate("migrate", state); err != nil {
		return err
	}
	for {
		status, err := m.qmp("query-migrate", "{}")
		switch {
		case err != nil || status == "completed":
			return err
		case status == "failed":
			return errors.New("QEMU could not save the machine; is the disk full?")
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// resume starts a machine where the snapshot left off.
func (s *snapshot) resume() (*machine, error) {
	state, err := os.Open(filepath.Join(s.dir, stateFile))
	if err != nil {
		return nil, errors.Wrapf(err, "remove the damaged snapshot %s", s.dir)
	}
	defer state.Close()
	m, err := s.start(s.dir, "off", "-incoming", "defer")
	if err != nil {
		return nil, err
	}
	limit := time.AfterFunc(bootLimit, m.kill)
	defer limit.Stop()
	err = m.migrate("migrate-incoming", state)
	status := ""
	for err == nil && status != "running" {
		status, err = m.qmp("query-status", "{}")
		time.Sleep(time.Millisecond)
	}
	if err != nil {
		return nil, m.stop(errors.Wrapf(err, "resume the snapshot (if it is damaged, remove %s)", s.dir))
	}
	return m, nil
}

// migrate starts moving the state of the devices to or from a file.
func (m *machine) migrate(command string, state *os.File) error {
	if _, err := m.qmp("qmp_capabilities", "{}"); err != nil {
		return err
	}
	if _, err := m.qmp("migrate-set-capabilities", `{"capabilities":[{"capability":"x-ignore-shared","state":true}]}`); err != nil {
		return err
	}
	if _, err := m.qmp("getfd", `{"fdname":"state"}`, int(state.Fd())); err != nil {
		return err
	}
	_, err := m.qmp(command, `{"uri":"fd:state"}`)
	return err
}
