/* Receives: taking one from a queue, filling it, and completing it. */
#include "verbs.h"

#define SHORTEST_FLUSH_POLL (50 * MICROSECOND)
#define LONGEST_FLUSH_POLL (50 * MILLISECOND)

static bool take_own(struct qp *qp, struct receive *receive)
{
	struct process *process = process_of(&qp->object);

	if ((uint16_t)qp->receive.posted == qp->receive.next)
		process_read_record(process, qp->records + RECORD_RECEIVE, &qp->receive.posted);

	uint16_t waiting = qp->receive.posted - qp->receive.next;
	unsigned skipped = qp->signed_receives ? SEGMENT_SIZE : 0;
	uint64_t address = qp->receive.ring + (qp->receive.next & (qp->receive.entries - 1)) * qp->receive.entry_size;

	if (waiting > qp->receive.entries) {
		malformed(process, "QP %#x: the doorbell record says that %u receives are posted, in a ring of %u",
			  qp->number, waiting, qp->receive.entries);
		return false;
	}
	if (!waiting || process_read(process, address + skipped, receive->segments, qp->receive.entry_size - skipped))
		return false;
	receive->count = (qp->receive.entry_size - skipped) / SEGMENT_SIZE;
	receive->index = qp->receive.next++;
	return true;
}

bool receive_take(struct qp *qp, struct receive *receive)
{
	if (!(qp->srq ? srq_take(qp->srq, receive) : take_own(qp, receive)))
		return false;
	for (unsigned i = 0; i < receive->count; i++)
		if (be32toh(receive->segments[i].key) == END_OF_LIST)
			receive->count = i;
	return true;
}

static uint64_t capacity(const struct receive *receive)
{
	uint64_t total = 0;

	for (unsigned i = 0; i < receive->count; i++)
		total += segment_length(&receive->segments[i]);
	return total;
}

static bool open_buffers(struct qp *qp, const struct receive *receive, uint64_t length, struct spans *spans)
{
	for (const struct data_segment *segment = receive->segments; spans->length < length; segment++)
		if (!spans_add(spans, qp, qp->srq ? qp->srq->pd : qp->pd, be32toh(segment->key), be64toh(segment->address),
			       MIN(segment_length(segment), length - spans->length), IB_UVERBS_ACCESS_LOCAL_WRITE))
			return false;
	return true;
}

/* receive_fill puts the message at offset. A message that is scattered to the CQE has no key checked. */
enum syndrome receive_fill(struct qp *qp, const struct receive *receive, uint64_t offset, const struct spans *message,
			   struct long_cqe *entry)
{
	uint64_t length = offset + message->length;
	struct spans target;

	spans_clear(&target);
	if (length > capacity(receive)) {
		/* The packets that fit come first, and may meet a bad key. */
		uint64_t fitting = capacity(receive) - capacity(receive) % mtu_bytes(qp->attributes.path_mtu);

		if (qp->type == IB_UVERBS_QPT_UD || open_buffers(qp, receive, fitting, &target))
			return LOCAL_LENGTH_ERROR;
		return LOCAL_PROTECTION_ERROR;
	}
	if (length && length <= qp->receive_data_in_cqe) {
		bool fits_in_32 = length <= sizeof(entry->cqe.data);

		spans_add_bytes(&target, fits_in_32 ? entry->cqe.data : entry->data, length);
		entry->cqe.opcode_and_owner |= fits_in_32 ? CQE_DATA_32 : CQE_DATA_64;
	} else if (!open_buffers(qp, receive, length, &target)) {
		return LOCAL_PROTECTION_ERROR;
	}
	return spans_copy(&target, offset, message) == COPIED ? SUCCESS : LOCAL_PROTECTION_ERROR;
}

static enum cqe_opcode completion_opcode(enum opcode opcode)
{
	switch (opcode) {
	case OP_WRITE_IMMEDIATE:
		return CQE_WRITE_IMMEDIATE;
	case OP_SEND_IMMEDIATE:
		return CQE_RECEIVED_IMMEDIATE;
	case OP_SEND_INVALIDATE:
		return CQE_RECEIVED_INVALIDATE;
	default:
		return CQE_RECEIVED;
	}
}

void receive_complete(struct qp *qp, const struct receive *receive, const struct wqe *wqe, uint32_t length,
		      struct long_cqe *entry)
{
	struct cqe *cqe = &entry->cqe;

	cqe->opcode_and_owner |= completion_opcode(wqe->control->opcode) << CQE_OPCODE_SHIFT;
	if (wqe->control->flags & CONTROL_SOLICITED)
		cqe->opcode_and_owner |= CQE_SOLICITED;
	if (wqe->control->opcode != OP_SEND)
		cqe->immediate = wqe->control->immediate;
	cqe->length = htobe32(length);
	cqe->index = htobe16(receive->index);
	qp_complete(qp, qp->receive_cq, &qp->receive.forecast, entry);
}

/* A receive that fails moves its QP to the error state. */
void receive_fail(struct qp *qp, const struct receive *receive, enum syndrome syndrome)
{
	struct long_cqe entry = { .cqe = {
		.syndrome = syndrome,
		.index = htobe16(receive->index),
		.opcode_and_owner = CQE_RECEIVE_FAILED << CQE_OPCODE_SHIFT,
	} };

	qp_complete(qp, qp->receive_cq, &qp->receive.forecast, &entry);
	qp_fail(qp);
}

/* Posting a receive rings no doorbell, so the record of a failed QP is polled, less often as time passes. */
static void poll_for_flush(struct timer *timer)
{
	struct qp *qp = CONTAINER(timer, struct qp, receive.flush_timer);
	struct receive receive;

	while (take_own(qp, &receive)) {
		receive_fail(qp, &receive, FLUSHED);
		qp->receive.last_flush = now();
	}
	timer_start(timer, MIN(SHORTEST_FLUSH_POLL + (now() - qp->receive.last_flush) / 4, LONGEST_FLUSH_POLL),
		    poll_for_flush);
}

void receives_flush(struct qp *qp)
{
	if (qp->srq || !qp->receive.entries)
		return;
	qp->receive.last_flush = now();
	poll_for_flush(&qp->receive.flush_timer);
}
