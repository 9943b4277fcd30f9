/* Polling: what a provider's CPU does for each completion. */
#include <endian.h>

#include "null.h"

/* A poll's place in a CQ. */
struct cursor {
	const struct cqe *entries;
	uint32_t mask, consumed, produced;
};

/* take consumes the next CQE of a live QP, and frees its request's place in the queue. */
INLINE const struct cqe *take(struct cursor *at, uint64_t *id)
{
	while (at->consumed != at->produced) {
		const struct cqe *cqe = &at->entries[at->consumed++ & at->mask];
		struct qp *qp = qps[be32toh(cqe->qp_num) % MAX_QP];

		if (unlikely(!qp))
			continue;

		struct ring *ring = cqe->receive ? qp->receives : &qp->send;
		uint32_t index = be32toh(cqe->index);

		*id = ring->layout.ids[index & ring->layout.mask];
		ring->tail = index + 1;
		return cqe;
	}
	return NULL;
}

INLINE struct cursor cursor_of(struct cq *cq)
{
	return (struct cursor){ cq->entries, cq->size - 1, cq->consumed, __atomic_load_n(&cq->produced, __ATOMIC_ACQUIRE) };
}

static void end_poll(struct sw_ibv_cq_ex *verbs)
{
	struct cq *cq = (void *)verbs;

	cq->doorbell = htobe32(cq->consumed);
	pthread_spin_unlock(&cq->lock);
}

static int poll_cq(struct sw_ibv_cq *verbs, int room, struct sw_ibv_wc *wc)
{
	struct cq *cq = (void *)verbs;
	const struct cqe *cqe;
	int count = 0;

	pthread_spin_lock(&cq->lock);

	struct cursor at = cursor_of(cq);

	for (; count < room && (cqe = take(&at, &wc->wr_id)); count++, wc++) {
		wc->status = cqe->status;
		wc->opcode = cqe->opcode;
		wc->vendor_err = 0;
		wc->byte_len = be32toh(cqe->length);
		wc->qp_num = be32toh(cqe->qp_num);
		wc->wc_flags = cqe->flags;
		if (cqe->receive) {
			wc->imm_data = cqe->imm;
			wc->src_qp = be32toh(cqe->src_qp);
			wc->pkey_index = wc->slid = wc->sl = wc->dlid_path_bits = 0;
		}
	}
	cq->consumed = at.consumed;
	end_poll(&cq->verbs);
	return count;
}

static int next_poll(struct sw_ibv_cq_ex *verbs)
{
	struct cq *cq = (void *)verbs;
	struct cursor at = cursor_of(cq);

	cq->current = take(&at, &verbs->wr_id);
	cq->consumed = at.consumed;
	if (!cq->current)
		return ENOENT;
	verbs->status = cq->current->status;
	return 0;
}

static int start_poll(struct sw_ibv_cq_ex *verbs, struct sw_ibv_poll_cq_attr *attr)
{
	struct cq *cq = (void *)verbs;

	if (attr->comp_mask)
		return EINVAL;
	pthread_spin_lock(&cq->lock);
	if (!next_poll(verbs))
		return 0;
	pthread_spin_unlock(&cq->lock);
	return ENOENT;
}

#define READER(type, name, value) \
	static type name(struct sw_ibv_cq_ex *verbs) \
	{ \
		const struct cqe *cqe __attribute__((unused)) = ((struct cq *)verbs)->current; \
		return value; \
	}

READER(uint32_t, read_opcode, cqe->opcode)
READER(uint32_t, read_byte_len, be32toh(cqe->length))
READER(uint32_t, read_imm_data, cqe->imm)
READER(uint32_t, read_qp_num, be32toh(cqe->qp_num))
READER(uint32_t, read_src_qp, be32toh(cqe->src_qp))
READER(uint32_t, read_wc_flags, cqe->flags)
READER(uint64_t, read_completion_ts, ((struct cq *)verbs)->consumed)
READER(uint32_t, read_zero, 0)
READER(uint8_t, read_zero_byte, 0)

void set_cq_ops(struct sw_ibv_cq_ex *cq)
{
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_completion_ts = read_completion_ts;
	cq->read_vendor_err = cq->read_slid = read_zero;
	cq->read_sl = cq->read_dlid_path_bits = read_zero_byte;
}

static int req_notify_cq(struct sw_ibv_cq *verbs, int solicited_only)
{
	(void)solicited_only;
	((struct cq *)verbs)->armed = 1;
	return 0;
}

void set_poll_ops(struct sw_ibv_context_ops *ops)
{
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}
