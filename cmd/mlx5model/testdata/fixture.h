/* What the two C programs here share: a QP that is its own peer, made with the real headers. */
#pragma once

#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ({ \
	__auto_type value = (condition); \
	if (!value) { \
		fprintf(stderr, "%s:%d: %s is false; errno is %d\n", __FILE__, __LINE__, #condition, errno); \
		exit(1); \
	} \
	value; \
})

enum {
	DEPTH = 16,
	REMOTE = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
	EVERYTHING = IBV_ACCESS_LOCAL_WRITE | REMOTE | IBV_ACCESS_MW_BIND,
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static _Alignas(4096) char memory[8192];

static void open_device(void)
{
	context = CHECK(ibv_open_device(CHECK(ibv_get_device_list(NULL))[0]));
	pd = CHECK(ibv_alloc_pd(context));
	channel = CHECK(ibv_create_comp_channel(context));
	cq = CHECK(ibv_create_cq(context, 4 * DEPTH, NULL, channel, 0));
	mr = CHECK(ibv_reg_mr(pd, memory, sizeof(memory), EVERYTHING));
}

static struct ibv_qp_init_attr usual_qp(enum ibv_qp_type type)
{
	return (struct ibv_qp_init_attr){ .send_cq = cq, .recv_cq = cq, .qp_type = type, .cap = { DEPTH, DEPTH, 1, 1, 0 } };
}

static struct ibv_ah_attr own_address(void)
{
	struct ibv_port_attr port;

	CHECK(!ibv_query_port(context, 1, &port));

	struct ibv_ah_attr address = { .dlid = port.lid, .port_num = 1, .is_global = 1, .grh.hop_limit = 1 };

	address.grh.sgid_index = port.link_layer == IBV_LINK_LAYER_ETHERNET ? 3 : 0;
	CHECK(!ibv_query_gid(context, 1, address.grh.sgid_index, &address.grh.dgid));
	return address;
}

/* The QP gives up on a silent peer in 3 ms, and on a missing receive after two more attempts. */
static struct ibv_qp *connect_to(struct ibv_qp *qp, uint32_t peer)
{
	bool datagram = qp->qp_type == IBV_QPT_UD;
	struct ibv_qp_attr attr = {
		.port_num = 1, .qp_access_flags = REMOTE, .qkey = 1,
		.ah_attr = own_address(), .path_mtu = IBV_MTU_1024, .dest_qp_num = peer, .max_dest_rd_atomic = 1, .min_rnr_timer = 1,
		.timeout = 8, .retry_cnt = 2, .rnr_retry = 2, .max_rd_atomic = 1,
	};
	int masks[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagram ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		[IBV_QPS_RTR] = datagram ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					       IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN |
				(datagram ? 0 : IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC),
	};

	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	return qp;
}

static struct ibv_qp *looped(struct ibv_qp_init_attr attr)
{
	struct ibv_qp *qp = CHECK(ibv_create_qp(pd, &attr));

	return connect_to(qp, qp->qp_num);
}

static struct ibv_wc next_completion(void)
{
	struct ibv_wc wc;
	int polled;

	while ((polled = ibv_poll_cq(cq, 1, &wc)) == 0)
		usleep(100);
	CHECK(polled == 1);
	return wc;
}

/* Any command makes the model answer the doorbells that were rung before it. */
static void settle(void)
{
	CHECK(!ibv_dealloc_pd(CHECK(ibv_alloc_pd(context))));
}
