package sidewaytest

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestWhatEachProfileLacks(t *testing.T) {
	for profile, want := range map[Profile][]Ability{
		"":                 nil,
		ConnectX:           nil,
		ConnectXInfiniBand: {RoCE},
		E810:               {UC, SRQs, Atomics, QPReuse},
		Broadcom:           {UC, Multicast, Windows},
		EFA:                {RC, UC, SRQs, Multicast, Atomics, Windows, RoCE},
		MANA:               {UC, UD, SRQs, Multicast, Atomics, Windows, QPQuery},
	} {
		dev := NewDevice(t, Shape{Name: "nic", Profile: profile})
		var lacks []Ability
		for _, ability := range []Ability{RC, UC, UD, SRQs, Multicast, Atomics, Windows, RoCE, QPReuse, QPQuery} {
			if !has(t, dev.Device, ability) {
				lacks = append(lacks, ability)
			}
		}
		require.Equal(t, want, lacks, profile)
	}
}
