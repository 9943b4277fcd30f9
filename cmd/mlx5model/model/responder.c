/* The receiving side of an RC or UC QP, which the requester calls in place of sending packets. */
#include "verbs.h"

static bool is_connected_to(const struct qp *responder, const struct qp *requester)
{
	const struct ib_uverbs_qp_dest *out = &requester->attributes.dest;
	const struct ib_uverbs_qp_dest *back = &responder->attributes.dest;
	const struct gid_entry *source = &device_of(requester)->gids[out->sgid_index % GID_TABLE_LENGTH];
	const struct gid_entry *target = &device_of(responder)->gids[back->sgid_index % GID_TABLE_LENGTH];

	if (responder->type != requester->type || responder->state < RTR || responder->state == ERR)
		return false;
	if (requester->attributes.pkey_index || responder->attributes.pkey_index) /* the other P_Keys are not valid */
		return false;
	if (link_is_roce && source->type != target->type)
		return false;
	if (responder->type == IB_UVERBS_QPT_UC)
		return true;
	return responder->attributes.dest_qp_num == requester->number &&
	       path_follow(device_of(responder), back) == device_of(requester) &&
	       responder->attributes.rq_psn == requester->attributes.sq_psn;
}

/* find_responder returns NULL if no QP would accept the request, or if its answer would not reach the requester. */
static struct qp *find_responder(const struct qp *requester, uint64_t length)
{
	struct device *device = path_follow(device_of(requester), &requester->attributes.dest);
	struct qp *responder = device ? qp_find(device, requester->attributes.dest_qp_num) : NULL;

	if (!responder || !is_connected_to(responder, requester))
		return NULL;
	if (device != device_of(requester) &&
	    MIN(length, mtu_bytes(requester->attributes.path_mtu)) > mtu_bytes(device->active_mtu))
		return NULL;

	/* A resend starts at the packet that was lost, so only that one is at risk again. */
	uint64_t packets = requester->send.timeouts ? 1 : 1 + length / mtu_bytes(requester->attributes.path_mtu);

	return cable_carries(device_of(requester), device, packets) ? responder : NULL;
}

static enum syndrome take_send(struct qp *qp, const struct wqe *wqe, const struct spans *message)
{
	struct receive receive;
	struct long_cqe entry = { 0 };

	if (!receive_take(qp, &receive))
		return RNR_RETRIES_EXCEEDED;

	enum syndrome syndrome = receive_fill(qp, &receive, 0, message, &entry);

	if (syndrome == SUCCESS && wqe->control->opcode == OP_SEND_INVALIDATE &&
	    !key_invalidate(qp, be32toh(wqe->control->immediate)))
		syndrome = LOCAL_OPERATION_ERROR;
	if (syndrome == SUCCESS) {
		receive_complete(qp, &receive, wqe, message->length, &entry);
		return SUCCESS;
	}
	receive_fail(qp, &receive, syndrome);
	return syndrome == LOCAL_PROTECTION_ERROR ? REMOTE_OPERATION_ERROR : REMOTE_INVALID_REQUEST;
}

/* A request of no length needs no valid key. */
static enum syndrome open_remote(struct qp *qp, const struct wqe *wqe, uint64_t length, unsigned access, struct spans *spans)
{
	spans_clear(spans);
	if (!(qp_remote_access(qp) & access))
		return REMOTE_INVALID_REQUEST;
	if (length && !spans_add(spans, qp, qp->pd, be32toh(wqe->remote->key), be64toh(wqe->remote->address), length, access))
		return REMOTE_ACCESS_ERROR;
	return SUCCESS;
}

static enum syndrome copy(const struct spans *to, const struct spans *from, enum copy_result local_failure)
{
	enum copy_result result = spans_copy(to, 0, from);

	if (result == COPIED)
		return SUCCESS;
	return result == local_failure ? LOCAL_PROTECTION_ERROR : REMOTE_ACCESS_ERROR;
}

static enum syndrome take_write(struct qp *qp, const struct wqe *wqe, const struct spans *message)
{
	struct spans target;
	struct receive receive;
	enum syndrome syndrome = open_remote(qp, wqe, message->length, IB_UVERBS_ACCESS_REMOTE_WRITE, &target);

	if (wqe->control->opcode == OP_WRITE)
		return syndrome ?: copy(&target, message, SOURCE_FAILED);

	/* The first packet has the key, and the last needs a receive. One that is both takes the receive first. */
	bool one_packet = message->length <= mtu_bytes(qp->attributes.path_mtu);

	if (syndrome && !(one_packet && syndrome == REMOTE_ACCESS_ERROR && qp->type == IB_UVERBS_QPT_RC))
		return syndrome;
	if (!receive_take(qp, &receive))
		return RNR_RETRIES_EXCEEDED;
	if (syndrome) {
		receive_fail(qp, &receive, LOCAL_ACCESS_ERROR);
		return syndrome;
	}
	syndrome = copy(&target, message, SOURCE_FAILED);
	if (syndrome)
		receive_fail(qp, &receive, LOCAL_PROTECTION_ERROR);
	else
		receive_complete(qp, &receive, wqe, message->length, &(struct long_cqe){ 0 });
	return syndrome;
}

static enum syndrome take_read(struct qp *qp, const struct wqe *wqe, const struct spans *result)
{
	struct spans source;

	return open_remote(qp, wqe, result->length, IB_UVERBS_ACCESS_REMOTE_READ, &source) ?:
	       copy(result, &source, TARGET_FAILED);
}

/* The word in memory and the result are in the host's byte order. */
static enum syndrome take_atomic(struct qp *qp, const struct wqe *wqe, const struct spans *result)
{
	uint64_t value;
	struct spans word, held;

	if (be64toh(wqe->remote->address) % sizeof(value))
		return REMOTE_INVALID_REQUEST;
	spans_clear(&held);
	spans_add_bytes(&held, &value, sizeof(value));

	enum syndrome syndrome = open_remote(qp, wqe, sizeof(value), IB_UVERBS_ACCESS_REMOTE_ATOMIC, &word) ?:
				 copy(&held, &word, TARGET_FAILED);

	if (syndrome)
		return syndrome;

	uint64_t before = value;

	if (wqe->control->opcode == OP_FETCH_ADD)
		value += be64toh(wqe->atomic->swap_or_add);
	else if (value == be64toh(wqe->atomic->compare))
		value = be64toh(wqe->atomic->swap_or_add);
	if (value != before)
		syndrome = copy(&word, &held, SOURCE_FAILED);
	value = before;
	return syndrome ?: copy(result, &held, TARGET_FAILED);
}

static enum syndrome take(struct qp *qp, const struct qp *requester, const struct wqe *wqe, const struct spans *spans)
{
	uint8_t ours = qp->attributes.path_mtu;
	uint8_t theirs = requester->attributes.path_mtu;

	if (ours != theirs && spans->length > mtu_bytes(MIN(ours, theirs))) /* the packets have the wrong size */
		return REMOTE_INVALID_REQUEST;
	if (wqe->atomic)
		return take_atomic(qp, wqe, spans);
	if (wqe->control->opcode == OP_READ)
		return take_read(qp, wqe, spans);
	return wqe->remote ? take_write(qp, wqe, spans) : take_send(qp, wqe, spans);
}

/* account advances the PSNs and the counters past a request that succeeded. */
static void account(struct qp *requester, struct qp *responder, const struct wqe *wqe, uint64_t length)
{
	uint64_t packets = MAX(howmany(length, mtu_bytes(requester->attributes.path_mtu)), 1);

	requester->attributes.sq_psn = (requester->attributes.sq_psn + packets) & MASK_24;
	responder->attributes.rq_psn = requester->attributes.sq_psn;
	if (wqe->control->opcode == OP_READ)
		sysfs_count_traffic(device_of(responder), device_of(requester), packets, length);
	else
		sysfs_count_traffic(device_of(requester), device_of(responder), packets, length);
}

/* An RC responder fails with a request that it refuses. An event says why, unless a completion did. */
static void fail_after(struct qp *responder, enum syndrome syndrome)
{
	if (responder->state == ERR || (syndrome != REMOTE_ACCESS_ERROR && syndrome != REMOTE_INVALID_REQUEST))
		return;
	object_raise(&responder->object, syndrome == REMOTE_ACCESS_ERROR ? EVENT_QP_ACCESS_ERROR : EVENT_QP_INVALID_REQUEST);
	qp_fail(responder);
}

enum syndrome respond(struct qp *requester, const struct wqe *wqe, const struct spans *spans, uint8_t *rnr_timer)
{
	struct qp *responder = find_responder(requester, spans->length);
	enum syndrome syndrome = RETRIES_EXCEEDED;

	if (responder) {
		if (responder->state == RTR && !responder->established)
			object_raise(&responder->object, EVENT_ESTABLISHED);
		responder->established = true;
		*rnr_timer = responder->attributes.min_rnr_timer;
		syndrome = take(responder, requester, wqe, spans);
		if (syndrome && !process_is_alive(process_of(&responder->object)))
			syndrome = RETRIES_EXCEEDED;
	}
	if (syndrome == SUCCESS)
		account(requester, responder, wqe, spans->length);
	if (syndrome == RNR_RETRIES_EXCEEDED)
		sysfs_count(device_of(responder), OUT_OF_BUFFER, 1);
	if (requester->type == IB_UVERBS_QPT_UC) /* UC drops a request that it cannot accept, and reports nothing */
		return syndrome == LOCAL_PROTECTION_ERROR ? syndrome : SUCCESS;
	if (responder)
		fail_after(responder, syndrome);
	return syndrome;
}
