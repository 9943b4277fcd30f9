package perf

import (
	"math/rand/v2"

	"github.com/pkg/errors"
)

// fill writes the test pattern of round 1 or 2. The low two bits of each byte hold the round, so a byte that
// never arrived, and is zero or left from the round before, cannot pass for one that did.
func fill(p []byte, round int) {
	_, _ = rand.NewChaCha8([32]byte{}).Read(p) // never fails
	for i := range p {
		p[i] = p[i]&^3 | byte(round)
	}
}

// compare returns an error for the first byte that differs. It reads each byte of got once, since writes on
// UC may still be landing there.
func compare(got, want []byte) error {
	for i, b := range got {
		if b != want[i] {
			return errors.Errorf("wrong data arrived: byte %d of %d is %#02x, not %#02x; suspect the device, its driver or the network", i, len(want), b, want[i])
		}
	}
	return nil
}
