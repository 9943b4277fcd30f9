package proptest_test

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/internal/testbed"
)

// exception is a case in which the real device is not the reference. The properties allow no difference that
// is not one of these, and docs/property-tests.md is written from their list.
type exception int

const (
	noException exception = iota

	beyondTheField
	beyondTheDevice
	regionAccessOnQP
	falseCurrentState

	unjudgedWithoutState
	roundedDepths
	partialAddress
	neverDrains
	sendsIdleAfterSQD
	noFlushInErr
	timerOutlivesReset

	neverSQE
	localErrorHidden
	localErrorFlushes
	badLocalKey
	shortReceive
	shortDatagram
	writeImmBadKey
	brokenMessage
	pauseUnderWay
	fenceDeadlock
	bindIsRepeated
	outsideWindow
	freeWindow
	noInvalidateOnUC

	readsAhead
	revokedMidway
	lostWithoutTimeout
	splitRead

	noPause
	noSendBeforeRTS
	invalidationIsABind
	remoteRightsOnly
	depthsAsLogarithms
	noSourceGID

	wholeMessages
	wholeReceives
	wrongKeyFailsSender

	closeFlushes
	racingNeighbours
	writeLandsInPart

	firstUnreached
)

// entry describes an exception.
type entry struct {
	heading string // of the group that starts here
	device  deviceKind
	kernel  string // the series that it holds for; empty for all

	when, ours, linux, why string
	handling               handling
}

// deviceKind says where an exception holds.
type deviceKind int

const (
	onRXE deviceKind = iota
	onMLX5
	onBoth // rxe and mlx5
	onSIW
)

// handling is what the properties do about an exception.
type handling string

const (
	expected handling = "Expected" // the difference is required, exactly
	allowed  handling = "Allowed"  // either verdict passes
	helped   handling = "Helped"   // the test adds a step that brings rxe along
	avoided  handling = "Avoided"  // no such case is generated
)

var exceptions = append([]entry{
	beyondTheField: {
		heading: "Where the library is stricter than the kernel", handling: expected,
		when: "A PSN, QP number, retry count, RNR timer, MTU code, migration state, service level, flow label or rate outside its range",
		ours: "Refused", linux: "Masked, stored or ignored", why: "A NIC would cut it down to another value",
	},
	beyondTheDevice: {
		when: "An MTU above the port's active one, a P_Key index past the table, or more reads to serve than the device can",
		ours: "Refused", linux: "Accepted", why: "Transfers would fail later, far from the cause", handling: expected,
	},
	regionAccessOnQP: {
		when: "`ZeroBased`, `HugeTLB` or an unknown flag in a QP's access", kernel: "6.1",
		ours: "Refused", linux: "Accepted", why: "They mean nothing on a QP, and 6.12 refuses them", handling: expected,
	},
	falseCurrentState: {
		when: "A `CurrentState` that the QP is not in",
		ours: "Refused", linux: "Believed", why: "The kernel would check the rule of another edge", handling: allowed,
	},

	unjudgedWithoutState: {
		heading: "The kernel's quirks", handling: allowed,
		when: "A wrong mask that has no `State`", kernel: "6.12",
		ours: "Refused", linux: "Mostly accepted", why: "`rxe_qp_from_attr` consults the table only for a change of state",
	},
	roundedDepths: {
		when: "Queried read depths",
		ours: "As set", linux: "Rounded up to a power of two", why: "`rxe_qp_from_attr` stores them so", handling: expected,
	},
	partialAddress: {
		when: "A queried address",
		ours: "As set", linux: "No source GID, GID type, LID, service level or rate; the route's hop limit",
		why: "`rxe_av_from_attr` keeps only the header fields, after address resolution", handling: expected,
	},
	neverDrains: {
		when: "SQD on an idle QP that has been once round its send ring", kernel: "6.12",
		ours: "Drained at once", linux: "Draining until the next post",
		why: "`req_check_sq_drain_done` takes the stale slot for a request", handling: avoided,
	},
	sendsIdleAfterSQD: {
		when: "Sends posted in SQD",
		ours: "Start at RTS", linux: "Wait for the next post", why: "The move to RTS does not wake the requester", handling: helped,
	},
	noFlushInErr: {
		when: "Receives posted in ERR",
		ours: "Flushed at once", linux: "Flushed at the next move to ERR", why: "The provider posts them without telling the kernel", handling: helped,
	},
	timerOutlivesReset: {
		when: "A timer that is running at RESET",
		ours: "Stopped", linux: "Makes the next connection resend", why: "`rxe_qp_reset` stops no timer", handling: helped,
	},

	neverSQE: {
		heading: "Where rxe departs from the specification, and soft0 does not", handling: expected,
		when: "A local error on UC or UD",
		ours: "SQE, and receives go on", linux: "ERR", why: "rxe has no SQE",
	},
	localErrorHidden: {
		when: "The status of a send, bind or invalidation that fails locally", kernel: "6.12",
		ours: "Names the error", linux: "Flushed", why: "`rxe_requester` moves to ERR before the request completes", handling: expected,
	},
	localErrorFlushes: {
		when: "Requests in flight before one that fails locally",
		ours: "Complete first", linux: "May be flushed, though they arrive", why: "The same move to ERR", handling: avoided,
	},
	badLocalKey: {
		when: "A send or receive with a bad local key",
		ours: "Local protection error", linux: "Local QP operation error", why: "`copy_data` returns `EINVAL` for every fault", handling: expected,
	},
	shortReceive: {
		when: "A receive that is too short",
		ours: "Local length error; an RC sender gets remote invalid request", linux: "Local QP operation error; remote operation error",
		why: "The same `EINVAL`", handling: expected,
	},
	shortDatagram: {
		when: "A UD receive that is too short", kernel: "6.12",
		ours: "Local length error, then ERR", linux: "The datagram is dropped; an SRQ's receive gets remote invalid request",
		why: "`rxe_resp_check_length` blames the sender", handling: expected,
	},
	writeImmBadKey: {
		when: "The receive of a write with immediate data and a bad key",
		ours: "Local access error", linux: "Remote access error", why: "`rxe_receiver` gives it the sender's status", handling: expected,
	},
	brokenMessage: {
		when: "UC, after a write of several packets with immediate data found no receive",
		ours: "The next message arrives", linux: "Later messages are dropped",
		why: "`do_class_d1e_error` goes on waiting for the last packet", handling: avoided,
	},
	pauseUnderWay: {
		when: "SQD while a request is being retried",
		ours: "It finishes first", linux: "It stops", why: "`req_retry` marks it as not begun", handling: avoided,
	},
	fenceDeadlock: {
		when: "A fenced request is resent, and it or a later one is a read or atomic",
		ours: "Proceeds", linux: "Waits for ever", why: "`rxe_wqe_is_fenced` counts later reads too", handling: avoided,
	},
	bindIsRepeated: {
		when: "A bind behind a request that is resent",
		ours: "Done once", linux: "Done again, and fails", why: "`rxe_requester` does not skip finished requests", handling: avoided,
	},
	outsideWindow: {
		when: "Access outside a window, but inside its region",
		ours: "Remote access error", linux: "Allowed", why: "`check_rkey` checks the region's bounds only", handling: avoided,
	},
	freeWindow: {
		when: "A peer invalidates the key of a window that is not bound",
		ours: "Succeeds", linux: "Would crash the kernel, by its source; never tried",
		why: "`rxe_do_invalidate_mw` follows a null pointer", handling: avoided, device: onBoth,
	},
	noInvalidateOnUC: {
		when: "A local invalidation on UC",
		ours: "Succeeds", linux: "Fails", why: "`rxe_wr_opcode_info` has it for RC only", handling: avoided,
	},

	readsAhead: {
		heading: "Where either is right", handling: avoided,
		when: "A read or atomic whose local key is bad",
		ours: "Fails before later requests start", linux: "Fails at the reply, when they have arrived",
		why: "The specification does not say when the key is checked", device: onBoth,
	},
	revokedMidway: {
		when: "A key is revoked while a write of several packets with immediate data waits for a receive",
		ours: "Fails at once", linux: "Fails when there is a receive",
		why: "soft0 retries the whole write, and rxe its last packet", handling: avoided,
	},
	lostWithoutTimeout: {
		when: "Timeout 0, and a request sent before the peer reached RTR",
		ours: "Waits for ever", linux: "Is resent once a later one shows the gap",
		why: "soft0 sends nothing behind a lost request", handling: avoided,
	},
	splitRead: {
		when: "The buffer of a read that runs past the end of its region",
		ours: "Is untouched", linux: "May hold the part that lay within",
		why: "On rxe the library splits a read, to notice one that is cut short", handling: allowed,
	},

	noPause: {
		heading: "Where mlx5 differs, by the source of its driver and provider", device: onMLX5, handling: expected,
		when: "The move from RTS to SQD",
		ours: "Passed on; soft0 pauses", linux: "Refused", why: "`__mlx5_ib_modify_qp` has no such command. Programs set their timeout before RTS instead",
	},
	noSendBeforeRTS: {
		when: "A send on a QP in ERR that has never been in RTS", device: onMLX5, handling: avoided,
		ours: "Flushed", linux: "Refused", why: "libmlx5 keeps the send queue full until RTS",
	},
	invalidationIsABind: {
		when: "The status of an invalidation whose window has been closed", device: onMLX5, handling: expected,
		ours: "Local QP operation error", linux: "Window bind error", why: "libmlx5 posts both as the same request",
	},
	remoteRightsOnly: {
		when: "Queried access flags", device: onMLX5, handling: expected,
		ours: "As set", linux: "Only the remote rights, and only write while no reads may be served", why: "`set_qpc_atomic_flags` keeps three bits",
	},
	depthsAsLogarithms: {
		when: "Queried read depths", device: onMLX5, handling: expected,
		ours: "As set", linux: "Rounded up to a power of two, and 1 for 0", why: "The NIC keeps their logarithms",
	},
	noSourceGID: {
		when: "A queried address", device: onMLX5, handling: expected,
		ours: "As set", linux: "No source GID or GID type", why: "The NIC keeps the slot's index",
	},

	wholeMessages: {
		heading: "Where the model differs, and no NIC has been asked", device: onMLX5, handling: avoided,
		when: "A write of several packets with immediate data finds no receive",
		ours: "All but the last packet is written", linux: "Nothing is written", why: "The model moves whole messages",
	},
	wholeReceives: {
		when: "The buffer of a receive that fails", device: onMLX5, handling: allowed,
		ours: "Holds the packets that fitted", linux: "Is untouched", why: "The same",
	},
	wrongKeyFailsSender: {
		when: "A send that invalidates a wrong key", device: onMLX5, handling: avoided,
		ours: "Succeeds, and fails the receiver", linux: "Fails both", why: "The model answers after the invalidation, and soft0 before it",
	},

	closeFlushes: {
		heading: "Where Soft-iWARP differs from the `iwarp` profile", device: onSIW, handling: avoided,
		when: "A QP is closed while it has receives posted",
		ours: "They are dropped", linux: "They are flushed", why: "`siw_destroy_qp` moves the QP to ERR first",
	},
	racingNeighbours: {
		when: "Other requests in the batch of one that ends the connection", device: onSIW, handling: avoided,
		ours: "Earlier ones succeed, and later ones are flushed", linux: "Either may succeed or be flushed", why: "They race with the close of the TCP connection",
	},
	writeLandsInPart: {
		when: "A long write that runs past the end of its region", device: onSIW, handling: avoided,
		ours: "Nothing is written", linux: "The start may be written", why: "`siw_proc_write` checks each piece as it arrives",
	},
}, unreached...)

// unreached are the differences that lie outside what the properties compare.
var unreached = []entry{
	{
		heading: "Differences that the properties do not reach",
		when:    "A request's place in its queue", ours: "Held until its completion, or a later one, is polled", linux: "Freed when it finishes",
	},
	{when: "Retry count 7", ours: "Seven retries", linux: "For ever"},
	{when: "A sender's PSN far behind the receiver's", ours: "Retry exceeded", linux: "Success, with nothing delivered"},
	{when: "A Q_Key with its top bit set, in a send", ours: "The QP's own is sent", linux: "Sent as given"},
	{when: "CQ overrun", ours: "The CQ takes no more, and the QP goes to ERR", linux: "Completions are dropped"},
	{when: "The drained event", ours: "Only if asked for", linux: "Always"},
	{when: "The established, access error and request error events", ours: "Raised", linux: "Never"},
	{when: "Hop limit and flow label in a datagram's header", ours: "As set", linux: "64 and 0"},
}

// applies reports whether e holds on the device and the kernel that run the test.
func (e exception) applies() bool {
	here := onRXE
	switch {
	case onIWARP():
		here = onSIW
	case onConnectX():
		here = onMLX5
	}
	entry := exceptions[e]
	holdsHere := entry.device == here || entry.device == onBoth && here != onSIW
	return e != noException && holdsHere && (entry.kernel == "" || entry.kernel == testbed.Kernel())
}

// These say which device the tests run on.
var (
	onIWARP    = sync.OnceValue(testbed.IWARP)
	onConnectX = sync.OnceValue(testbed.ConnectX)
)

var timesMet [firstUnreached]int

// covers reports whether the case of e has come up and e applies to this device. If so, it counts that.
func (e exception) covers(cameUp bool) bool {
	cameUp = cameUp && e.applies()
	if cameUp {
		timesMet[e]++
	}
	return cameUp
}

// logExceptions logs, at the end of a test, how often it has met each exception.
func logExceptions(t *testing.T) {
	clear(timesMet[:])
	t.Cleanup(func() {
		for e, times := range timesMet {
			if times > 0 {
				t.Logf("%8d %s: %s", times, strings.ToLower(string(exceptions[e].handling)), exceptions[e].when)
			}
		}
	})
}

var updatePage = flag.Bool("update", false, "write the list of exceptions to "+page)

const page = "../docs/property-tests.md"

func TestThePageListsTheExceptions(t *testing.T) {
	const marker = "<!-- The rest is written by go test ./proptest -run ThePage -update -->\n"
	text := string(must(os.ReadFile(page))(t))
	head, _, found := strings.Cut(text, marker)
	require.True(t, found, "%s has lost its marker", page)
	want := head + marker + exceptionTables()
	if *updatePage {
		require.NoError(t, os.WriteFile(page, []byte(want), 0o644))
		return
	}
	require.Equal(t, want, text, "%s is stale: run this test with -update", page)
}

func exceptionTables() string {
	var text strings.Builder
	row := func(cells ...string) { fmt.Fprintf(&text, "| %s |\n", strings.Join(cells, " | ")) }
	for _, e := range exceptions[noException+1:] {
		columns := 5
		if e.handling == "" {
			columns = 3
		}
		if e.heading != "" {
			fmt.Fprintf(&text, "\n### %s\n\n", e.heading)
			other := map[deviceKind]string{onRXE: "`rxe`", onBoth: "`rxe`", onMLX5: "The mlx5 model", onSIW: "`siw`"}[e.device]
			row([]string{"Case", "Library and `soft0`", other, "Reason", "In the tests"}[:columns]...)
			text.WriteString(strings.Repeat("|---", columns) + "|\n")
		}
		if e.device == onBoth {
			e.handling += ", on mlx5 too"
		}
		if e.kernel != "" {
			e.linux += " (" + e.kernel + " only)"
		}
		row([]string{e.when, e.ours, e.linux, e.why, string(e.handling)}[:columns]...)
	}
	return text.String()
}
