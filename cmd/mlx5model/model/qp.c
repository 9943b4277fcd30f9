/* Queue pairs: their creation, their numbers, and their move to the error state. */
#include "verbs.h"

enum { FIRST_NUMBER = 0x100 };

/* Enhanced connection establishment: a version in the top four bits, and two options of no effect. */
const uint32_t ece_supported = 1 << 28 | 3;

static LIST_HEAD(, qp) buckets[1 << 14];
static uint32_t numbers_given[MAX_DEVICES];

struct qp *qp_find(const struct device *device, uint32_t number)
{
	struct qp *qp;

	LIST_FOREACH(qp, &buckets[number % COUNT(buckets)], number_link)
		if (qp->number == number && device_of(qp) == device)
			return qp;
	return NULL;
}

bool qp_number_was_given(const struct device *device, uint32_t number)
{
	return number - FIRST_NUMBER < numbers_given[device->index];
}

static uint32_t next_number(const struct device *device)
{
	uint32_t number;

	do
		number = FIRST_NUMBER + numbers_given[device->index]++ % (MASK_24 - FIRST_NUMBER);
	while (qp_find(device, number));
	return number;
}

/* qp_complete fills in what all of a QP's completions have in common, and delivers one. */
void qp_complete(struct qp *qp, struct cq *cq, struct forecast *forecast, struct long_cqe *entry)
{
	entry->cqe.user_index = htobe32(qp->user_index);
	entry->cqe.opcode_and_qp |= htobe32(qp->number);
	if (timing_observe(qp, forecast, entry))
		return;
	if (entry->cqe.syndrome == SUCCESS)
		entry->cqe.timestamp = htobe64(now());
	if (!cq_push(cq, entry) && qp->state != ERR) {
		object_raise(&qp->object, EVENT_QP_FATAL);
		qp_fail(qp);
	}
}

static void flush_sends(struct timer *timer)
{
	requester_run(CONTAINER(timer, struct qp, send.retry_timer));
}

/* qp_fail may be called in the middle of a request, so the sends are flushed from a timer. */
void qp_fail(struct qp *qp)
{
	if (qp->state == ERR)
		return;
	qp->state = ERR;
	qp->send.retrying = false;
	timer_start(&qp->send.retry_timer, 0, flush_sends);
	receives_flush(qp);
	if (qp->srq)
		object_raise(&qp->object, EVENT_LAST_RECEIVE);
}

/* qp_reset drops the work in both queues with no completion. */
void qp_reset(struct qp *qp)
{
	timer_stop(&qp->send.retry_timer);
	timer_stop(&qp->receive.flush_timer);
	timing_forget(&qp->send.forecast);
	timing_forget(&qp->receive.forecast);
	uar_forget_doorbells(qp->uar, qp->number);
	qp->state = RESET;
	qp->attributes = (struct ib_uverbs_modify_qp){ 0 };
	qp->established = false;
	qp->send = (typeof(qp->send)){ .ring = qp->send.ring, .blocks = qp->send.blocks };
	qp->receive.posted = 0;
	qp->receive.next = 0;
}

static void qp_destroy(struct object *object)
{
	struct qp *qp = (struct qp *)object;

	qp_reset(qp);
	qp_detach_groups(qp);
	LIST_REMOVE(qp, number_link);
	LIST_REMOVE(qp, uar_link);
	qp->uar->object.users--;
	qp->pd->users--;
	qp->send_cq->object.users--;
	qp->receive_cq->object.users--;
	if (qp->srq)
		qp->srq->object.users--;
}

static bool is_ring_size(uint32_t entries)
{
	return entries == 0 || (is_power_of_two(entries) && entries <= MAX_RING);
}

/*
 * Small messages come inside their completion (scatter to CQE), and the poll copies them out.
 * For the results of reads and atomics, the kernel turns that on only if every request is signaled.
 */
static void choose_data_in_cqe(struct qp *qp, uint32_t flags)
{
	if (!(flags & MLX5_QP_FLAG_SCATTER_CQE) || qp->type == IB_UVERBS_QPT_UD)
		return;
	qp->receive_data_in_cqe = qp->receive_cq->entry_size / 2;
	if (qp->type == IB_UVERBS_QPT_RC && (qp->signals_all || flags & MLX5_QP_FLAG_ALLOW_SCATTER_CQE) &&
	    qp->send_cq->entry_size == sizeof(struct cqe))
		qp->send_data_in_cqe = sizeof(struct cqe) / 2;
}

/* The receive ring comes first in the QP's buffer. */
static void place_rings(struct qp *qp, const struct mlx5_ib_create_qp *driver_in)
{
	qp->records = driver_in->db_addr;
	qp->signed_receives = driver_in->flags & MLX5_QP_FLAG_SIGNATURE;
	qp->receive.ring = driver_in->buf_addr;
	qp->receive.entries = driver_in->rq_wqe_count;
	qp->receive.entry_size = 1 << driver_in->rq_wqe_shift;
	qp->send.ring = qp->receive.ring + qp->receive.entries * qp->receive.entry_size;
	qp->send.blocks = driver_in->sq_wqe_count;
}

int create_qp(struct command *command)
{
	const struct ib_uverbs_ex_create_qp *in = command->in;
	const struct mlx5_ib_create_qp *driver_in = command->driver_in;
	struct ib_uverbs_ex_create_qp_resp *out = command->out;
	struct mlx5_ib_create_qp_resp *driver_out = command->driver_out;
	struct context *context = command->context;
	struct object *pd = object_find(context, KIND_PD, in->pd_handle);
	struct cq *send_cq = object_find(context, KIND_CQ, in->send_cq_handle);
	struct cq *receive_cq = object_find(context, KIND_CQ, in->recv_cq_handle);
	struct srq *srq = in->is_srq ? object_find(context, KIND_SRQ, in->srq_handle) : NULL;

	if (in->qp_type < IB_UVERBS_QPT_RC || in->qp_type > IB_UVERBS_QPT_UD || in->create_flags)
		return -EOPNOTSUPP;
	if (!pd || !send_cq || !receive_cq || (in->is_srq && !srq))
		return -EINVAL;
	if (!is_ring_size(driver_in->sq_wqe_count) || !is_ring_size(driver_in->rq_wqe_count) ||
	    driver_in->rq_wqe_shift > __builtin_ctz(MAX_RECEIVE_SIZE))
		return -EINVAL;

	struct uar *uar = uar_attach(context, driver_in->bfreg_index);

	if (!uar)
		return -EINVAL;

	struct qp *qp = object_create(context, KIND_QP, sizeof(*qp), qp_destroy);

	qp->object.user_handle = in->user_handle;
	qp->number = next_number(context->device);
	qp->user_index = driver_in->uidx;
	qp->type = in->qp_type;
	qp->signals_all = in->sq_sig_all;
	qp->pd = pd;
	qp->send_cq = send_cq;
	qp->receive_cq = receive_cq;
	qp->srq = srq;
	qp->uar = uar;
	pd->users++;
	send_cq->object.users++;
	receive_cq->object.users++;
	if (srq)
		srq->object.users++;
	place_rings(qp, driver_in);
	choose_data_in_cqe(qp, driver_in->flags);
	LIST_INSERT_HEAD(&buckets[qp->number % COUNT(buckets)], qp, number_link);
	LIST_INSERT_HEAD(&uar->qps, qp, uar_link);

	out->base = (struct ib_uverbs_create_qp_resp){
		.qp_handle = qp->object.handle,
		.qpn = qp->number,
		.max_send_wr = in->max_send_wr,
		.max_recv_wr = in->max_recv_wr,
		.max_send_sge = in->max_send_sge,
		.max_recv_sge = in->max_recv_sge,
		.max_inline_data = in->max_inline_data,
	};
	out->response_length = sizeof(*out);
	driver_out->ece_options = driver_in->ece_options ? ece_supported : 0;
	return 0;
}

int query_qp(struct command *command)
{
	const struct ib_uverbs_query_qp *in = command->in;
	struct ib_uverbs_query_qp_resp *out = command->out;
	struct qp *qp = object_find(command->context, KIND_QP, in->qp_handle);

	if (!qp)
		return -EINVAL;

	const struct ib_uverbs_modify_qp *set = &qp->attributes;

	qp->kernel_state = qp->state;
	*out = (struct ib_uverbs_query_qp_resp){
		.dest = set->dest,
		.alt_dest = set->alt_dest,
		.max_recv_wr = qp->receive.entries,
		.max_recv_sge = qp->receive.entry_size / SEGMENT_SIZE - qp->signed_receives,
		.qkey = set->qkey,
		.rq_psn = set->rq_psn,
		.sq_psn = set->sq_psn,
		.dest_qp_num = set->dest_qp_num,
		.qp_access_flags = qp_remote_access(qp),
		.pkey_index = set->pkey_index,
		.alt_pkey_index = set->alt_pkey_index,
		.qp_state = qp->state,
		.cur_qp_state = qp->state,
		.path_mtu = qp->type == IB_UVERBS_QPT_UD && qp->state != RESET ? MTU_4096 : set->path_mtu,
		.path_mig_state = set->path_mig_state,
		.max_rd_atomic = round_up_to_power_of_two(set->max_rd_atomic), /* the NIC keeps its logarithm */
		.max_dest_rd_atomic = round_up_to_power_of_two(set->max_dest_rd_atomic),
		.min_rnr_timer = set->min_rnr_timer,
		.port_num = set->port_num,
		.timeout = set->timeout,
		.retry_cnt = set->retry_cnt,
		.rnr_retry = set->rnr_retry,
		.alt_port_num = set->alt_port_num,
		.alt_timeout = set->alt_timeout,
		.sq_sig_all = qp->signals_all,
	};
	return 0;
}

/* A QP that may answer no reads at once allows neither reads nor atomics. */
unsigned qp_remote_access(const struct qp *qp)
{
	unsigned possible = IB_UVERBS_ACCESS_REMOTE_WRITE;

	if (qp->attributes.max_dest_rd_atomic)
		possible |= IB_UVERBS_ACCESS_REMOTE_READ | IB_UVERBS_ACCESS_REMOTE_ATOMIC;
	return qp->attributes.qp_access_flags & possible;
}

int destroy_qp(struct command *command)
{
	const struct ib_uverbs_destroy_qp *in = command->in;
	struct ib_uverbs_destroy_qp_resp *out = command->out;

	return object_destroy(command->context, KIND_QP, in->qp_handle, &out->events_reported);
}
