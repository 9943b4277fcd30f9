//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

/*
 * Posting and polling through the provider. Go has checked the requests, and holds the queue's lock.
 *
 * A list of sends takes one of three ways:
 *
 *   - post_classic links the descriptors in place, and calls the provider's post_send.
 *   - post_extended, for an extended QP, passes each descriptor to the ibv_wr_* calls. If those
 *     cannot take one of the requests, it aborts, and the whole list goes to post_classic.
 *   - post_in_parts gets the rare list with a bind, an atomic write or a flush from post_classic.
 *
 * A poll is poll_classic, or poll_extended for an extended CQ. Both fill the caller's array.
 */

#include "datapath.h"
#include "verbs.h"

#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))
#define COLD static __attribute__((cold, noinline))

INLINE sw_result result(uint32_t count, int status)
{
	return count | (uint64_t)status << 32;
}

INLINE int count_of(sw_result r)
{
	return (uint32_t)r;
}

INLINE int status_of(sw_result r)
{
	return r >> 32;
}

/* Gives the errno of a refused request. Providers report a full queue as ENOMEM, ENOSPC, or -1 with no errno. */
COLD int post_status(int rc)
{
	int status = rc == -1 ? ENOMEM : sw_status(rc);

	return status == ENOSPC ? ENOMEM : status;
}

/* Some providers use the first element of a list that has none, so such a list points here. */
static const struct sw_ibv_sge empty_element;

INLINE const struct sw_ibv_sge *list_of(const struct sw_ibv_sge *sge, int count)
{
	return count ? sge : &empty_element;
}

/* The doorbell of siw is a write system call. If that fails, its provider returns -1 and leaves errno set. */
COLD int doorbell_status(int rc)
{
	return rc == -1 && errno ? errno : post_status(rc);
}

/*
 * POSTED gives the result of a provider's post. If the provider failed but names no bad request, it
 * took them all, and then could not ring its doorbell.
 */
#define POSTED(rc, wr, bad, count) \
	(likely(!(rc)) ? result(count, 0) : (bad) ? result((bad) - (wr), post_status(rc)) : result(count, doorbell_status(rc)))

/* Posts count descriptors that are linked already. The last link is cut only for the call. */
INLINE sw_result post_linked(struct sw_ibv_qp *qp, struct sw_ibv_send_wr *wr, int count)
{
	struct sw_ibv_send_wr *bad = wr;

	wr[count - 1].next = 0;

	int rc = qp->context->ops.post_send(qp, wr, &bad);

	wr[count - 1].next = (uintptr_t)(wr + count);
	return POSTED(rc, wr, bad, count);
}

/*
 * Posts count descriptors, of which the last is a bind. A provider reads the window's present key when
 * it takes a bind, and leaves it to us to store the new one. The descriptor carries the present key
 * (see SetBindKeys), since the window's last bind may have gone through mlx5's rings.
 */
COLD sw_result post_through_bind(struct sw_ibv_qp *qp, struct sw_ibv_send_wr *first, int count)
{
	struct sw_ibv_send_wr *wr = first + count - 1;
	struct sw_ibv_mw *mw = (void *)wr->bind_mw.mw;

	wr->imm_data = 0; /* rxe refuses a bind that has a value left over here. */
	mw->rkey = wr->wr.rdma.remote_addr;

	sw_result r = post_linked(qp, first, count);

	if (count_of(r) == count)
		mw->rkey = wr->bind_mw.rkey;
	return r;
}

/*
 * Only the ibv_wr_* calls can post an atomic write or a flush. Neither is followed by a setter, so
 * a full queue is harmless. SetAtomicWrite and SetFlush say where the operands lie.
 */
COLD sw_result post_placement(struct sw_ibv_qp_ex *qp, const struct sw_ibv_send_wr *wr)
{
	uint32_t rkey = wr->wr.atomic.rkey;
	uint64_t addr = wr->wr.atomic.remote_addr;
	uint64_t operand = wr->wr.atomic.compare_add;
	uint64_t mode = wr->wr.atomic.swap;

	qp->wr_start(qp);
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags;
	if (wr->opcode == SW_IBV_WR_FLUSH)
		qp->wr_flush(qp, rkey, addr, operand, mode & 0xff, mode >> 8);
	else
		qp->wr_atomic_write(qp, rkey, addr, &operand);

	int rc = qp->wr_complete(qp);

	return rc ? result(0, post_status(rc)) : result(1, 0);
}

/* The requests that cannot be posted together with those after them. Bit n stands for opcode n. */
enum { ENDS_A_PART = 1 << SW_IBV_WR_BIND_MW | 1 << SW_IBV_WR_FLUSH | 1 << SW_IBV_WR_ATOMIC_WRITE };

/* Posts a linked list that has such requests. Each part is as long as it can be. */
COLD sw_result post_in_parts(struct sw_ibv_qp *qp, struct sw_ibv_send_wr *wr, int count)
{
	int posted = 0;

	while (posted < count) {
		struct sw_ibv_send_wr *first = wr + posted;
		int ordinary = 0;
		sw_result r;

		while (posted + ordinary < count && !(ENDS_A_PART >> first[ordinary].opcode & 1))
			ordinary++;
		if (posted + ordinary < count && first[ordinary].opcode == SW_IBV_WR_BIND_MW)
			r = post_through_bind(qp, first, ordinary + 1);
		else if (ordinary)
			r = post_linked(qp, first, ordinary);
		else
			r = post_placement((void *)qp, first);
		posted += count_of(r);
		if (status_of(r))
			return result(posted, status_of(r));
	}
	return result(count, 0);
}

/*
 * Links the descriptors and calls ibv_post_send. Descriptors that have one SGE each keep their links
 * from post to post, and *linked counts those. A request that ends a part has no SGE, so a list
 * with one always takes the loop.
 */
INLINE sw_result post_classic(struct sw_ibv_qp *qp, struct sw_ibv_send_wr *wr, int count, const struct sw_ibv_sge *sge,
			      int *linked)
{
	uint32_t opcodes = 0;

	if (count > *linked) {
		int not_one_sge = 0;

		for (struct sw_ibv_send_wr *w = wr; w < wr + count; w++) {
			w->next = (uintptr_t)(w + 1);
			w->sg_list = (uintptr_t)list_of(sge, w->num_sge);
			sge += w->num_sge;
			not_one_sge |= w->num_sge ^ 1;
			opcodes |= 1u << w->opcode;
		}
		*linked = not_one_sge ? 0 : count;
	}
	if (unlikely(opcodes & ENDS_A_PART))
		return post_in_parts(qp, wr, count);
	return post_linked(qp, wr, count);
}

static __attribute__((noinline)) void set_inline_list(struct sw_ibv_qp_ex *qp, const struct sw_ibv_sge *sge, int count)
{
	struct sw_ibv_data_buf list[SW_MAX_LIST];

	for (int i = 0; i < count; i++)
		list[i] = (struct sw_ibv_data_buf){ sge[i].addr, sge[i].length };
	qp->wr_set_inline_data_list(qp, count, list);
}

/* Gives the request that was just begun its buffers. Even an empty list must be set, since that ends the request. */
INLINE void set_data(struct sw_ibv_qp_ex *qp, const struct sw_ibv_send_wr *w, const struct sw_ibv_sge *sge)
{
	int inlined = w->send_flags & SW_IBV_SEND_INLINE;

	if (likely(w->num_sge == 1 && !inlined))
		qp->wr_set_sge(qp, sge->lkey, sge->addr, sge->length);
	else if (w->num_sge == 1)
		qp->wr_set_inline_data(qp, (void *)sge->addr, sge->length);
	else if (w->num_sge && inlined)
		set_inline_list(qp, sge, w->num_sge);
	else
		qp->wr_set_sge_list(qp, w->num_sge, list_of(sge, w->num_sge));
}

/* Begins a request that is not a plain write or send. */
INLINE void begin_other(struct sw_ibv_qp_ex *qp, const struct sw_ibv_send_wr *w)
{
	switch (w->opcode) {
	case SW_IBV_WR_RDMA_WRITE_WITH_IMM:
		qp->wr_rdma_write_imm(qp, w->wr.rdma.rkey, w->wr.rdma.remote_addr, w->imm_data);
		break;
	case SW_IBV_WR_SEND_WITH_IMM:
		qp->wr_send_imm(qp, w->imm_data);
		break;
	case SW_IBV_WR_RDMA_READ:
		qp->wr_rdma_read(qp, w->wr.rdma.rkey, w->wr.rdma.remote_addr);
		break;
	case SW_IBV_WR_ATOMIC_CMP_AND_SWP:
		qp->wr_atomic_cmp_swp(qp, w->wr.atomic.rkey, w->wr.atomic.remote_addr, w->wr.atomic.compare_add,
				      w->wr.atomic.swap);
		break;
	case SW_IBV_WR_ATOMIC_FETCH_AND_ADD:
		qp->wr_atomic_fetch_add(qp, w->wr.atomic.rkey, w->wr.atomic.remote_addr, w->wr.atomic.compare_add);
		break;
	case SW_IBV_WR_SEND_WITH_INV:
		qp->wr_send_inv(qp, w->imm_data);
		break;
	case SW_IBV_WR_LOCAL_INV:
		qp->wr_local_inv(qp, w->imm_data);
		break;
	}
}

/*
 * Returns the operations for which the QP has no ibv_wr_* call, though its provider may have accepted
 * them when the QP was made. Bit n stands for opcode n.
 */
uint32_t sw_missing_builders(const struct sw_ibv_qp_ex *qp)
{
	return !qp->wr_rdma_write_imm << SW_IBV_WR_RDMA_WRITE_WITH_IMM | !qp->wr_send_imm << SW_IBV_WR_SEND_WITH_IMM |
	       !qp->wr_rdma_read << SW_IBV_WR_RDMA_READ | !qp->wr_atomic_cmp_swp << SW_IBV_WR_ATOMIC_CMP_AND_SWP |
	       !qp->wr_atomic_fetch_add << SW_IBV_WR_ATOMIC_FETCH_AND_ADD | !qp->wr_local_inv << SW_IBV_WR_LOCAL_INV |
	       !qp->wr_send_inv << SW_IBV_WR_SEND_WITH_INV;
}

/* Passes one request to the ibv_wr_* calls, and reports whether they could take it. */
INLINE int build(const struct sw_sender *sender, struct sw_ibv_qp_ex *qp, const struct sw_ibv_send_wr *w,
		 const struct sw_ibv_sge *sge, int datagram)
{
	qp->wr_id = w->wr_id;
	qp->wr_flags = w->send_flags;
	/* Plain writes and sends come first, to avoid the jump table. Every QP that can do them has their calls. */
	if (!datagram && likely(w->opcode == SW_IBV_WR_RDMA_WRITE)) {
		qp->wr_rdma_write(qp, w->wr.rdma.rkey, w->wr.rdma.remote_addr);
	} else if (likely(w->opcode == SW_IBV_WR_SEND)) {
		qp->wr_send(qp);
	} else {
		if (!(sender->extended_ops >> w->opcode & 1))
			return 0;
		begin_other(qp, w);
		if (w->opcode == SW_IBV_WR_LOCAL_INV)
			return 1; /* it takes no data */
	}
	if (datagram)
		qp->wr_set_ud_addr(qp, (void *)w->wr.ud.ah, w->wr.ud.remote_qpn, w->wr.ud.remote_qkey);
	if (unlikely(w->num_sge > 1) && w->num_sge > sender->max_list)
		return 0;
	set_data(qp, w, sge);
	return 1;
}

INLINE int build_all(const struct sw_sender *sender, const struct sw_ibv_send_wr *w, int count,
		     const struct sw_ibv_sge *sge, int datagram)
{
	struct sw_ibv_qp_ex *qp = (void *)sender->qp;

	for (const struct sw_ibv_send_wr *end = w + count; w < end; w++) {
		if (unlikely(!build(sender, qp, w, sge, datagram)))
			return 0;
		sge += w->num_sge;
	}
	return 1;
}

/*
 * The ibv_wr_* calls take a whole list or none of it, and the caller has made sure that it fits.
 * ibv_post_send may be mixed with them, so it gets any list with a request that they cannot take.
 * build_all is called with a constant, so that the compiler makes one loop for UD and one for the rest.
 */
static sw_result post_extended(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
			       const struct sw_ibv_sge *sge, int *linked)
{
	struct sw_ibv_qp_ex *qp = (void *)sender->qp;

	qp->wr_start(qp);
	if (likely(sender->datagram ? build_all(sender, wr, count, sge, 1) : build_all(sender, wr, count, sge, 0))) {
		int rc = qp->wr_complete(qp);

		return likely(!rc) ? result(count, 0) : result(0, post_status(rc));
	}
	qp->wr_abort(qp);
	return post_classic(&qp->qp_base, wr, count, sge, linked);
}

INLINE sw_result post_send(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
			   const struct sw_ibv_sge *sge, int *linked)
{
	if (sender->extended_ops)
		return post_extended(sender, wr, count, sge, linked);
	return post_classic((void *)sender->qp, wr, count, sge, linked);
}

sw_result sw_post_send(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
		       const struct sw_ibv_sge *sge, int *linked)
{
	return post_send(sender, wr, count, sge, linked);
}

/* Posts to the QP if there is one, and otherwise to the SRQ. It keeps links as post_classic does. */
INLINE sw_result post_receives(struct sw_ibv_qp *qp, struct sw_ibv_srq *srq, struct sw_ibv_recv_wr *wr, int count,
			       const struct sw_ibv_sge *sge, int *linked)
{
	struct sw_ibv_recv_wr *bad = wr;

	if (count > *linked) {
		int not_one_sge = 0;

		for (struct sw_ibv_recv_wr *w = wr; w < wr + count; w++) {
			w->next = (uintptr_t)(w + 1);
			w->sg_list = (uintptr_t)list_of(sge, w->num_sge);
			sge += w->num_sge;
			not_one_sge |= w->num_sge ^ 1;
		}
		*linked = not_one_sge ? 0 : count;
	}
	wr[count - 1].next = 0;

	int rc = qp ? qp->context->ops.post_recv(qp, wr, &bad) : srq->context->ops.post_srq_recv(srq, wr, &bad);

	wr[count - 1].next = (uintptr_t)(wr + count);
	/* Receives have no doorbell, so a failure that names no request took none. rxe does that in RESET. */
	return POSTED(rc, wr, bad ? bad : wr, count);
}

sw_result sw_post_recv(uintptr_t qp, struct sw_ibv_recv_wr *wr, int count, const struct sw_ibv_sge *sge, int *linked)
{
	return post_receives((void *)qp, NULL, wr, count, sge, linked);
}

sw_result sw_post_srq_recv(uintptr_t srq, struct sw_ibv_recv_wr *wr, int count, const struct sw_ibv_sge *sge, int *linked)
{
	return post_receives(NULL, (void *)srq, wr, count, sge, linked);
}

/* Reports whether the CQ has a reader for each field. Some providers accept a field, and supply none. */
int sw_can_poll_extended(struct sw_ibv_cq *classic, uint64_t fields)
{
	struct sw_ibv_cq_ex *cq = (void *)classic;

	return cq->start_poll && cq->read_opcode && cq->read_vendor_err && cq->read_byte_len && cq->read_imm_data &&
	       cq->read_qp_num && cq->read_src_qp && cq->read_wc_flags &&
	       (cq->read_slid || !(fields & SW_IBV_WC_EX_WITH_SLID)) && (cq->read_sl || !(fields & SW_IBV_WC_EX_WITH_SL)) &&
	       (cq->read_dlid_path_bits || !(fields & SW_IBV_WC_EX_WITH_DLID_PATH_BITS));
}

/* rxe passes on the kernel's flag for an invalidated key, which to libibverbs means a good checksum. */
enum { RXE_WITH_INV = 1 << 2 };

static sw_result correct_rxe_flags(struct sw_ibv_wc *wc, sw_result polled)
{
	for (int i = 0; i < count_of(polled); i++)
		if (wc[i].wc_flags & RXE_WITH_INV)
			wc[i].wc_flags = (wc[i].wc_flags & ~RXE_WITH_INV) | SW_IBV_WC_WITH_INV;
	return polled;
}

/* Each field costs a call, so we read only those that are defined for this kind of completion. */
INLINE void read_completion(struct sw_ibv_cq_ex *cq, struct sw_ibv_wc *wc, const struct sw_poller *poller)
{
	*wc = (struct sw_ibv_wc){ .wr_id = cq->wr_id, .status = cq->status };
	wc->qp_num = cq->read_qp_num(cq);
	if (unlikely(wc->status)) {
		wc->vendor_err = cq->read_vendor_err(cq);
		return;
	}
	wc->opcode = cq->read_opcode(cq);
	if (wc->opcode == SW_IBV_WC_SEND || wc->opcode == SW_IBV_WC_RDMA_WRITE)
		return;
	wc->byte_len = cq->read_byte_len(cq);
	if (!(wc->opcode & SW_IBV_WC_RECV))
		return;
	wc->wc_flags = cq->read_wc_flags(cq);
	if (wc->wc_flags & (SW_IBV_WC_WITH_IMM | SW_IBV_WC_WITH_INV | RXE_WITH_INV))
		wc->imm_data = cq->read_imm_data(cq);
	if (__atomic_load_n(&poller->datagrams, __ATOMIC_RELAXED)) {
		wc->src_qp = cq->read_src_qp(cq);
		wc->slid = cq->read_slid ? cq->read_slid(cq) : 0;
		wc->sl = cq->read_sl ? cq->read_sl(cq) : 0;
		wc->dlid_path_bits = cq->read_dlid_path_bits ? cq->read_dlid_path_bits(cq) : 0;
	}
}

/* If a poll fails after some completions, it delivers those. A lasting failure shows again at the next poll. */
INLINE sw_result poll_extended(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room, uint64_t *ticks)
{
	struct sw_ibv_cq_ex *cq = (void *)poller->cq;
	struct sw_ibv_poll_cq_attr attr = { 0 };
	/* Before rdma-core 59, ibv_end_poll damages an rxe CQ if ibv_next_poll has found nothing. */
	int one_at_a_time = poller->method & SW_POLL_RXE;
	int count = 0;

	do {
		int rc = cq->start_poll(cq, &attr);

		if (rc) {
			int empty = rc == ENOENT || rc == -ENOENT;

			return result(count, count || empty ? 0 : EIO);
		}
		do {
			read_completion(cq, wc + count, poller);
			if (ticks)
				ticks[count] = cq->read_completion_ts(cq);
			count++;
		} while (count < room && !one_at_a_time && !cq->next_poll(cq));
		cq->end_poll(cq);
	} while (one_at_a_time && count < room);
	return result(count, 0);
}

INLINE sw_result poll_classic(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room)
{
	struct sw_ibv_cq *cq = (void *)poller->cq;
	int count = cq->context->ops.poll_cq(cq, room, wc);

	/* What a provider returns for a failed poll is no errno. */
	return likely(count >= 0) ? result(count, 0) : result(0, EIO);
}

/* This is kept out of line, so that the usual poll needs no stack frame. */
static __attribute__((noinline)) sw_result poll_by_method(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room)
{
	sw_result r = poller->method & SW_POLL_EXTENDED ? poll_extended(poller, wc, room, NULL) : poll_classic(poller, wc, room);

	return poller->method & SW_POLL_RXE ? correct_rxe_flags(wc, r) : r;
}

INLINE sw_result poll(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room)
{
	return poller->method ? poll_by_method(poller, wc, room) : poll_classic(poller, wc, room);
}

sw_result sw_poll(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room)
{
	return poll(poller, wc, room);
}

sw_result sw_poll_timestamps(const struct sw_poller *poller, struct sw_ibv_wc *wc, int room, uint64_t *ticks)
{
	return poll_extended(poller, wc, room, ticks);
}

struct sw_post_and_poll_result sw_post_and_poll(const struct sw_sender *sender, struct sw_ibv_send_wr *wr, int count,
						const struct sw_ibv_sge *sge, int *linked, const struct sw_poller *poller,
						struct sw_ibv_wc *wc, int room)
{
	struct sw_post_and_poll_result r = { .posted = post_send(sender, wr, count, sge, linked) };

	if (likely(!status_of(r.posted)))
		r.polled = poll(poller, wc, room);
	return r;
}

int sw_arm(uintptr_t handle, int solicited_only)
{
	struct sw_ibv_cq *cq = (void *)handle;

	return STATUS(cq->context->ops.req_notify_cq(cq, solicited_only));
}
