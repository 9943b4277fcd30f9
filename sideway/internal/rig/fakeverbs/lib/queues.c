/* Posting and polling. A request completes as it is posted, and so does the receive that it meets. */
#include <unistd.h>

#include "fake.h"

enum { WITH_GRH = 1 };

struct qp *qps[MAX_QP];

static void complete(struct cq *cq, struct sw_ibv_wc wc, struct queue *queue, uint32_t position)
{
	struct channel *channel = (void *)cq->verbs._cq.channel;

	cq->entries[cq->produced++ % MAX_CQE] = (struct completion){ wc, queue, position };
	if (cq->armed && write(channel->writer, &cq->number, sizeof(cq->number)) < 0)
		abort();
	cq->armed = 0;
}

static void deliver(struct qp *qp, const struct request *request)
{
	int datagram = qp->verbs.qp_base.qp_type == TYPE_UD;
	struct qp *peer = qps[(datagram ? request->dest_qp : qp->attr.dest_qp_num) % MAX_QP];

	if (!peer || peer->received == peer->receives.posted)
		return;

	struct sw_ibv_wc wc = {
		.wr_id = peer->receive_ids[peer->received++ % MAX_DEPTH],
		.opcode = SW_IBV_WC_RECV,
		.byte_len = request->length + (datagram ? GRH_SIZE : 0),
		.imm_data = request->imm,
		.qp_num = peer->verbs.qp_base.qp_num,
		.wc_flags = (datagram ? WITH_GRH : 0) | (request->opcode == SW_IBV_WR_SEND_WITH_IMM ? SW_IBV_WC_WITH_IMM : 0),
	};

	complete(peer->recv_cq, wc, &peer->receives, peer->received);
}

static void execute(struct qp *qp, const struct request *request)
{
	static const uint8_t completes_as[] = { 1, 1, 0, 0, 2, 3, 4, 6, 5, 0 };
	struct sw_ibv_wc wc = { .wr_id = request->id, .opcode = completes_as[request->opcode], .qp_num = qp->verbs.qp_base.qp_num };

	fake_set("request.length", request->length);
	qp->sends.posted++;
	if (wc.opcode == SW_IBV_WC_SEND)
		deliver(qp, request);
	if (request->flags & SW_IBV_SEND_SIGNALED)
		complete(qp->send_cq, wc, &qp->sends, qp->sends.posted);
}

static uint32_t room(const struct queue *queue)
{
	return queue->depth - (queue->posted - queue->polled);
}

static uint32_t length_of(const struct sw_ibv_sge *list, size_t count)
{
	uint32_t length = 0;

	if (!count && fake_get("reads.first_element"))
		count = 1;
	while (count--)
		length += list[count].length;
	return length;
}

static int post_send(struct sw_ibv_qp *verbs, struct sw_ibv_send_wr *wr, struct sw_ibv_send_wr **bad)
{
	struct qp *qp = (void *)verbs;

	for (; wr && room(&qp->sends); wr = (void *)wr->next) {
		uint32_t length = length_of((void *)wr->sg_list, wr->num_sge);

		execute(qp, &(struct request){ wr->wr_id, wr->opcode, wr->send_flags, wr->imm_data, length, wr->wr.ud.remote_qpn });
	}
	*bad = wr;
	return wr ? ENOMEM : 0;
}

static int post_recv(struct sw_ibv_qp *verbs, struct sw_ibv_recv_wr *wr, struct sw_ibv_recv_wr **bad)
{
	struct qp *qp = (void *)verbs;

	for (; wr && room(&qp->receives); wr = (void *)wr->next) {
		fake_set("receive.length", length_of((void *)wr->sg_list, wr->num_sge));
		qp->receive_ids[qp->receives.posted++ % MAX_DEPTH] = wr->wr_id;
	}
	*bad = wr;
	return wr ? ENOMEM : 0;
}

static void drop_list(struct sw_ibv_qp_ex *verbs)
{
	((struct qp *)verbs)->built = 0;
}

static int wr_complete(struct sw_ibv_qp_ex *verbs)
{
	struct qp *qp = (void *)verbs;

	if (qp->built > room(&qp->sends))
		abort(); /* the core offers these calls only what fits */
	for (uint32_t i = 0; i < qp->built; i++)
		execute(qp, &qp->building[i]);
	return 0;
}

static void begin(struct sw_ibv_qp_ex *verbs, uint32_t opcode, uint32_t imm)
{
	struct qp *qp = (void *)verbs;

	qp->building[qp->built++] = (struct request){ .id = verbs->wr_id, .opcode = opcode, .flags = verbs->wr_flags, .imm = imm };
}

static struct request *newest(struct sw_ibv_qp_ex *verbs)
{
	struct qp *qp = (void *)verbs;

	return &qp->building[qp->built - 1];
}

static void wr_write(struct sw_ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	begin(qp, SW_IBV_WR_RDMA_WRITE, 0);
}

static void wr_send(struct sw_ibv_qp_ex *qp)
{
	begin(qp, SW_IBV_WR_SEND, 0);
}

static void wr_send_imm(struct sw_ibv_qp_ex *qp, uint32_t imm)
{
	begin(qp, SW_IBV_WR_SEND_WITH_IMM, imm);
}

static void wr_local_inv(struct sw_ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, SW_IBV_WR_LOCAL_INV, rkey);
}

static void wr_set_sge(struct sw_ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	newest(qp)->length = length;
}

static void wr_set_sge_list(struct sw_ibv_qp_ex *qp, size_t count, const struct sw_ibv_sge *list)
{
	newest(qp)->length = length_of(list, count);
}

static void wr_set_inline(struct sw_ibv_qp_ex *qp, void *addr, size_t length)
{
	newest(qp)->length = length;
}

static void wr_set_inline_list(struct sw_ibv_qp_ex *qp, size_t count, const struct sw_ibv_data_buf *list)
{
	while (count--)
		newest(qp)->length += list[count].length;
}

/* It has only the calls that the tests use. */
void set_qp_ops(struct sw_ibv_qp_ex *qp)
{
	qp->wr_start = drop_list;
	qp->wr_abort = drop_list;
	qp->wr_complete = wr_complete;
	qp->wr_rdma_write = wr_write;
	qp->wr_send = wr_send;
	qp->wr_send_imm = wr_send_imm;
	qp->wr_local_inv = wr_local_inv;
	qp->wr_set_sge = wr_set_sge;
	qp->wr_set_sge_list = wr_set_sge_list;
	qp->wr_set_inline_data = wr_set_inline;
	qp->wr_set_inline_data_list = wr_set_inline_list;
}

static int poll_cq(struct sw_ibv_cq *verbs, int most, struct sw_ibv_wc *wc)
{
	struct cq *cq = (void *)verbs;
	int count = 0;

	while (count < most && cq->consumed != cq->produced) {
		const struct completion *next = &cq->entries[cq->consumed++ % MAX_CQE];

		next->queue->polled = next->position;
		wc[count++] = next->wc;
	}
	return count;
}

static int next_poll(struct sw_ibv_cq_ex *verbs)
{
	struct sw_ibv_wc *current = &((struct cq *)verbs)->current;

	if (!poll_cq(&verbs->_cq, 1, current))
		return ENOENT;
	verbs->wr_id = current->wr_id;
	verbs->status = current->status;
	return 0;
}

static int start_poll(struct sw_ibv_cq_ex *verbs, struct sw_ibv_poll_cq_attr *attr)
{
	return next_poll(verbs);
}

static void end_poll(struct sw_ibv_cq_ex *verbs)
{
}

#define READER(name, field) \
	static __typeof__(((struct sw_ibv_cq_ex *)0)->read_##name(0)) read_##name(struct sw_ibv_cq_ex *cq) \
	{ \
		return ((struct cq *)cq)->current.field; \
	}

READER(opcode, opcode)
READER(vendor_err, vendor_err)
READER(byte_len, byte_len)
READER(imm_data, imm_data)
READER(qp_num, qp_num)
READER(src_qp, src_qp)
READER(wc_flags, wc_flags)
READER(slid, slid)
READER(sl, sl)
READER(dlid_path_bits, dlid_path_bits)
READER(completion_ts, wr_id)

void set_cq_ops(struct sw_ibv_cq_ex *cq)
{
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_vendor_err = read_vendor_err;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	cq->read_completion_ts = read_completion_ts;
}

static int req_notify_cq(struct sw_ibv_cq *verbs, int solicited_only)
{
	((struct cq *)verbs)->armed = 1;
	return 0;
}

void set_queue_ops(struct sw_ibv_context_ops *ops)
{
	ops->post_send = post_send;
	ops->post_recv = post_recv;
	ops->poll_cq = poll_cq;
	ops->req_notify_cq = req_notify_cq;
}
