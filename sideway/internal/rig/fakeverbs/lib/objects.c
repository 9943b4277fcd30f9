/* The objects on the device. Calls record their arguments, and check next to nothing. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include "fake.h"

static void *refuse(int reason)
{
	errno = reason;
	return NULL;
}

static int release(void *object)
{
	int rc = failure("fail.destroy");

	if (!rc)
		free(object);
	return rc;
}

static uint32_t new_key(void)
{
	static uint32_t last;

	return __atomic_add_fetch(&last, 1 << 8, __ATOMIC_RELAXED);
}

struct sw_ibv_pd *ibv_alloc_pd(struct sw_ibv_context *context)
{
	if (fake_get("fail.alloc_pd"))
		return refuse(fake_get("errno"));

	struct sw_ibv_pd *pd = allocate(sizeof(*pd));

	pd->context = context;
	return pd;
}

int ibv_dealloc_pd(struct sw_ibv_pd *pd)
{
	return release(pd);
}

static struct sw_ibv_mr *new_mr(struct sw_ibv_pd *pd, unsigned access)
{
	if (access & SW_IBV_ACCESS_ON_DEMAND && fake_get("lacks.odp"))
		return refuse(EINVAL);

	struct sw_ibv_mr *mr = allocate(sizeof(*mr));

	fake_set("mr.access", access);
	mr->context = pd->context;
	mr->lkey = new_key();
	mr->rkey = new_key();
	return mr;
}

struct sw_ibv_mr *ibv_reg_mr(struct sw_ibv_pd *pd, void *addr, size_t length, int access)
{
	if (access & SW_IBV_ACCESS_OPTIONAL_RANGE)
		return refuse(EINVAL);
	return new_mr(pd, access);
}

#ifndef OLD
struct sw_ibv_mr *ibv_reg_mr_iova2(struct sw_ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned access)
{
	return new_mr(pd, access);
}

struct sw_ibv_mr *ibv_reg_dmabuf_mr(struct sw_ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access)
{
	if (fake_get("lacks.dmabuf"))
		return refuse(EPROTONOSUPPORT); /* what a kernel without the call says */
	return new_mr(pd, access);
}

/* "has.order" is the set of capabilities for writes. The flag 1 asks for that set, and 0 for its first bit. */
int ibv_query_qp_data_in_order(struct sw_ibv_qp *qp, uint32_t opcode, uint32_t flags)
{
	int capabilities = opcode == SW_IBV_WR_RDMA_WRITE ? fake_get("has.order") : 0;

	if (flags && fake_get("lacks.order_flags"))
		return 0;
	return flags ? capabilities : capabilities & 1;
}

struct sw_ibv_qp_ex *ibv_qp_to_qp_ex(struct sw_ibv_qp *qp)
{
	struct sw_ibv_qp_ex *extended = (void *)qp;

	return extended->wr_start ? extended : NULL;
}
#endif

int ibv_dereg_mr(struct sw_ibv_mr *mr)
{
	return release(mr);
}

struct sw_ibv_mw *alloc_mw(struct sw_ibv_pd *pd, uint32_t type)
{
	struct sw_ibv_mw *mw = allocate(sizeof(*mw));

	mw->context = pd->context;
	mw->rkey = new_key();
	return mw;
}

int dealloc_mw(struct sw_ibv_mw *mw)
{
	return release(mw);
}

struct sw_ibv_ah *ibv_create_ah(struct sw_ibv_pd *pd, struct sw_ibv_ah_attr *attr)
{
	struct sw_ibv_ah *ah = allocate(sizeof(*ah));

	ah->context = pd->context;
	return ah;
}

int ibv_destroy_ah(struct sw_ibv_ah *ah)
{
	return release(ah);
}

struct sw_ibv_comp_channel *ibv_create_comp_channel(struct sw_ibv_context *context)
{
	int ends[2];

	if (pipe2(ends, O_CLOEXEC))
		return NULL;

	struct channel *channel = allocate(sizeof(*channel));

	*channel = (struct channel){ { .context = context, .fd = ends[0] }, ends[1] };
	return &channel->verbs;
}

int ibv_destroy_comp_channel(struct sw_ibv_comp_channel *channel)
{
	if (channel->refcnt)
		return EBUSY;
	close(channel->fd);
	close(((struct channel *)channel)->writer);
	free(channel);
	return 0;
}

static struct cq *live_cqs;

int ibv_get_cq_event(struct sw_ibv_comp_channel *channel, struct sw_ibv_cq **found, void **owner)
{
	uint32_t number;

	while (!read_event(channel->fd, &number, sizeof(number))) {
		pthread_mutex_lock(&big_lock);

		struct cq *cq = live_cqs;

		while (cq && cq->number != number)
			cq = cq->next;
		if (cq)
			__atomic_add_fetch(&cq->unacknowledged, 1, __ATOMIC_SEQ_CST);
		pthread_mutex_unlock(&big_lock);
		if (cq) {
			*found = &cq->verbs._cq;
			*owner = (void *)cq->verbs._cq.cq_context;
			return 0;
		}
	}
	return -1;
}

void ibv_ack_cq_events(struct sw_ibv_cq *cq, unsigned count)
{
	__atomic_sub_fetch(&((struct cq *)cq)->unacknowledged, count, __ATOMIC_SEQ_CST);
}

int ibv_resize_cq(struct sw_ibv_cq *cq, int entries)
{
	return EOPNOTSUPP;
}

struct sw_ibv_cq *ibv_create_cq(struct sw_ibv_context *context, int entries, void *owner,
				struct sw_ibv_comp_channel *channel, int vector)
{
	struct cq *cq = allocate(sizeof(*cq));

	fake_set("cq.vector", vector);
	cq->verbs._cq = (struct sw_ibv_cq){ .context = context, .channel = channel, .cq_context = (uintptr_t)owner };
	cq->number = new_key();
	cq->verbs._cq.cqe = entries;
	pthread_mutex_lock(&big_lock);
	channel->refcnt++;
	cq->next = live_cqs;
	live_cqs = cq;
	pthread_mutex_unlock(&big_lock);
	return &cq->verbs._cq;
}

struct sw_ibv_cq_ex *create_cq_ex(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr)
{
	if (attr->wc_flags & SW_IBV_WC_EX_WITH_DLID_PATH_BITS && fake_get("lacks.path_bits"))
		return refuse(EOPNOTSUPP);
	if (attr->wc_flags & (SW_IBV_WC_EX_WITH_SLID | SW_IBV_WC_EX_WITH_SL) && fake_get("lacks.lid_with_timestamp"))
		return refuse(EOPNOTSUPP);

	struct sw_ibv_cq_ex *cq = (void *)ibv_create_cq(context, attr->cqe, (void *)attr->cq_context, attr->channel,
							attr->comp_vector);

	set_cq_ops(cq);
	if (!(attr->wc_flags & SW_IBV_WC_EX_WITH_COMPLETION_TIMESTAMP))
		cq->read_completion_ts = NULL;
	if (!(attr->wc_flags & SW_IBV_WC_EX_WITH_DLID_PATH_BITS))
		cq->read_dlid_path_bits = NULL;
	if (!(attr->wc_flags & SW_IBV_WC_EX_WITH_SLID))
		cq->read_slid = NULL;
	if (!(attr->wc_flags & SW_IBV_WC_EX_WITH_SL))
		cq->read_sl = NULL;
	if (fake_get("lacks.imm_reader"))
		cq->read_imm_data = NULL;
	return cq;
}

int ibv_destroy_cq(struct sw_ibv_cq *verbs)
{
	struct cq *cq = (void *)verbs, **link = &live_cqs;
	int rc = failure("fail.destroy");

	if (rc)
		return rc;
	pthread_mutex_lock(&big_lock);
	while (*link != cq)
		link = &(*link)->next;
	*link = cq->next;
	verbs->channel->refcnt--;
	pthread_mutex_unlock(&big_lock);
	while (__atomic_load_n(&cq->unacknowledged, __ATOMIC_SEQ_CST))
		sched_yield();
	free(cq);
	return 0;
}

/* An SRQ is only something that events can name. */
struct sw_ibv_srq *ibv_create_srq(struct sw_ibv_pd *pd, struct sw_ibv_srq_init_attr *attr)
{
	struct sw_ibv_srq *srq = allocate(sizeof(*srq));

	*srq = (struct sw_ibv_srq){ pd->context, attr->srq_context };
	return srq;
}

int ibv_modify_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr, int mask)
{
	return EOPNOTSUPP;
}

int ibv_query_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr)
{
	return EOPNOTSUPP;
}

int ibv_destroy_srq(struct sw_ibv_srq *srq)
{
	return release(srq);
}

struct sw_ibv_qp *ibv_create_qp(struct sw_ibv_pd *pd, struct sw_ibv_qp_init_attr *attr)
{
	static uint32_t number;
	struct sw_ibv_qp_cap *cap = &attr->cap;

	if (cap->max_inline_data > MAX_INLINE || cap->max_send_wr > MAX_DEPTH || cap->max_recv_wr > MAX_DEPTH)
		return refuse(EINVAL);

	struct qp *qp = allocate(sizeof(*qp));

	qp->sends.depth = cap->max_send_wr;
	qp->receives.depth = cap->max_recv_wr;
	qp->send_cq = (void *)attr->send_cq;
	qp->recv_cq = (void *)attr->recv_cq;
	qp->attr.cap = *cap;
	fake_set("qp.operations", 0);
	pthread_mutex_lock(&big_lock);
	do
		number = (number + 1) % MAX_QP;
	while (number < 2 || qps[number]);
	qp->verbs.qp_base = (struct sw_ibv_qp){
		.context = pd->context, .qp_context = attr->qp_context, .qp_num = number, .qp_type = attr->qp_type,
	};
	qps[number] = qp;
	pthread_mutex_unlock(&big_lock);
	return &qp->verbs.qp_base;
}

static int lose_list(struct sw_ibv_qp_ex *qp)
{
	qp->wr_abort(qp);
	return 0;
}

struct sw_ibv_qp *create_qp_ex(struct sw_ibv_context *context, struct sw_ibv_qp_init_attr_ex *attr)
{
	if (attr->pd->context != context || attr->comp_mask != (SW_IBV_QP_INIT_ATTR_PD | SW_IBV_QP_INIT_ATTR_SEND_OPS_FLAGS))
		return refuse(EINVAL);
	if (attr->send_ops_flags & fake_get("lacks.operations"))
		return refuse(EOPNOTSUPP);

	struct sw_ibv_qp *qp = ibv_create_qp(attr->pd, (void *)attr);

	if (qp)
		set_qp_ops((void *)qp);
	if (qp && fake_get("lacks.invalidate_builder"))
		((struct sw_ibv_qp_ex *)qp)->wr_local_inv = NULL;
	if (qp && fake_get("has.broken_builders"))
		((struct sw_ibv_qp_ex *)qp)->wr_complete = lose_list;
	fake_set("qp.operations", attr->send_ops_flags);
	return qp;
}

int ibv_modify_qp(struct sw_ibv_qp *verbs, struct sw_ibv_qp_attr *attr, int mask)
{
	struct qp *qp = (void *)verbs;
	int rc = failure("fail.modify_qp");

	if (rc)
		return rc;
#define KEEP(bit, field) if (mask >> bit & 1) qp->attr.field = attr->field
	KEEP(0, qp_state);
	KEEP(3, qp_access_flags);
	KEEP(4, pkey_index);
	KEEP(5, port_num);
	KEEP(6, qkey);
	KEEP(7, ah_attr);
	KEEP(8, path_mtu);
	KEEP(9, timeout);
	KEEP(10, retry_cnt);
	KEEP(11, rnr_retry);
	KEEP(12, rq_psn);
	KEEP(13, max_rd_atomic);
	KEEP(15, min_rnr_timer);
	KEEP(16, sq_psn);
	KEEP(17, max_dest_rd_atomic);
	KEEP(20, dest_qp_num);
	return 0;
}

int ibv_query_qp(struct sw_ibv_qp *qp, struct sw_ibv_qp_attr *attr, int mask, struct sw_ibv_qp_init_attr *created)
{
	*attr = ((struct qp *)qp)->attr;
	return mask & fake_get("lacks.attributes") ? EOPNOTSUPP : 0;
}

int ibv_destroy_qp(struct sw_ibv_qp *verbs)
{
	struct qp *qp = (void *)verbs;
	int rc = failure("fail.destroy");

	if (rc)
		return rc;
	pthread_mutex_lock(&big_lock);
	qps[verbs->qp_num] = NULL;
	pthread_mutex_unlock(&big_lock);
	free(qp);
	return 0;
}

int ibv_attach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid)
{
	return failure("fail.multicast");
}

int ibv_detach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid)
{
	return ibv_attach_mcast(qp, group, lid);
}
