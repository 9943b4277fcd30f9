package qpstate_test

import (
	"errors"
	"fmt"
	"time"

	"github.com/rdma/rdma/qpstate"
)

// A typed step has setters only for the attributes that its transition allows.
func Example() {
	transition, err := qpstate.RCToRTS().
		SQPSN(1).
		Timeout(qpstate.TimeoutFor(50 * time.Millisecond)).
		RetryCount(6).
		RNRRetry(qpstate.RNRRetryForever).
		MaxReadAtomic(1).
		Build()
	fmt.Println(transition, err)
	// Output: RC RTR -> RTS: Timeout=14 (67.1ms), RetryCount=6, RNRRetry=7 (for ever), MaxReadAtomic=1, SQPSN=1 <nil>
}

func ExampleQueuePairAttribute_Build() {
	toInit := qpstate.NewQueuePairAttribute().State(qpstate.Init).Port(1).QKey(7)

	_, err := toInit.Build(qpstate.RC, qpstate.Reset)
	fmt.Println(err)

	transition, _ := toInit.PKeyIndex(0).Build(qpstate.UD, qpstate.Reset)
	fmt.Println(transition)
	// Output:
	// qpstate: RC RESET -> INIT: missing Access, PKeyIndex (set them); surplus QKey (remove it)
	// UD RESET -> INIT: PKeyIndex=0, Port=1, QKey=0x7
}

// Check explains an EINVAL from a C program's ibv_modify_qp.
func ExampleCheck() {
	mask, _ := qpstate.ParseMask("IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT")
	var refusal *qpstate.Error
	if errors.As(qpstate.Check(qpstate.UD, qpstate.Reset, qpstate.Init, mask), &refusal) {
		fmt.Println("add", refusal.Missing.CString())
	}
	fmt.Println(qpstate.Check(qpstate.RC, qpstate.Reset, qpstate.RTS, qpstate.MaskState))
	// Output:
	// add IBV_QP_QKEY
	// qpstate: RC RESET -> RTS: illegal transition: go RESET -> INIT -> RTR -> RTS
}
