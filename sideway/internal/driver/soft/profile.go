package soft

import (
	"cmp"
	"fmt"
	"maps"
	"math/bits"
	"slices"
	"strings"
	"syscall"

	"github.com/rdma/rdma/mtu"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// ProfileVariable names the environment variable that gives soft0 a profile.
const ProfileVariable = "SIDEWAY_SOFT_PROFILE"

// Profile names a NIC whose limits and refusals a software device takes on. The empty
// name gives a device that keeps every promise of the verbs.
type Profile string

// The profiles.
const (
	ConnectX           Profile = "connectx"
	ConnectXInfiniBand Profile = "connectx-ib"
	E810               Profile = "e810"
	Broadcom           Profile = "broadcom"
	EFA                Profile = "efa"
	MANA               Profile = "mana"
	IWARP              Profile = "iwarp"
)

// Chelsio is the iWARP profile with the ways in which cxgb4 ends a connection or a dial. It models
// no more of that NIC, so it is for this module's tests, and Profiles does not list it.
const Chelsio Profile = "chelsio"

// Profiles lists the profiles by name.
func Profiles() []Profile { return slices.Sorted(maps.Keys(nics)) }

// nic is how one kind of device behaves. The device reports its provider's row of the table of quirks, but
// does not act on that row. So a quirk that is missing from the table shows up as a failing test. Refusals
// and rounding follow the providers of rdma-core and the drivers of Linux 6.12. Limits that only firmware
// knows are typical values.
type nic struct {
	provider     driver.Provider
	vendorID     uint32
	partID       uint32
	limits       driver.Limits
	features     driver.Features
	maxInline    int
	port         PortShape
	minRecvSGE   int // the fewest buffers that a receive may have
	reportedMbps int
	transports   []qpstate.Transport
	// refusedRights is the access flags for which a registration fails, with refusalOfRight.
	refusedRights  qpstate.Access
	refusalOfRight syscall.Errno

	// grantQP rounds up the sizes of a QP that is within the limits, and reports false if it is then too
	// large. grantCQ rounds up the size of a CQ. Where they are nil, the device grants what was asked for.
	grantQP func(qpstate.Transport, qpstate.Capacity) (qpstate.Capacity, bool)
	grantCQ func(entries int) int

	postInErr postInErr

	iwarp   bool // see iwarp.go
	chelsio bool // likewise

	fullUntilRTS     bool // the send queue is "full" until the QP has been in RTS
	onlySignaled     bool // a send may have no flags but Signaled, which it needs, and Inline
	ignoresInline    bool
	noSQD            bool
	noInitAfterReset bool
	noQPQuery        bool
	noSRQQuery       bool
	noCQResize       bool
	noCQChannel      bool // a channel can be made, but no CQ takes it
	noCM             bool

	closesUnderWindows bool   // a region or QP can be closed while a window is bound to it
	wrongWindowsFlag   bool   // the capability flag says the opposite of the truth
	maxBind            uint64 // the longest range of a window; 0 means any

	bothRoCEVersions  bool // each address has a v1 slot and then a v2 slot
	unspecifiedLink   bool // the port is neither Ethernet nor InfiniBand, and has no LID
	hidesMessageLimit bool // the port reports 0 as its largest message
}

// postInErr is what becomes of a request that is posted to a QP in ERR.
type postInErr uint8

const (
	flushedInErr postInErr = iota
	// refusedInErr gives EINVAL, once the provider has learned of the state.
	refusedInErr
	// flushedIfIdle takes the request, but completes it only if the queue was empty or is
	// still being flushed.
	flushedIfIdle
	// neverFlushed takes the request, and never completes it.
	neverFlushed
)

var (
	allTransports = []qpstate.Transport{qpstate.RC, qpstate.UC, qpstate.UD}

	plainNIC = &nic{
		limits: defaultLimits,
		features: driver.Features{
			Atomics: true, MemoryWindows: true, AtomicWrite: true, Flush: true, FlushAccess: true, SRQResize: true,
		},
		maxInline:  defaultInline,
		transports: allTransports,
		postInErr:  flushedInErr,
	}

	nics = map[Profile]*nic{
		ConnectX:           connectX(PortShape{}),
		ConnectXInfiniBand: connectX(PortShape{InfiniBand: true, GIDTableLen: 8, PKeys: []uint16{0x7fff, 0xffff}}),
		E810:               e810(),
		Broadcom:           broadcom(),
		EFA:                efa(),
		MANA:               mana(),
		IWARP:              softIWARP(),
	}
)

// nic finds a profile, however its name is capitalized.
func (p Profile) nic() (*nic, error) {
	name := Profile(strings.ToLower(strings.TrimSpace(string(p))))
	if name == "" {
		return plainNIC, nil
	}
	if name == Chelsio {
		return chelsio(), nil
	}
	found := nics[name]
	if found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("there is no profile %q: use one of %v", p, Profiles())
}

// connectX is a ConnectX-6 Dx under mlx5.
func connectX(port PortShape) *nic {
	port.MaxMessageSize = 1 << 30
	port.GIDTableLen = cmp.Or(port.GIDTableLen, 255)
	return &nic{
		provider: driver.ProviderMLX5, vendorID: 0x02c9, partID: 0x101d,
		limits: driver.Limits{
			MaxMRSize: 1<<64 - 1, MaxQP: 1 << 17, MaxWR: mlx5MaxBlocks, MaxSGE: 30, MaxReadSGE: 30,
			MaxCQ: 1 << 24, MaxCQEntries: 1<<22 - 1, MaxMR: 1 << 24, MaxPD: 1 << 23, MaxMW: 1 << 24, MaxAH: 1 << 30,
			MaxSRQ: 1 << 23, MaxSRQWR: 1<<15 - 1, MaxSRQSGE: 31, MaxReadAtomic: 16, MaxDestReadAtomic: 16,
			MaxMulticastGroups: 1 << 21, CompletionVectors: 63,
		},
		features:           driver.Features{Atomics: true, MemoryWindows: true},
		maxInline:          mlx5MaxRequest, // grantQP has the exact limit of each transport
		port:               port,
		reportedMbps:       100_000,
		transports:         allTransports,
		grantQP:            mlx5GrantQP,
		grantCQ:            func(entries int) int { return powerOfTwo(entries+1) - 1 },
		fullUntilRTS:       true,
		noSQD:              true,
		closesUnderWindows: true,
		maxBind:            2 << 30,
		bothRoCEVersions:   true,
	}
}

// e810 is an Intel E810 in RoCE mode under irdma, with a provider recent enough for type 2 windows.
func e810() *nic {
	return &nic{
		provider: driver.ProviderIRDMA, vendorID: 0x8086, partID: 0x1592,
		limits: driver.Limits{
			MaxMRSize: 1 << 45, MaxQP: 1<<17 - 3, MaxWR: 4063, MaxSGE: 13, MaxReadSGE: 13,
			MaxCQ: 1<<18 - 3, MaxCQEntries: 1<<20 - 2, MaxMR: 1<<22 - 2, MaxPD: 1<<18 - 3, MaxMW: 1<<22 - 2, MaxAH: 1 << 16,
			MaxReadAtomic: 255, MaxDestReadAtomic: 127, MaxMulticastGroups: 1 << 14, CompletionVectors: 16,
		},
		features:         driver.Features{MemoryWindows: true},
		maxInline:        101,
		port:             PortShape{MaxMessageSize: 1<<31 - 1, GIDTableLen: 32},
		reportedMbps:     100_000,
		transports:       []qpstate.Transport{qpstate.RC, qpstate.UD},
		grantQP:          irdmaGrantQP,
		postInErr:        flushedIfIdle,
		noInitAfterReset: true,
		wrongWindowsFlag: true,
	}
}

// broadcom is a BCM57508 under the bnxt_re of rdma-core 44.
func broadcom() *nic {
	return &nic{
		provider: driver.ProviderBnxtRE, vendorID: 0x14e4, partID: 0x1750,
		limits: driver.Limits{
			MaxMRSize: 1 << 39, MaxQP: 1 << 16, MaxWR: 65407, MaxSGE: 6, MaxReadSGE: 6,
			MaxCQ: 1 << 16, MaxCQEntries: 1<<20 - 1, MaxMR: 1 << 18, MaxPD: 1 << 16, MaxMW: 1 << 18, MaxAH: 1 << 16,
			MaxSRQ: 1 << 12, MaxSRQWR: 1<<16 - 2, MaxSRQSGE: 6, MaxReadAtomic: 126, MaxDestReadAtomic: 126,
			CompletionVectors: 8,
		},
		features:         driver.Features{Atomics: true},
		maxInline:        96,
		port:             PortShape{MaxMessageSize: 1 << 30},
		reportedMbps:     100_000,
		transports:       []qpstate.Transport{qpstate.RC, qpstate.UD},
		grantCQ:          func(entries int) int { return powerOfTwo(entries + 1) },
		postInErr:        refusedInErr,
		noCQResize:       true,
		wrongWindowsFlag: true,
		bothRoCEVersions: true,
	}
}

// efa is an Elastic Fabric Adapter of a generation that has no completion interrupts.
func efa() *nic {
	return &nic{
		provider: driver.ProviderEFA, vendorID: 0x1d0f, partID: 0xefa0,
		limits: driver.Limits{
			MaxMRSize: 96 << 30, MaxQP: 256, MaxWR: 4096, MaxSGE: 2, MaxReadSGE: 1,
			MaxCQ: 512, MaxCQEntries: 1 << 20, MaxMR: 1 << 16, MaxPD: 256, MaxAH: 1 << 15, CompletionVectors: 1,
		},
		maxInline:       32,
		port:            PortShape{InfiniBand: true, GRHRequired: true, MTU: mtu.MTU4096, MaxMessageSize: 8928, GIDTableLen: 1},
		reportedMbps:    100_000,
		transports:      []qpstate.Transport{qpstate.UD},
		refusedRights:   remoteRights | flushRights | qpstate.WindowBind,
		refusalOfRight:  syscall.EOPNOTSUPP,
		grantQP:         efaGrantQP,
		grantCQ:         powerOfTwo,
		postInErr:       refusedInErr,
		onlySignaled:    true,
		noCQResize:      true,
		noCQChannel:     true,
		noCM:            true,
		unspecifiedLink: true,
	}
}

// mana is a Microsoft Azure Network Adapter, as Linux 6.12 drives it.
func mana() *nic {
	return &nic{
		provider: driver.ProviderMANA, // its driver reports no ids
		limits: driver.Limits{
			MaxMRSize: 1<<64 - 1, MaxQP: 1 << 14, MaxWR: 1 << 14, MaxSGE: 15, MaxReadSGE: 15,
			MaxCQ: 1 << 14, MaxCQEntries: 1 << 14, MaxMR: 1 << 16, MaxPD: 1 << 14,
			MaxReadAtomic: 16, MaxDestReadAtomic: 16, CompletionVectors: 1,
		},
		maxInline:         maxInline, // it checks no size, since it never sends inline
		port:              PortShape{GIDTableLen: 16},
		reportedMbps:      100_000,
		transports:        []qpstate.Transport{qpstate.RC},
		refusedRights:     qpstate.RemoteAtomic | flushRights | qpstate.WindowBind,
		refusalOfRight:    syscall.EINVAL,
		postInErr:         refusedInErr,
		ignoresInline:     true,
		noQPQuery:         true,
		noCQResize:        true,
		hidesMessageLimit: true,
	}
}

// softIWARP is the kernel's siw. But as cxgb4 and irdma do, and siw does not, it demands remote
// write on the local buffer of a read.
func softIWARP() *nic {
	return &nic{
		provider: driver.ProviderSIW, vendorID: 0x626d74,
		limits: driver.Limits{
			MaxMRSize: 1<<64 - 1, MaxQP: 102400, MaxWR: 1 << 15, MaxSGE: 6, MaxReadSGE: 1,
			MaxCQ: 102400, MaxCQEntries: 3276800, MaxMR: 1024000, MaxPD: 102400,
			MaxSRQ: 102400, MaxSRQWR: 327680, MaxSRQSGE: 6, MaxReadAtomic: 128, MaxDestReadAtomic: 128,
			CompletionVectors: 2,
		},
		maxInline:  80,
		minRecvSGE: 1,
		transports: []qpstate.Transport{qpstate.RC},
		grantCQ:    powerOfTwo,
		postInErr:  neverFlushed,
		iwarp:      true,
		noSRQQuery: true,
		noCQResize: true,
	}
}

func chelsio() *nic {
	n := softIWARP()
	n.provider = driver.ProviderCxgb4
	n.vendorID = 0x1425
	n.minRecvSGE = 0
	n.postInErr = refusedInErr
	n.chelsio = true
	return n
}

// powerOfTwo returns the least power of two that is at least n, or 0 for 0.
func powerOfTwo(n int) int {
	if n <= 0 {
		return 0
	}
	return 1 << bits.Len(uint(n-1))
}

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// An mlx5 send queue is a ring of blocks, and a request is made of segments.
const (
	mlx5Block      = 64
	mlx5MaxBlocks  = 1 << 15
	mlx5Segment    = 16
	mlx5MaxRequest = 1024
)

// mlx5GrantQP sizes the ring for the largest request that the QP can take, and grants all
// that then fits.
func mlx5GrantQP(transport qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const inlineHeader = 4
	header := 192 // of a bind
	if transport == qpstate.UD {
		header = 64
	}
	payload := size.MaxSendSGE * mlx5Segment
	if size.MaxInlineData > 0 {
		payload = max(payload, inlineHeader+size.MaxInlineData)
	}
	request := roundUp(header+payload, mlx5Block)
	ring := powerOfTwo(size.MaxSendWR * request)
	size.MaxSendWR = ring / request
	size.MaxInlineData = max(0, request-header-inlineHeader)
	if size.MaxRecvWR > 0 {
		size.MaxRecvSGE = powerOfTwo(max(1, size.MaxRecvSGE))
		size.MaxRecvWR = max(powerOfTwo(size.MaxRecvWR), mlx5Block/(size.MaxRecvSGE*mlx5Segment))
	}
	return size, request <= mlx5MaxRequest && ring <= mlx5MaxBlocks*mlx5Block
}

// irdmaGrantQP gives each request 1 to 8 quanta of a ring, of which some are reserved.
func irdmaGrantQP(_ qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const reservedForSends, reservedForReceives, leastRequests = 258, 1, 8
	depth := func(requests, quanta, reserved int) int {
		ring := max(powerOfTwo(requests*quanta+reserved), leastRequests*quanta)
		return (ring - reserved) / quanta
	}
	size.MaxSendWR = depth(size.MaxSendWR, irdmaQuanta(size.MaxSendSGE+1, size.MaxInlineData), reservedForSends)
	size.MaxRecvWR = depth(size.MaxRecvWR, irdmaQuanta(size.MaxRecvSGE, 0), reservedForReceives)
	return size, true
}

func irdmaQuanta(buffers, inline int) int {
	switch {
	case buffers <= 1 && inline <= 8:
		return 1
	case buffers < 4 && inline <= 39:
		return 2
	case buffers < 8:
		return 4
	}
	return 8
}

// efaGrantQP rounds the send queue up in requests, and the receive queue in buffers.
func efaGrantQP(_ qpstate.Transport, size qpstate.Capacity) (qpstate.Capacity, bool) {
	const leastSends = 32
	size.MaxSendWR = powerOfTwo(max(size.MaxSendWR, leastSends))
	if size.MaxRecvSGE > 0 {
		size.MaxRecvWR = powerOfTwo(size.MaxRecvWR*size.MaxRecvSGE) / size.MaxRecvSGE
	}
	return size, true
}
