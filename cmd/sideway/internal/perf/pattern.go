package perf

import (
	"math/rand/v2"

	"github.com/pkg/errors"
)

// fill writes a round's bytes. None is zero, and each differs from that of the round
// before, so a byte that never arrived cannot pass for one that did.
func fill(p []byte, round int) {
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // never fails
	for i := range p {
		p[i] = p[i]&^3 | byte(round)
	}
}

// compare reads each byte once, since writes on UC may still be landing in got.
func compare(got, want []byte) error {
	for i, b := range got {
		if b != want[i] {
			return errors.Errorf("wrong data arrived: byte %d of %d is %#02x, not %#02x; suspect the device, its driver or the network", i, len(want), b, want[i])
		}
	}
	return nil
}
