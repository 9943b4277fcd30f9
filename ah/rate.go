package ah

import (
	"strings"

	"github.com/rdma/rdma/internal/spell"
)

// Rate caps the speed at which packets are sent to a destination. It is a code with the values of
// enum ibv_rate, not a speed, and codes are not in order of speed.
type Rate uint8

// The static rates. RateMax, the default, is the speed of the port.
const (
	RateMax      Rate = 0
	Rate2500Mbps Rate = 2
	Rate5Gbps    Rate = 5
	Rate10Gbps   Rate = 3
	Rate14Gbps   Rate = 11
	Rate20Gbps   Rate = 6
	Rate25Gbps   Rate = 15
	Rate28Gbps   Rate = 19
	Rate30Gbps   Rate = 4
	Rate40Gbps   Rate = 7
	Rate50Gbps   Rate = 20
	Rate56Gbps   Rate = 12
	Rate60Gbps   Rate = 8
	Rate80Gbps   Rate = 9
	Rate100Gbps  Rate = 16
	Rate112Gbps  Rate = 13
	Rate120Gbps  Rate = 10
	Rate168Gbps  Rate = 14
	Rate200Gbps  Rate = 17
	Rate300Gbps  Rate = 18
	Rate400Gbps  Rate = 21
	Rate600Gbps  Rate = 22
	Rate800Gbps  Rate = 23
	Rate1200Gbps Rate = 24
)

var rateNames = spell.Names[Rate]{
	Package: "ah", Type: "Rate", Prefixes: []string{"IBV_RATE_", "IB_RATE_", "Rate"},
	Values: []spell.Name[Rate]{
		{Value: RateMax, Text: "max", Also: []string{"0"}},
		rateName(Rate2500Mbps, "2.5"),
		rateName(Rate5Gbps, "5"),
		rateName(Rate10Gbps, "10"),
		rateName(Rate14Gbps, "14"),
		rateName(Rate20Gbps, "20"),
		rateName(Rate25Gbps, "25"),
		rateName(Rate28Gbps, "28"),
		rateName(Rate30Gbps, "30"),
		rateName(Rate40Gbps, "40"),
		rateName(Rate50Gbps, "50"),
		rateName(Rate56Gbps, "56"),
		rateName(Rate60Gbps, "60"),
		rateName(Rate80Gbps, "80"),
		rateName(Rate100Gbps, "100"),
		rateName(Rate112Gbps, "112"),
		rateName(Rate120Gbps, "120"),
		rateName(Rate168Gbps, "168"),
		rateName(Rate200Gbps, "200"),
		rateName(Rate300Gbps, "300"),
		rateName(Rate400Gbps, "400"),
		rateName(Rate600Gbps, "600"),
		rateName(Rate800Gbps, "800"),
		rateName(Rate1200Gbps, "1200"),
	},
}

func rateName(r Rate, gbps string) spell.Name[Rate] {
	also := []string{gbps, gbps + "G", gbps + "Gbps", gbps + "Gb/sec", gbps + "Gbit/s"}
	return spell.Name[Rate]{Value: r, Text: gbps + " Gb/s", Also: also}
}

// ParseRate reads a speed such as "100 Gb/s", "100G", "IBV_RATE_100_GBPS" or "max", in any letter
// case. A bare number is a speed in Gb/s, never a code.
func ParseRate(text string) (Rate, error) {
	// ParseName drops underscores, which would turn the 2_5 of IBV_RATE_2_5_GBPS into 25.
	return rateNames.ParseName(strings.Replace(text, "2_5", "2.5", 1))
}

// Valid reports whether r is one of the rates above.
func (r Rate) Valid() bool { return rateNames.Has(r) }

// String returns a form such as "100 Gb/s", or "max".
func (r Rate) String() string { return rateNames.String(r) }

// MarshalText gives the form of [Rate.String].
func (r Rate) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText accepts what [ParseRate] does.
func (r *Rate) UnmarshalText(text []byte) error { return spell.Store(r, ParseRate, text) }

// UnmarshalJSON accepts a string as [ParseRate] does, or a number of Gb/s.
func (r *Rate) UnmarshalJSON(data []byte) error { return spell.FromJSON(r, data) }
