/*
 * Posting: what a provider's CPU does for each request, and in place of the hardware
 * the writing of a CQE. Hardware takes no lock for that, and neither do we: only one thread
 * at a time may post to the QPs of one CQ.
 */
#include <endian.h>
#include <string.h>
#include <unistd.h>

#include "null.h"

enum { FLUSHED = 5, RNR_RETRY_EXCEEDED = 13, RECV_WRITE_IMM = 129, WITH_GRH = 1 };

struct qp *qps[MAX_QP];

INLINE void *slot(struct layout layout, uint32_t index)
{
	return layout.entries + (size_t)(index & layout.mask) * layout.stride;
}

/* claim gives the entry at index to a request, unless the ring is full. */
INLINE void *claim(struct layout layout, uint32_t tail, uint32_t index, uint64_t id)
{
	if (unlikely(index - tail > layout.mask))
		return NULL;
	layout.ids[index & layout.mask] = id;
	return slot(layout, index);
}

INLINE uint32_t copy_segments(struct segment *to, const struct sw_ibv_sge *from, int count)
{
	uint32_t length = 0;

	for (int i = 0; i < count; i++) {
		to[i] = (struct segment){ htobe32(from[i].length), htobe32(from[i].lkey), htobe64(from[i].addr) };
		length += from[i].length;
	}
	return length;
}

INLINE struct cqe *cqe_at(const struct cq *cq, uint32_t index)
{
	return &cq->entries[index & (cq->size - 1)];
}

INLINE void publish(struct cq *cq, uint32_t produced)
{
	if (produced == cq->produced)
		return;
	__atomic_store_n(&cq->produced, produced, __ATOMIC_RELEASE);
	if (unlikely(cq->armed)) {
		cq->armed = 0;
		if (write(((struct channel *)cq->verbs._cq.channel)->writer, &cq->number, sizeof(cq->number)) < 0)
			null_set("lost_notification", 1);
	}
}

INLINE void complete(struct cq *cq, struct cqe cqe)
{
	*cqe_at(cq, cq->produced) = cqe;
	publish(cq, cq->produced + 1);
}

void flush_receives(struct qp *qp)
{
	struct ring *ring = &qp->own_receives;

	while (ring->taken != ring->head)
		complete(qp->recv_cq, (struct cqe){ .qp_num = qp->number, .index = htobe32(ring->taken++), .receive = 1, .status = FLUSHED });
}

/* deliver completes a receive at the peer, and returns the status of the send. */
INLINE int deliver(struct qp *qp, const struct wqe *wqe, uint32_t opcode, uint32_t length)
{
	int datagram = qp->verbs.qp_base.qp_type == TYPE_UD;
	struct qp *peer = qps[(datagram ? be32toh(wqe->dest_qp) : qp->dest_qp) % MAX_QP];

	if (!peer || peer->receives->taken == peer->receives->head)
		return qp->verbs.qp_base.qp_type == TYPE_RC ? RNR_RETRY_EXCEEDED : 0;

	complete(peer->recv_cq, (struct cqe){
		.qp_num = peer->number,
		.index = htobe32(peer->receives->taken++),
		.receive = 1,
		.opcode = opcode == SW_IBV_WR_RDMA_WRITE_WITH_IMM ? RECV_WRITE_IMM : SW_IBV_WC_RECV,
		.flags = (datagram ? WITH_GRH : 0) | (opcode == SW_IBV_WR_SEND_WITH_INV ? SW_IBV_WC_WITH_INV :
						      opcode == SW_IBV_WR_SEND ? 0 : SW_IBV_WC_WITH_IMM),
		.length = htobe32(length + (datagram ? GRH_SIZE : 0)),
		.imm = wqe->imm,
		.src_qp = wqe->qp_num,
	});
	return 0;
}

/* execute stands in for the hardware, which costs a CPU nothing. The top of a WQE's flags holds its length. */
INLINE void execute(struct qp *qp, uint32_t index, uint32_t head)
{
	static const uint8_t completes_as[] = { 1, 1, 0, 0, 2, 3, 4, 6, 5, 0 };
	const unsigned received = 1 << SW_IBV_WR_SEND | 1 << SW_IBV_WR_SEND_WITH_IMM | 1 << SW_IBV_WR_SEND_WITH_INV |
				  1 << SW_IBV_WR_RDMA_WRITE_WITH_IMM;
	const struct layout layout = qp->send.layout;
	const int flushed = qp->state == STATE_ERR ? FLUSHED : 0;
	struct cq *cq = qp->send_cq;
	struct cqe *entries = cq->entries;
	uint32_t produced = cq->produced, mask = cq->size - 1;

	for (; index != head; index++) {
		const struct wqe *wqe = slot(layout, index);
		uint32_t opcode = be32toh(wqe->opcode), flags = wqe->flags;
		int status = flushed;

		if (received >> opcode & 1 && !flushed) {
			publish(cq, produced);
			status = deliver(qp, wqe, opcode, flags >> 8);
			produced = cq->produced;
		}
		if (!(flags & SW_IBV_SEND_SIGNALED) && !status)
			continue;

		struct cqe *cqe = &entries[produced++ & mask];

		cqe->qp_num = wqe->qp_num;
		cqe->index = htobe32(index);
		cqe->length = htobe32(flags >> 8);
		cqe->opcode = completes_as[opcode];
		cqe->status = status;
		cqe->receive = cqe->flags = 0;
	}
	publish(cq, produced);
}

INLINE void ring_doorbell(struct qp *qp, uint32_t head)
{
	uint32_t index = qp->send.head;

	qp->send.head = head;
	__atomic_thread_fence(__ATOMIC_RELEASE);
	qp->send.doorbell = htobe32(head);
	execute(qp, index, head);
}

INLINE void set_header(struct qp *qp, struct wqe *wqe, uint32_t opcode, uint32_t flags, uint32_t imm)
{
	wqe->opcode = htobe32(opcode);
	wqe->qp_num = qp->number;
	wqe->flags = flags;
	wqe->imm = imm;
}

INLINE void set_target(struct wqe *wqe, uint64_t addr, uint32_t key)
{
	wqe->remote_addr = htobe64(addr);
	wqe->key = htobe32(key);
}

INLINE void set_destination(struct wqe *wqe, struct sw_ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
	set_target(wqe, ((struct ah *)ah)->route, qkey);
	wqe->dest_qp = htobe32(qp_num);
}

INLINE int append_inline(struct qp *qp, struct wqe *wqe, uintptr_t addr, size_t length)
{
	uint32_t used = wqe->flags >> 8;

	if (used + length > qp->attr.cap.max_inline_data)
		return ENOMEM;
	memcpy((char *)wqe->data + used, (void *)addr, length);
	wqe->flags += length << 8;
	return 0;
}

INLINE int set_segments(struct qp *qp, struct wqe *wqe, const struct sw_ibv_sge *sge, size_t count)
{
	if (count > qp->send.max_sge)
		return ENOMEM;
	wqe->flags += copy_segments(wqe->data, sge, count) << 8;
	return 0;
}

static int post_send(struct sw_ibv_qp *verbs, struct sw_ibv_send_wr *wr, struct sw_ibv_send_wr **bad)
{
	struct qp *qp = (void *)verbs;
	int failure = 0;

	pthread_spin_lock(&qp->send.lock);

	const struct layout layout = qp->send.layout;
	uint32_t head = qp->send.head, tail = qp->send.tail;

	for (; wr; wr = (void *)wr->next, head++) {
		const struct sw_ibv_sge *sge = (void *)wr->sg_list;
		struct wqe *wqe = claim(layout, tail, head, wr->wr_id);

		if (!wqe) {
			failure = ENOMEM;
			break;
		}
		set_header(qp, wqe, wr->opcode, wr->send_flags, wr->imm_data);
		if (verbs->qp_type == TYPE_UD)
			set_destination(wqe, (void *)wr->wr.ud.ah, wr->wr.ud.remote_qpn, wr->wr.ud.remote_qkey);
		else
			set_target(wqe, wr->wr.rdma.remote_addr, wr->wr.rdma.rkey);
		if (wr->send_flags & SW_IBV_SEND_INLINE)
			for (int i = 0; i < wr->num_sge && !failure; i++)
				failure = append_inline(qp, wqe, sge[i].addr, sge[i].length);
		else
			failure = set_segments(qp, wqe, sge, wr->num_sge);
		if (failure)
			break;
	}
	if (failure)
		*bad = wr;
	ring_doorbell(qp, head);
	pthread_spin_unlock(&qp->send.lock);
	return failure;
}

static void wr_start(struct sw_ibv_qp_ex *verbs)
{
	struct qp *qp = (void *)verbs;

	pthread_spin_lock(&qp->send.lock);
	qp->cursor = qp->send.head;
	qp->failure = 0;
}

static void wr_abort(struct sw_ibv_qp_ex *verbs)
{
	pthread_spin_unlock(&((struct qp *)verbs)->send.lock);
}

static int wr_complete(struct sw_ibv_qp_ex *verbs)
{
	struct qp *qp = (void *)verbs;
	int failure = qp->failure;

	if (!failure)
		ring_doorbell(qp, qp->cursor);
	pthread_spin_unlock(&qp->send.lock);
	return failure;
}

INLINE void begin(struct sw_ibv_qp_ex *verbs, uint32_t opcode, uint32_t imm, uint32_t rkey, uint64_t addr)
{
	struct qp *qp = (void *)verbs;
	struct wqe *wqe = claim(qp->send.layout, qp->send.tail, qp->cursor, verbs->wr_id);

	if (!wqe) {
		qp->failure = ENOMEM;
		return;
	}
	qp->cursor++;
	qp->building = wqe;
	set_header(qp, wqe, opcode, verbs->wr_flags, imm);
	set_target(wqe, addr, rkey);
}

static void wr_write(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	begin(qp, SW_IBV_WR_RDMA_WRITE, 0, rkey, addr);
}

static void wr_write_imm(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint32_t imm)
{
	begin(qp, SW_IBV_WR_RDMA_WRITE_WITH_IMM, imm, rkey, addr);
}

static void wr_read(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	begin(qp, SW_IBV_WR_RDMA_READ, 0, rkey, addr);
}

static void wr_send(struct sw_ibv_qp_ex *qp)
{
	begin(qp, SW_IBV_WR_SEND, 0, 0, 0);
}

static void wr_send_imm(struct sw_ibv_qp_ex *qp, uint32_t imm)
{
	begin(qp, SW_IBV_WR_SEND_WITH_IMM, imm, 0, 0);
}

static void wr_send_inv(struct sw_ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, SW_IBV_WR_SEND_WITH_INV, rkey, 0, 0);
}

static void wr_local_inv(struct sw_ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, SW_IBV_WR_LOCAL_INV, rkey, 0, 0);
}

static void wr_compare_swap(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare, uint64_t swap)
{
	begin(qp, SW_IBV_WR_ATOMIC_CMP_AND_SWP, compare ^ swap, rkey, addr);
}

static void wr_fetch_add(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t add)
{
	begin(qp, SW_IBV_WR_ATOMIC_FETCH_AND_ADD, add, rkey, addr);
}

static void wr_set_ud_addr(struct sw_ibv_qp_ex *verbs, struct sw_ibv_ah *ah, uint32_t qp_num, uint32_t qkey)
{
	struct qp *qp = (void *)verbs;

	if (!qp->failure)
		set_destination(qp->building, ah, qp_num, qkey);
}

static void wr_set_sge_list(struct sw_ibv_qp_ex *verbs, size_t count, const struct sw_ibv_sge *sge)
{
	struct qp *qp = (void *)verbs;

	if (!qp->failure)
		qp->failure = set_segments(qp, qp->building, sge, count);
}

static void wr_set_sge(struct sw_ibv_qp_ex *verbs, uint32_t lkey, uint64_t addr, uint32_t length)
{
	struct qp *qp = (void *)verbs;

	if (!qp->failure)
		qp->failure = set_segments(qp, qp->building, &(struct sw_ibv_sge){ addr, length, lkey }, 1);
}

static void wr_set_inline_list(struct sw_ibv_qp_ex *verbs, size_t count, const struct sw_ibv_data_buf *list)
{
	struct qp *qp = (void *)verbs;

	for (size_t i = 0; i < count && !qp->failure; i++)
		qp->failure = append_inline(qp, qp->building, list[i].addr, list[i].length);
}

static void wr_set_inline(struct sw_ibv_qp_ex *verbs, void *addr, size_t length)
{
	struct qp *qp = (void *)verbs;

	if (!qp->failure)
		qp->failure = append_inline(qp, qp->building, (uintptr_t)addr, length);
}

void set_qp_ops(struct sw_ibv_qp_ex *qp)
{
	qp->wr_start = wr_start;
	qp->wr_abort = wr_abort;
	qp->wr_complete = wr_complete;
	qp->wr_rdma_write = wr_write;
	qp->wr_rdma_write_imm = wr_write_imm;
	qp->wr_rdma_read = wr_read;
	qp->wr_send = wr_send;
	qp->wr_send_imm = wr_send_imm;
	qp->wr_send_inv = wr_send_inv;
	qp->wr_local_inv = wr_local_inv;
	qp->wr_atomic_cmp_swp = wr_compare_swap;
	qp->wr_atomic_fetch_add = wr_fetch_add;
	qp->wr_set_ud_addr = wr_set_ud_addr;
	qp->wr_set_sge = wr_set_sge;
	qp->wr_set_sge_list = wr_set_sge_list;
	qp->wr_set_inline_data = wr_set_inline;
	qp->wr_set_inline_data_list = wr_set_inline_list;
}

INLINE int post_receives(struct ring *ring, struct sw_ibv_recv_wr *wr, struct sw_ibv_recv_wr **bad)
{
	pthread_spin_lock(&ring->lock);

	uint32_t head = ring->head;

	for (; wr; wr = (void *)wr->next, head++) {
		struct segment *entry = claim(ring->layout, ring->tail, head, wr->wr_id);

		if (!entry || (uint32_t)wr->num_sge > ring->max_sge) {
			*bad = wr;
			break;
		}
		copy_segments(entry, (void *)wr->sg_list, wr->num_sge);
	}
	ring->head = head;
	__atomic_thread_fence(__ATOMIC_RELEASE);
	ring->doorbell = htobe32(head);
	pthread_spin_unlock(&ring->lock);
	return wr ? ENOMEM : 0;
}

static int post_recv(struct sw_ibv_qp *verbs, struct sw_ibv_recv_wr *wr, struct sw_ibv_recv_wr **bad)
{
	struct qp *qp = (void *)verbs;
	int failure = post_receives(&qp->own_receives, wr, bad);

	if (qp->state == STATE_ERR)
		flush_receives(qp);
	return failure;
}

static int post_srq_recv(struct sw_ibv_srq *verbs, struct sw_ibv_recv_wr *wr, struct sw_ibv_recv_wr **bad)
{
	return post_receives(&((struct srq *)verbs)->ring, wr, bad);
}

void set_queue_ops(struct sw_ibv_context_ops *ops)
{
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->post_srq_recv = post_srq_recv;
}
