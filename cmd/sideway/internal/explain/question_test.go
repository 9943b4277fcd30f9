//go:build !rxe && !model

package explain

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/rdma/rdma/sideway"
)

// asked returns the questions of a text, one after another.
func asked(t *testing.T, text string) string {
	t.Helper()
	questions, err := Parse(text)
	require.NoError(t, err, text)
	var all []string
	for _, q := range questions {
		all = append(all, strings.TrimSpace(q.String()+" "+q.Note))
	}
	return strings.Join(all, "; ")
}

var spellings = map[string]string{
	"rc init rtr":                           "RC INIT RTR",
	"UD: RESET -> INIT":                     "UD RESET INIT",
	"from init to rtr":                      "INIT RTR",
	"IBV_QPT_UC IBV_QPS_RTR IBV_QPS_RTS":    "UC RTR RTS",
	"ib_qps_rtr":                            "INIT RTR",
	"INIT2RTR_QP":                           "INIT RTR",
	"rst2init 57":                           "RESET INIT 0x39",
	"rts error":                             "RTS ERR",
	"raw_packet":                            "RawPacket",
	"init rtr attr_mask=0x129181u":          "INIT RTR 0x129181",
	"mask 1":                                "0x1",
	"0x39":                                  "0x39",
	"init State|Port":                       "RESET INIT 0x21",
	"init state,port":                       "RESET INIT 0x21",
	"state|port":                            "0x21",
	"init ibv_qp_state ibv_qp_port":         "RESET INIT 0x21",
	"rts IBV_QP_STATE | 0x10000":            "RTR RTS 0x10001",
	"rts IBV_QP_STATE | SQ_PSN | IBV_QP_AV": "RTR RTS 0x10081",
	"int flags = IBV_QP_STATE | /* IBV_QP_AV | */ \\\n IBV_QP_PORT; // port 2":                                         "0x21",
	"ud rc = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT);":                                                    "UD 0x21",
	"struct ibv_qp_attr a = {.qp_state = IBV_QPS_INIT, .port_num = 2};\nerr = ibv_modify_qp(q, &a, IBV_QP_STATE);":     "RESET INIT 0x1",
	"attr.qp_state = IBV_QPS_RTS; attr.timeout = 14; if (ibv_modify_qp(ctx->qp, &attr, IBV_QP_STATE|IBV_QP_SQ_PSN)) {": "RTR RTS 0x10001",

	"rtr a.qp_state = IBV_QPS_RTR; f(IBV_QP_STATE)":                           "INIT RTR 0x1",
	"sqd rts a.qp_state = IBV_QPS_RTS; f(IBV_QP_STATE)":                       "SQD RTS 0x1",
	"sqd a.qp_state = IBV_QPS_RTS; f(IBV_QP_STATE)":                           "SQD RTS 0x1",
	"a.qp_state = IBV_QPS_RTS; a.cur_qp_state = IBV_QPS_SQD; f(IBV_QP_STATE)": "SQD RTS 0x1",
	"a.sq_psn = lrand48() & 0xffffff; f(&a, IBV_QP_SQ_PSN) && g()":            "0x10000",
	"Failed to modify QP to RTR":                                              "INIT RTR",
	"ud failed to modify QP 289 to RTS, ret=22":                               "UD RTR RTS",
	"Failed to modify QP state to INIT":                                       "RESET INIT",

	"12":                                "status 12",
	"status 0xc":                        "status 12",
	"status wr_flush_err":               "status 5",
	"IBV_WC_RETRY_EXC_ERR":              "status 12",
	"wc.status == IB_WC_REM_ACCESS_ERR": "status 10",
	"Failed status transport retry counter exceeded (12) for wr_id 2":                         "status 12",
	"Failed status 12: wr_id 0 syndrom 0x81":                                                  "status 12",
	"NET/IB : Got completion from peer 192.0.2.7<4711> with status=5 opcode=0 vendor err 249": "status 5",
	"NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129":                  "status 12",
	"RNR retry count exceeded on mlx5_0:1/RoCE (synd 0x16 vend 0x87 hw_synd 0/0)":             "status 13",
	"Transport retry count exceeded on mlx5_0:1/IB (synd 0x15 vend 0x81 hw_synd 0/0)":         "status 12",
	"cq completion failed with wr_id 0 status 13 opcode 0 vender_err 87":                      "status 13",
	"Work Request Flushed Error":                                                              "status 5",
	"RECV for CQE 0x0000000012345678 failed with status local protection error (4)":           "status 4",
}

func TestSpellings(t *testing.T) {
	for text, want := range spellings {
		assert.Equal(t, want, asked(t, text), text)
	}
}

func TestEveryStatusIsFoundInALine(t *testing.T) {
	for s := sideway.StatusSuccess + 1; s.VerbsName() != ""; s++ {
		for _, name := range []string{s.String(), s.VerbsName()} {
			want := fmt.Sprint("status ", uint32(s))
			assert.Equal(t, want, asked(t, "poll 7 failed: "+name+" on QP 9"))
			assert.Equal(t, want, asked(t, "starting\ncompletion failed: "+name+"\n"))
		}
	}
}

func TestMistakes(t *testing.T) {
	for text, want := range map[string]string{
		" ":                                     "nothing to explain",
		"rc ud":                                 "one transport",
		"reset init rtr":                        "3 states",
		"rtr IBV_QP_STATE|IBV_QP_PATHMUT":       `"IBV_QP_PATHMUT" is no`,
		"rc int2 rtr IBV_QP_STATE":              `"int2" is no`,
		"rtr 0x100000000":                       "32-bit mask",
		"rtr -1":                                "give the mask's value",
		"rtr 1<<7":                              "give the mask's value",
		"IBV_QP_STATE & ~IBV_QP_AV":             "give the mask's value",
		"rtr IBV_QP_STATE & IBV_QP_AV":          "give the mask's value",
		"rtr 0x129181 - 0x80":                   "give the mask's value",
		"rts 0x12e01^1":                         "give the mask's value",
		"ibv_reg_mr failed with error 12":       `"ibv_reg_mr" is no`,
		"create failed, status=-12":             `"create" is no`,
		"RDMA_CM_EVENT_REJECTED (status 8)":     `"RDMA_CM_EVENT_REJECTED" is no`,
		"status 99":                             "not a completion status",
		"12:30:01 rtr":                          "several numbers",
		"[2027-01-03 10:00:01] node7: starting": `"node7" is no`,
		"job 7 started\njob 7 ended with status 1\nfatal error: out of disk":         "no line has",
		"node7:12 [0] WARN Call to ibv_modify_qp failed with error Invalid argument": "does not say which move",
		"ibv_modify_qp(qp, attr, mask);":                                             "mask is not set in this code",
		"ibv_modify_qp(qp, attr, IBV_QP_STATE | IBV_QP_PATHMUT);":                    `"IBV_QP_PATHMUT" is no`,
		strings.Repeat("1", MaxLen+1):                                                "over the limit",
	} {
		_, err := Parse(text)
		assert.ErrorContains(t, err, want, "%.40s", text)
	}
}

func FuzzParse(f *testing.F) {
	for text := range spellings {
		f.Add(text)
	}
	for text := range programs {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		questions, err := Parse(text)
		require.Equal(t, err == nil, len(questions) > 0)
		for _, q := range questions {
			require.NotEmpty(t, q.String()+q.Note)
			require.Contains(t, []int{0, 2}, len(q.States))
		}
	})
}
