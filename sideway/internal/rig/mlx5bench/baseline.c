//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

/*
 * The C that we compare with. It calls the provider through the same tables as the inline
 * ibv_post_send, ibv_wr_* and ibv_poll_cq of verbs.h, so it builds without that header.
 */
#include <errno.h>

#include "baseline.h"

/*
 * A real program knows its kind of request when it is compiled. So these functions take the
 * kind as a constant, and SPECIALISED makes one copy of its user for each kind.
 */
#define INLINE static inline __attribute__((always_inline))

struct kind {
	int operation, pieces, inlined, extended;
};

#define SPECIALISED_FOR(extended, function, work, ...) \
	((work)->operation == DATAGRAM	   ? function((struct kind){ DATAGRAM, 1, 0, extended }, work, __VA_ARGS__) : \
	 (work)->operation == SEND_RECEIVE ? function((struct kind){ SEND_RECEIVE, 1, 0, extended }, work, __VA_ARGS__) : \
	 (work)->operation == READ	   ? function((struct kind){ READ, 1, 0, extended }, work, __VA_ARGS__) : \
	 (work)->inlined		   ? function((struct kind){ WRITE, 1, 1, extended }, work, __VA_ARGS__) : \
	 (work)->pieces == 1		   ? function((struct kind){ WRITE, 1, 0, extended }, work, __VA_ARGS__) : \
					     function((struct kind){ WRITE, (work)->pieces, 0, extended }, work, __VA_ARGS__))
#define SPECIALISED(function, work, ...) \
	((work)->extended ? SPECIALISED_FOR(1, function, work, __VA_ARGS__) : SPECIALISED_FOR(0, function, work, __VA_ARGS__))

INLINE void gather(const struct work *work, struct sw_ibv_sge *sge, int pieces, int id)
{
	for (int i = 0; i < pieces; i++)
		sge[i] = (struct sw_ibv_sge){ work->local + (id + i) * MESSAGE, MESSAGE, work->lkey };
}

INLINE int send_classic(struct kind k, const struct work *work, struct sw_ibv_qp *qp, int first, int count)
{
	struct sw_ibv_send_wr wrs[MAX_BATCH], *bad;
	struct sw_ibv_sge sges[MAX_BATCH * MAX_PIECES];

	for (int i = 0; i < count; i++) {
		struct sw_ibv_send_wr *wr = &wrs[i];

		gather(work, &sges[i * k.pieces], k.pieces, first + i);
		wr->wr_id = first + i;
		wr->next = (uintptr_t)(wr + 1);
		wr->sg_list = (uintptr_t)&sges[i * k.pieces];
		wr->num_sge = k.pieces;
		wr->opcode = k.operation == WRITE ? SW_IBV_WR_RDMA_WRITE :
			     k.operation == READ  ? SW_IBV_WR_RDMA_READ :
						    SW_IBV_WR_SEND;
		wr->send_flags = SW_IBV_SEND_SIGNALED | (k.inlined ? SW_IBV_SEND_INLINE : 0);
		if (k.operation == WRITE || k.operation == READ) {
			wr->wr.rdma.remote_addr = work->remote + (first + i) * MESSAGE;
			wr->wr.rdma.rkey = work->rkey;
		} else if (k.operation == DATAGRAM) {
			wr->wr.ud.ah = work->ah;
			wr->wr.ud.remote_qpn = work->dest_qp;
			wr->wr.ud.remote_qkey = work->qkey;
		}
	}
	wrs[count - 1].next = 0;
	return qp->context->ops.post_send(qp, wrs, &bad);
}

INLINE int send_extended(struct kind k, const struct work *work, struct sw_ibv_qp_ex *qp, int first, int count)
{
	qp->wr_start(qp);
	for (int id = first; id < first + count; id++) {
		struct sw_ibv_sge sges[MAX_PIECES];

		qp->wr_id = id;
		qp->wr_flags = SW_IBV_SEND_SIGNALED | (k.inlined ? SW_IBV_SEND_INLINE : 0);
		if (k.operation == WRITE)
			qp->wr_rdma_write(qp, work->rkey, work->remote + id * MESSAGE);
		else if (k.operation == READ)
			qp->wr_rdma_read(qp, work->rkey, work->remote + id * MESSAGE);
		else
			qp->wr_send(qp);
		if (k.operation == DATAGRAM)
			qp->wr_set_ud_addr(qp, (void *)work->ah, work->dest_qp, work->qkey);
		if (k.inlined) {
			qp->wr_set_inline_data(qp, (void *)(work->local + id * MESSAGE), MESSAGE);
		} else if (k.pieces == 1) {
			qp->wr_set_sge(qp, work->lkey, work->local + id * MESSAGE, MESSAGE);
		} else {
			gather(work, sges, k.pieces, id);
			qp->wr_set_sge_list(qp, k.pieces, sges);
		}
	}
	return qp->wr_complete(qp);
}

INLINE int post_sends(struct kind k, const struct work *work, uintptr_t qp, int first, int count)
{
	return k.extended ? send_extended(k, work, (void *)qp, first, count) : send_classic(k, work, (void *)qp, first, count);
}

INLINE int post_receives(const struct work *work, uintptr_t handle, int first, int count)
{
	struct sw_ibv_recv_wr wrs[MAX_BATCH], *bad;
	struct sw_ibv_sge sges[MAX_BATCH];
	struct sw_ibv_srq *srq = (void *)work->srq;
	struct sw_ibv_qp *qp = (void *)handle;

	for (int i = 0; i < count; i++) {
		gather(work, &sges[i], 1, first + i);
		wrs[i] = (struct sw_ibv_recv_wr){ first + i, (uintptr_t)&wrs[i + 1], (uintptr_t)&sges[i], 1 };
	}
	wrs[count - 1].next = 0;
	return srq ? srq->context->ops.post_srq_recv(srq, wrs, &bad) : qp->context->ops.post_recv(qp, wrs, &bad);
}

/* On an extended CQ a C program reads only what it needs: here the id and the status. */
INLINE int poll(int extended, uintptr_t handle, struct sw_ibv_wc *wc, int room)
{
	struct sw_ibv_cq_ex *cq = (void *)handle;
	struct sw_ibv_poll_cq_attr attr = { 0 };
	int count = 0;

	if (!extended)
		return cq->_cq.context->ops.poll_cq(&cq->_cq, room, wc);

	int rc = cq->start_poll(cq, &attr);

	if (rc)
		return rc == ENOENT ? 0 : -1;
	do {
		wc[count].wr_id = cq->wr_id;
		wc[count].status = cq->status;
	} while (++count < room && !cq->next_poll(cq));
	cq->end_poll(cq);
	return count;
}

/* Polls a batch, and returns the sum of the ids of those that succeeded. */
INLINE uint64_t poll_and_sum(int extended, uintptr_t cq, int batch)
{
	struct sw_ibv_wc wc[MAX_BATCH];
	int count = poll(extended, cq, wc, batch);
	uint64_t sum = 0;

	for (int i = 0; i < count && !wc[i].status; i++)
		sum += wc[i].wr_id;
	return sum;
}

INLINE uint64_t loop(struct kind k, const struct work *shared, const uintptr_t *qps, int q, long rounds)
{
	const struct work work = *shared;
	uint64_t sum = 0;

	for (; rounds--; q = q + 1 == work.qp_count ? 0 : q + 1) {
		if (k.operation == SEND_RECEIVE && post_receives(&work, qps[q], 1, work.batch))
			return 0;
		if (post_sends(k, &work, qps[q], 1, work.batch))
			return 0;
		sum += poll_and_sum(k.extended, work.send_cq, work.batch);
		if (k.operation == SEND_RECEIVE)
			sum += poll_and_sum(k.extended, work.receive_cq, work.batch);
	}
	return sum;
}

uint64_t c_loop(const struct work *work, const uintptr_t *qps, int first_qp, long rounds)
{
	return SPECIALISED(loop, work, qps, first_qp, rounds);
}

long c_empty_polls(uintptr_t cq, int extended, long polls)
{
	struct sw_ibv_wc wc[16];
	long empty = 0;

	while (polls--)
		empty += poll(extended, cq, wc, 16) == 0;
	return empty;
}
