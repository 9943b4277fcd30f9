//go:build rxe || model

#include <string.h>
#include <time.h>
#include <unistd.h>

#include "peer.h"

enum { PORT = 1, DEPTH = 8, PATIENCE_SECONDS = 60 };

const char *cpeer_open(struct cpeer *p, const char *device, int gid_index)
{
	struct ibv_device **list = ibv_get_device_list(NULL);
	if (!list)
		return "ibv_get_device_list";
	for (struct ibv_device **d = list; *d; d++)
		if (strcmp(ibv_get_device_name(*d), device) == 0)
			p->context = ibv_open_device(*d);
	ibv_free_device_list(list);
	if (!p->context)
		return "ibv_open_device";

	p->gid_index = gid_index;
	if (ibv_query_gid(p->context, PORT, gid_index, &p->gid))
		return "ibv_query_gid";
	struct ibv_port_attr port;
	if (ibv_query_port(p->context, PORT, &port))
		return "ibv_query_port";
	p->lid = port.lid;
	p->pd = ibv_alloc_pd(p->context);
	if (!p->pd)
		return "ibv_alloc_pd";
	p->cq = ibv_create_cq(p->context, 2 * DEPTH, NULL, NULL, 0);
	if (!p->cq)
		return "ibv_create_cq";
	struct ibv_qp_init_attr shape = {
		.qp_type = IBV_QPT_RC, .send_cq = p->cq, .recv_cq = p->cq, .sq_sig_all = 1,
		.cap = {.max_send_wr = DEPTH, .max_recv_wr = DEPTH, .max_send_sge = 1, .max_recv_sge = 1},
	};
	p->qp = ibv_create_qp(p->pd, &shape);
	return p->qp ? NULL : "ibv_create_qp";
}

const char *cpeer_connect(struct cpeer *p, const uint8_t gid[16], uint16_t lid, uint32_t qp_num, uint32_t psn)
{
	struct ibv_qp_attr a = {
		.port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = {.port_num = PORT, .dlid = lid, .is_global = 1, .grh = {.sgid_index = p->gid_index, .hop_limit = 64}},
		.path_mtu = IBV_MTU_1024, .dest_qp_num = qp_num, .rq_psn = psn, .min_rnr_timer = 12,
		.timeout = 16, .retry_cnt = 7, .rnr_retry = 7,
	};
	memcpy(a.ah_attr.grh.dgid.raw, gid, 16);

	a.qp_state = IBV_QPS_INIT;
	if (ibv_modify_qp(p->qp, &a, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS))
		return "the move to INIT";
	for (int i = 0; i < DEPTH; i++) {
		struct ibv_recv_wr empty = {0}, *bad;
		if (ibv_post_recv(p->qp, &empty, &bad))
			return "ibv_post_recv";
	}
	a.qp_state = IBV_QPS_RTR;
	if (ibv_modify_qp(p->qp, &a, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER))
		return "the move to RTR";
	a.qp_state = IBV_QPS_RTS;
	if (ibv_modify_qp(p->qp, &a, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC))
		return "the move to RTS";
	return NULL;
}

static const char *next(struct cpeer *p, struct ibv_wc *wc)
{
	for (time_t end = time(NULL) + PATIENCE_SECONDS; time(NULL) < end; usleep(1000)) {
		int n = ibv_poll_cq(p->cq, 1, wc);
		if (n < 0)
			return "ibv_poll_cq";
		if (n > 0)
			return wc->status == IBV_WC_SUCCESS ? NULL : ibv_wc_status_str(wc->status);
	}
	return "the wait for a completion";
}

const char *cpeer_send(struct cpeer *p, int write, const uint8_t imm[4])
{
	struct ibv_send_wr wr = {.opcode = write ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_SEND_WITH_IMM}, *bad;
	struct ibv_wc wc;
	memcpy(&wr.imm_data, imm, 4);
	return ibv_post_send(p->qp, &wr, &bad) ? "ibv_post_send" : next(p, &wc);
}

const char *cpeer_receive(struct cpeer *p, int *write, uint8_t imm[4])
{
	struct ibv_wc wc;
	const char *failure = next(p, &wc);
	if (failure)
		return failure;
	if (!(wc.opcode & IBV_WC_RECV) || !(wc.wc_flags & IBV_WC_WITH_IMM))
		return "the completion is no receive with immediate data";
	*write = wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
	memcpy(imm, &wc.imm_data, 4);
	return NULL;
}

void cpeer_close(struct cpeer *p)
{
	if (p->qp)
		ibv_destroy_qp(p->qp);
	if (p->cq)
		ibv_destroy_cq(p->cq);
	if (p->pd)
		ibv_dealloc_pd(p->pd);
	if (p->context)
		ibv_close_device(p->context);
}
