package sideway

import (
	"fmt"
	"strings"
	"unicode"

	"github.com/pkg/errors"

	"github.com/rdma/rdma/internal/spell"
	"github.com/rdma/rdma/qpstate"
	"github.com/rdma/rdma/sideway/internal/driver"
)

// Status says how a request ended, with its value in the verbs ABI. After any failure
// an RC QP is in ERR, and its other requests end as StatusFlushed.
type Status uint32

// The statuses that RC, UC and UD can give. Cause explains each.
const (
	StatusSuccess               = Status(driver.Success)
	StatusLocalLengthError      = Status(driver.LocalLengthError)
	StatusLocalQPOperationError = Status(driver.LocalQPOperationError)
	StatusLocalProtectionError  = Status(driver.LocalProtectionError)
	StatusFlushed               = Status(driver.Flushed)
	StatusWindowBindError       = Status(driver.WindowBindError)
	StatusBadResponse           = Status(driver.BadResponse)
	StatusLocalAccessError      = Status(driver.LocalAccessError)
	StatusRemoteInvalidRequest  = Status(driver.RemoteInvalidRequest)
	StatusRemoteAccessError     = Status(driver.RemoteAccessError)
	StatusRemoteOperationError  = Status(driver.RemoteOperationError)
	StatusRetryExceeded         = Status(driver.RetryExceeded)
	StatusRNRRetryExceeded      = Status(driver.RNRRetryExceeded)
	StatusRemoteAborted         = Status(driver.RemoteAborted)
	StatusFatalError            = Status(driver.FatalError)
	StatusResponseTimeout       = Status(driver.ResponseTimeout)
	StatusGeneralError          = Status(driver.GeneralError)
)

// reliableDatagram is the cause of the statuses that belong to the RD transport.
const reliableDatagram = "only the reliable datagram transport gives this, and no current device has it; suspect the driver or firmware"

// statuses holds each status's name, its name in C less IBV_WC_, and its likely cause.
var statuses = [...]struct{ name, c, cause string }{
	driver.Success: {"success", "SUCCESS", "the request completed"},
	driver.LocalLengthError: {"local length error", "LOC_LEN_ERR",
		"a message was longer than the receive buffer (UD needs 40 bytes more), or than the port allows; post larger receives"},
	driver.LocalQPOperationError: {"local QP operation error", "LOC_QP_OP_ERR",
		"the request names an address handle or key that is gone, or on Soft-RoCE a message was longer than the receive buffer; keep objects open until their requests complete"},
	driver.LocalEECOperationError: {"local EE context operation error", "LOC_EEC_OP_ERR", reliableDatagram},
	driver.LocalProtectionError: {"local protection error", "LOC_PROT_ERR",
		"a local buffer is not in a valid MR of this PD; keep the MR open until the request completes"},
	driver.Flushed: {"work request flushed", "WR_FLUSH_ERR",
		"the QP was in ERR or SQE, so the request did not complete; the cause is the first failed completion before it, an async event, a disconnect or Drain"},
	driver.WindowBindError: {"memory window bind error", "MW_BIND_ERR",
		"the window was still bound, or the MR does not allow the bind; invalidate a window before binding it again"},
	driver.BadResponse: {"bad response", "BAD_RESP_ERR",
		"the peer answered with an unexpected packet; check that both sides agree on the path MTU and the PSNs. " +
			"Soft-RoCE also gives up a read in this way when packets are lost or reordered"},
	driver.LocalAccessError: {"local access error", "LOC_ACCESS_ERR",
		"the peer's write with immediate data broke the rights or bounds of our memory; check the key and range that it was given"},
	driver.RemoteInvalidRequest: {"remote invalid request", "REM_INV_REQ_ERR",
		"the peer's receive buffer is too short, its QP's Access lacks this operation, or its MaxDestReadAtomic is below our MaxReadAtomic"},
	driver.RemoteAccessError: {"remote access error", "REM_ACCESS_ERR",
		"the remote key is wrong or revoked, the range lies outside the peer's MR, or that MR or the peer's QP lacks the remote right"},
	driver.RemoteOperationError: {"remote operation error", "REM_OP_ERR",
		"the peer could not carry the request out, often as its receive buffer is too short or its MR is closed; look at its completions"},
	driver.RetryExceeded: {"transport retry counter exceeded", "RETRY_EXC_ERR",
		"the peer never answered: it is down or closed, its QP is not in RTR or RTS, the QP number, PSN, GID or RoCE version is wrong, or the network drops packets of this MTU"},
	driver.RNRRetryExceeded: {"RNR retry counter exceeded", "RNR_RETRY_EXC_ERR",
		"the peer had no receive posted; post receives before the sender starts, or set RNRRetry to 7 to wait for them"},
	driver.LocalRDDViolation:      {"local RDD violation", "LOC_RDD_VIOL_ERR", reliableDatagram},
	driver.RemoteInvalidRDRequest: {"remote invalid RD request", "REM_INV_RD_REQ_ERR", reliableDatagram},
	driver.RemoteAborted: {"operation aborted", "REM_ABORT_ERR",
		"the other side gave the operation up; look at its completions and async events"},
	driver.InvalidEECNumber: {"invalid EE context number", "INV_EECN_ERR", reliableDatagram},
	driver.InvalidEECState:  {"invalid EE context state", "INV_EEC_STATE_ERR", reliableDatagram},
	driver.FatalError: {"fatal error", "FATAL_ERR",
		"the device has failed; see the kernel log, then close the device and open it again"},
	driver.ResponseTimeout: {"response timeout", "RESP_TIMEOUT_ERR", "no answer came in time; check the peer and the link"},
	driver.GeneralError:    {"general error", "GENERAL_ERR", "the device gives no reason; see the vendor error and the kernel log"},
}

func (s Status) known() bool { return s < Status(len(statuses)) }

func (s Status) String() string {
	if !s.known() {
		return fmt.Sprintf("unknown status %d", uint32(s))
	}
	return statuses[s].name
}

// VerbsName returns the status's name in C, such as "IBV_WC_RETRY_EXC_ERR", or "" if unknown.
func (s Status) VerbsName() string {
	if !s.known() {
		return ""
	}
	return "IBV_WC_" + statuses[s].c
}

// Cause says what most likely led to the status, and what to do about it.
func (s Status) Cause() string {
	if !s.known() {
		return "see the device's documentation"
	}
	return statuses[s].cause
}

// ParseStatus reads a status from its number, its name in C with or without IBV_WC_,
// or the words of String or of ibv_wc_status_str. Case and punctuation do not matter.
func ParseStatus(text string) (Status, error) {
	if s, ok := spell.Number[Status](text); ok && s.known() {
		return s, nil
	}
	want := statusKey(text)
	for s, names := range statuses {
		if want == statusKey(names.name) || want == statusKey(names.c) {
			return Status(s), nil
		}
	}
	return 0, errors.Errorf("sideway: %s is not a completion status; give a number from 0 to %d, or a name such as IBV_WC_RETRY_EXC_ERR", spell.Quote(text), len(statuses)-1)
}

// statusKey drops what the spellings of one status differ in.
func statusKey(text string) string {
	key := strings.Map(func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return unicode.ToLower(r)
		}
		return -1
	}, text)
	for _, prefix := range []string{"ibvwc", "ibwc", "operation"} {
		key = strings.TrimPrefix(key, prefix)
	}
	return strings.TrimSuffix(strings.TrimSuffix(key, "error"), "err")
}

// CompletionError reports a request that was posted, and failed.
type CompletionError struct {
	ID          uint64
	QPNum       qpstate.QPNum
	Status      Status
	VendorError uint32 // for the device's maker
}

func (e *CompletionError) Error() string {
	vendor := ""
	if e.VendorError != 0 {
		vendor = fmt.Sprintf(", vendor error %#x", e.VendorError)
	}
	return fmt.Sprintf("sideway: request %d on QP %d failed: %v (status %d%s): %s", e.ID, e.QPNum, e.Status, uint32(e.Status), vendor, e.Status.Cause())
}
