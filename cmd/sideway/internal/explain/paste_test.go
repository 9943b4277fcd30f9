//go:build !rxe && !model

package explain

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLogPrefixesArePassedOver(t *testing.T) {
	prefixes := []string{
		"[2027-01-03 10:00:01] node7: ", "Jan  3 10:00:01 node7 trainer[411]: ", "E0103 10:00:01.000123  411 endpoint.cpp:88] ",
		"[rank3]: ", "node7-a:411:420 [3] net.cc:12 WARN ", "[ 1234.567890] ", "ERROR: ", "init: ", "\x1b[31m", `{"level":"error","rc":-22,"msg":"`, "> ",
	}
	for message, want := range map[string]string{
		"Failed to modify QP to RTR":                                        "INIT RTR",
		"failed to modify QP 0x1f to RTS, ret=22":                           "RTR RTS",
		"error modifying QP to RTR: Invalid argument":                       "INIT RTR",
		"modify qp to init failed":                                          "RESET INIT",
		"modify_qp_to_rtr failed (110)":                                     "INIT RTR",
		"ibv_modify_qp(RTS) failed: Invalid argument":                       "RTR RTS",
		"Unable to move UD QP to state IBV_QPS_RTS":                         "UD RTR RTS",
		"could not change QP state from SQD to RTS, attr_mask=0x1":          "SQD RTS 0x1",
		"ibv_modify_qp failed with 110, curr state INIT, next state RTR":    "INIT RTR",
		"INIT2RTR_QP(0x503) op_mod(0x0) failed, status bad parameter(0x3)":  "INIT RTR",
		"RST2INIT_QP(0x502) op_mod(0x0) failed, status 0x3":                 "RESET INIT",
		"Error on QP 0x61: Transport retry count exceeded (synd 0x15)":      "status 12",
		"Error on CQ 0x7f, type SEND, opcode 0, status: (12)":               "status 12",
		"QP 7 moved to error: completion with status IBV_WC_REM_ACCESS_ERR": "status 10",
	} {
		for _, prefix := range prefixes {
			assert.Equal(t, want, asked(t, prefix+message), "%q", prefix+message)
		}
	}
}

func TestEachMessageOfALogIsAnsweredOnce(t *testing.T) {
	noise := strings.Repeat("10:00:00 node7 INFO Channel 01/04 : 0 -> 1 via NET/IB/0, status 1\r\n", 20000)
	questions, err := Parse(noise + `10:00:01 node7 modified QP to INIT
		10:00:02 node7 QP pool: failed to init, moving on
		10:00:03 node7 completion with status=12 opcode=0
		10:00:03 node7 completion with status=5 opcode=0
		10:00:04 node8 completion with status=5 opcode=128
		10:00:05 node8 Failed to modify QP to RTR
		fatal error: exit status 1`)
	require.NoError(t, err)
	lines := map[string]int{}
	for _, q := range questions {
		lines[q.String()] = q.Line
	}
	assert.Len(t, questions, 3)
	assert.Equal(t, map[string]int{"status 12": 20003, "status 5": 20004, "INIT RTR": 20006}, lines)
}

const (
	toInit = "IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS"
	toRTR  = "IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |\n IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER"
	both   = "RESET INIT 0x39; INIT RTR 0x129181"
)

var programs = map[string]string{
	`#include <stdio.h>
	static int to_init(struct ibv_qp *qp) {
		struct ibv_qp_attr attr = { .port_num = 1, .qp_state = IBV_QPS_INIT };
		int flags = ` + toInit + `;
		if ((rc = ibv_modify_qp(qp, &attr, flags)) != 0) {
			fprintf(stderr, "Failed to modify QP to RTS; see http://x/ (IBV_QP_QKEY)\n");
		}
		return ibv_query_qp(qp, &attr, IBV_QP_CAP, &init);
	}
	static int to_rtr(struct ibv_qp *qp) {
		struct ibv_qp_attr attr;
		attr.qp_state = IBV_QPS_RTR; /* then IBV_QPS_RTS */
		attr.rq_psn = lrand48() & 0xffffff;
		return CHECK(ibv_modify_qp(qp, &attr, (enum ibv_qp_attr_mask)(` + toRTR + `)));
	}`: both,

	"#define INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | \\\r\n IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)\r\n" +
		"struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT}, b = {.qp_state = IBV_QPS_RTR};\r\n" +
		"ibv_modify_qp(q, &a, INIT_MASK); ibv_modify_qp(q, &b, " + toRTR + ");": both,

	"ibv_modify_qp(q, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, 0x39);\n" +
		"ibv_modify_qp(q, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR, .rq_psn = 1}, " + toRTR + ");": both,

	"a->qp_state = IBV_QPS_INIT; move(q, a, " + toInit + "); a->qp_state = IBV_QPS_RTR; move(q, a, " + toRTR + ");": both,
	"a.qp_state = IBV_QPS_INIT; flags = " + toInit + "; a.qp_state = IBV_QPS_RTR; flags = " + toRTR + ";":           both,

	"int m = 0; m |= " + toInit + " | IBV_QP_QKEY; m &= ~IBV_QP_QKEY; a.qp_state = IBV_QPS_INIT; ibv_modify_qp(q, &a, m);": "RESET INIT 0x39",

	"a.qp_state = IBV_QPS_SQD; ibv_modify_qp(q, &a, IBV_QP_STATE); a.qp_state = IBV_QPS_RTS; ibv_modify_qp(q, &a, IBV_QP_STATE);": "RTS SQD 0x1; SQD RTS 0x1",

	"a.qp_state = IBV_QPS_INIT; ibv_modify_qp(q, &a, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);" +
		"a.qp_state = IBV_QPS_RTR; ibv_modify_qp(q, &a, IBV_QP_STATE);": "UD RESET INIT 0x71; UD INIT RTR 0x1",

	"t = ud ? IBV_QPT_UD : IBV_QPT_RC; // both\r ibv_modify_qp(q, &b, IBV_QP_ACCESS_FLAGS);" +
		"a.qp_state = IBV_QPS_RTS; ibv_modify_qp(q, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);": "0x8; RC RTR RTS 0x10e01",

	"i.qp_type = IBV_QPT_UC; i.comp_mask = IBV_QP_INIT_ATTR_PD; a.qp_state = IBV_QPS_INIT; ibv_modify_qp(q, &a, " + toInit + ");": "UC RESET INIT 0x39",

	"m = IBV_QP_STATE; if (ud) m |= IBV_QP_QKEY; else m |= IBV_QP_ACCESS_FLAGS; a.qp_state = IBV_QPS_INIT; ibv_modify_qp(q, &a, m);": "RESET INIT the mask is not judged: it depends on a branch",
	"m = IBV_QP_STATE; if (rc) { m |= IBV_QP_AV; } a.qp_state = IBV_QPS_RTR; ibv_modify_qp(q, &a, m);":                               "INIT RTR the mask is not judged: it depends on a branch",

	"switch (to) { case 1: a.qp_state = IBV_QPS_INIT; m = " + toInit + "; ibv_modify_qp(q, &a, m); break;" +
		"case 2: a.qp_state = IBV_QPS_RTR; m = " + toRTR + "; ibv_modify_qp(q, &a, m); }": both,
}

func TestEachCallIsReadByItself(t *testing.T) {
	for code, want := range programs {
		assert.Equal(t, want, asked(t, code), code)
	}
}
