/*
 * The data path. No type here holds a pointer, so cgo checks no argument, and a failure
 * travels in the result, so cgo does not fetch errno.
 */
#ifndef SIDEWAY_DATAPATH_H
#define SIDEWAY_DATAPATH_H

#include "abi.h"

/* A result has a count in its low half, and 0 or a positive errno in its high half. */
typedef uint64_t sw_result;

struct sw_post_and_poll_result {
	sw_result posted;
	sw_result polled;
};

/* What posting needs to know of a QP. */
struct sw_sender {
	uintptr_t qp;
	uint32_t extended_ops; /* bit n: opcode n goes through the ibv_wr_* calls */
	uint8_t datagram;      /* the QP is UD */
	uint8_t max_list;      /* the longest SGE list that those calls get */
};

enum { SW_MAX_LIST = 32 };

/* The flags of sw_poller.method. With none, a poll is just ibv_poll_cq. */
enum {
	SW_POLL_EXTENDED = 1 << 0, /* use ibv_start_poll and its readers */
	SW_POLL_RXE = 1 << 1,      /* work around Quirks.BrokenPolling */
};

/* What polling needs to know of a CQ. */
struct sw_poller {
	uintptr_t cq;
	uint32_t method;
	uint32_t datagrams; /* set atomically, once a UD QP may complete here */
};

sw_result sw_post_send(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
		       const struct sw_ibv_sge *sge, int *linked);
sw_result sw_post_recv(uintptr_t qp, struct sw_ibv_recv_wr *wr, int count, const struct sw_ibv_sge *sge, int *linked);
sw_result sw_post_srq_recv(uintptr_t srq, struct sw_ibv_recv_wr *wr, int count, const struct sw_ibv_sge *sge, int *linked);
sw_result sw_poll(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room);
sw_result sw_poll_timestamps(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room, uint64_t *ticks);
struct sw_post_and_poll_result sw_post_and_poll(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
						const struct sw_ibv_sge *sge, int *linked, const struct sw_poller *poller,
						struct sw_ibv_wc *wc, int room);
int sw_arm(uintptr_t cq, int solicited_only);
int sw_can_poll_extended(struct sw_ibv_cq *cq, uint64_t fields);
uint32_t sw_missing_builders(const struct sw_ibv_qp_ex *qp);

#endif
