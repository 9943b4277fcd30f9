package sideway

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/rdma/rdma/sideway/internal/driver"
	"github.com/rdma/rdma/sideway/internal/driver/mlx5"
)

// This file chooses the data path of a queue, and hands the rings of a direct one to package
// mlx5. The CQ decides the path: once we have taken over its ring, libmlx5 can no longer poll or
// clean it, so every queue that completes there must be direct too.

// DirectEnv names the environment variable that turns the direct path on. With 1, every queue
// that can have that path gets it; with 0 or nothing, only those whose builders ask for it.
const DirectEnv = "SIDEWAY_DIRECT"

// DataPath is the way that posts and polls take to a device. The API, the checks and the
// errors are the same on all.
type DataPath uint8

const (
	// ProviderPath goes through libibverbs and the device's provider, with a call into C for each batch.
	ProviderPath DataPath = iota
	// DirectPath writes and reads the rings of an mlx5 device straight from Go. It is faster,
	// and is off by default because it has run on no NIC yet; `sideway doctor` tries it on yours.
	// The queues' Raw pointers then serve only control calls, and cannot post, poll, arm or resize.
	DirectPath
	// SoftwarePath is that of the software device.
	SoftwarePath
)

func (p DataPath) String() string {
	return nameOf(p, map[DataPath]string{ProviderPath: "the provider's path", DirectPath: "the direct path", SoftwarePath: "the software path"})
}

func (d *Device) dataPath(direct bool) DataPath {
	switch {
	case direct:
		return DirectPath
	case d.drv.Raw() == nil:
		return SoftwarePath
	}
	return ProviderPath
}

// DataPath returns the path of the CQ's polls.
func (cq *CQ) DataPath() DataPath { return cq.dev.dataPath(cq.direct) }

// DataPath returns the path of the QP's sends, which is that of its send CQ. Its receives take
// the path of its receive CQ.
func (qp *QP) DataPath() DataPath { return qp.sendCQ.DataPath() }

// DataPath returns the path of the SRQ's receives.
func (s *SRQ) DataPath() DataPath { return s.PD().dev.dataPath(s.ring != nil) }

// directChoice is what a builder was told about the direct path.
type directChoice uint8

const (
	directByEnv directChoice = iota
	directOn
	directOff
)

func chooseDirect(on bool) directChoice {
	if on {
		return directOn
	}
	return directOff
}

// resolve reports whether a new queue on a device is to be direct.
func (c directChoice) resolve(dev *Device) (bool, error) {
	switch c {
	case directOff:
		return false, nil
	case directOn:
		if err := dev.checkDirect(); err != nil {
			return false, noDirectPath(dev, err)
		}
		return true, nil
	}
	text := strings.TrimSpace(os.Getenv(DirectEnv))
	if text == "" {
		return false, nil
	}
	on, err := strconv.ParseBool(strings.ToLower(text))
	if err != nil {
		return false, fmt.Errorf("$%s is %q; set it to 1 or 0, or unset it", DirectEnv, text)
	}
	return on && dev.checkDirect() == nil, nil
}

func (d *Device) checkDirect() error {
	source, ok := d.drv.(mlx5.Device)
	if ok {
		return source.CheckDirect()
	}
	return errors.New("it is a software device, and only mlx5 devices (ConnectX-4 and later) have such rings")
}

func noDirectPath(dev *Device, reason error) error {
	return fmt.Errorf("%w: %s cannot have the direct path: %w", errors.ErrUnsupported, dev.Name(), reason)
}

func (cq *CQ) takeOverRing() error {
	if err := cq.rings.TakeOver(cq.drv.(mlx5.CQSource)); err != nil {
		return err
	}
	cq.direct = true
	cq.poller = &cq.rings
	return nil
}

func (s *SRQ) takeOverRing() error {
	layout, err := s.drv.(mlx5.SRQSource).Ring()
	if err != nil {
		return err
	}
	s.ring = mlx5.NewSRQ(layout)
	s.queue.receiver = s.ring
	return nil
}

// takeOverRings puts each queue of a new QP on the direct path, if its CQ is.
func (qp *QP) takeOverRings() error {
	if !qp.sendCQ.direct && !qp.recvCQ.direct {
		return nil
	}
	var shared *mlx5.SRQ
	if qp.srq != nil {
		shared = qp.srq.ring
	}
	layout, err := qp.drv.(mlx5.QPSource).Rings()
	if err == nil {
		qp.rings, err = mlx5.NewQP(layout, qp.num, qp.transport, qp.capacity, shared)
	}
	if err != nil {
		return fmt.Errorf("%w; give the QP CQs that are built with Direct(false)", noDirectPath(qp.pd.dev, err))
	}
	if qp.sendCQ.direct {
		qp.send.sender = &qp.rings.Send
	}
	if qp.recvCQ.direct {
		qp.recv.receiver = &qp.rings.Recv
	}
	return nil
}

// onDirectCQs calls f for each of the QP's direct CQs, under its lock.
func (qp *QP) onDirectCQs(f func(*mlx5.CQ, *mlx5.QP)) {
	for _, cq := range [...]*CQ{qp.sendCQ, qp.recvCQ} {
		if cq.direct {
			cq.mu.Lock()
			f(&cq.rings, qp.rings)
			cq.mu.Unlock()
		}
	}
}

func (qp *QP) joinDirectCQs()  { qp.onDirectCQs((*mlx5.CQ).Add) }
func (qp *QP) leaveDirectCQs() { qp.onDirectCQs((*mlx5.CQ).Remove) }

// purgeRings does what libmlx5 does for its own queues at a RESET or Close: it drops the
// completions that were not polled. The caller has locked the queues.
func (qp *QP) purgeRings() {
	if qp.rings != nil {
		qp.onDirectCQs((*mlx5.CQ).Purge)
		qp.rings.Reset()
	}
}

// addressVectorOf returns the address of an AH's mlx5_wqe_av, which the direct path copies into each
// datagram. It is 0 on other devices.
func addressVectorOf(drv driver.AH) uintptr {
	source, ok := drv.(mlx5.AHSource)
	if ok {
		return source.AddressVector()
	}
	return 0
}
