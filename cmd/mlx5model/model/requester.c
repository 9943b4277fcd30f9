/*
 * The sending side of a QP. It carries out requests whole, one at a time and in order, so every
 * fence holds by itself. A request that gets no answer, or finds no receive, stays in the ring
 * and is read again after the time that the QP's attributes give.
 */
#include "verbs.h"

enum { RNR_RETRY_FOR_EVER = 7, BLOCKS_PER_READ = 64 };

uint64_t requests_executed;

static uint16_t blocks_posted(const struct qp *qp)
{
	return qp->send.posted - qp->send.next;
}

static bool read_record(struct qp *qp)
{
	struct process *process = process_of(&qp->object);

	if (process_read_record(process, qp->records + RECORD_SEND, &qp->send.posted))
		return false;
	if (blocks_posted(qp) <= qp->send.blocks)
		return true;
	malformed(process, "QP %#x: the doorbell record is at block %u and the NIC at block %u, in a ring of %u blocks",
		  qp->number, qp->send.posted & 0xffff, qp->send.next, qp->send.blocks);
	return false;
}

/* read_ring reads blocks from index on, and undoes the ring's wrapping. */
static bool read_ring(struct qp *qp, uint16_t index, uint8_t *to, unsigned blocks)
{
	struct process *process = process_of(&qp->object);
	unsigned first = index & (qp->send.blocks - 1);
	unsigned before_end = MIN(blocks, qp->send.blocks - first);

	if (process_read(process, qp->send.ring + first * BLOCK_SIZE, to, before_end * BLOCK_SIZE))
		return false;
	return blocks == before_end ||
	       !process_read(process, qp->send.ring, to + before_end * BLOCK_SIZE, (blocks - before_end) * BLOCK_SIZE);
}

/* A doorbell is the first 8 bytes of a request that the doorbell record covers already. */
void requester_check_doorbell(struct uar *uar, uint64_t doorbell)
{
	struct context *context = uar->object.context;
	uint32_t number = be64toh(doorbell) >> 8 & MASK_24;
	uint16_t index = be64toh(doorbell) >> 40;
	struct qp *qp = qp_find(context->device, number);
	uint8_t block[BLOCK_SIZE];
	uint64_t expected;

	if (!qp && qp_number_was_given(context->device, number))
		return;
	if (!qp || qp->uar != uar) {
		malformed(context->process, "the doorbell %016lx names QP %#x, which does not use that register",
			  be64toh(doorbell), number);
		return;
	}
	if (qp->state == RESET || doorbell == qp->send.last_control || !read_record(qp))
		return;

	uint16_t ahead = index - qp->send.next;

	if (ahead >= blocks_posted(qp) && ahead < MAX_RING) {
		malformed(context->process, "QP %#x: the doorbell names block %u, but the doorbell record ends at block %u",
			  number, index, qp->send.posted & 0xffff);
		return;
	}
	if (ahead < blocks_posted(qp) && read_ring(qp, index, block, 1))
		memcpy(&expected, block, sizeof(expected));
	else if (qp->send.last_control && index == (uint16_t)(be64toh(qp->send.last_control) >> 40))
		expected = qp->send.last_control;
	else
		return; /* the NIC has gone past that request, so its block may hold another by now */
	if (doorbell != expected)
		malformed(context->process, "QP %#x: the doorbell is %016lx, but the request at block %u starts %016lx",
			  number, be64toh(doorbell), index, be64toh(expected));
}

static void retry_now(struct timer *timer)
{
	struct qp *qp = CONTAINER(timer, struct qp, send.retry_timer);

	qp->send.retrying = false;
	requester_run(qp);
}

/* The delays that the 32 codes of an RNR timer stand for go 10, 20, 30, 40, 60, 80, 120 µs and so on. */
static uint64_t rnr_delay(uint8_t code)
{
	unsigned step = code ?: 32;

	if (step == 1)
		return 10 * MICROSECOND;
	return (step % 2 ? 30 : 20) * MICROSECOND << (step / 2 - 1);
}

/* wait_to_retry reports whether the request gets another attempt. */
static bool wait_to_retry(struct qp *qp, enum syndrome syndrome, uint8_t rnr_timer)
{
	const struct ib_uverbs_modify_qp *set = &qp->attributes;

	if (syndrome == RETRIES_EXCEEDED) {
		if (set->timeout) /* 0 waits for ever */
			timer_start(&qp->send.retry_timer, 4096ull << set->timeout, retry_now);
		qp->send.timeouts++;
		sysfs_count(device_of(qp), ACK_TIMEOUTS, 1);
	} else if (syndrome == RNR_RETRIES_EXCEEDED &&
		   (set->rnr_retry == RNR_RETRY_FOR_EVER || qp->send.rnr_naks < set->rnr_retry)) {
		timer_start(&qp->send.retry_timer, rnr_delay(rnr_timer), retry_now);
		qp->send.rnr_naks++;
		qp->send.timeouts = 0;
	} else {
		return false;
	}
	qp->send.retrying = true;
	return true;
}

static enum syndrome execute(struct qp *qp, uint8_t *bytes, struct cqe *cqe, uint8_t *rnr_timer)
{
	struct wqe wqe;
	struct spans spans;
	enum syndrome syndrome = wqe_decode(qp, bytes, &wqe);

	if (syndrome || wqe.control->opcode == OP_NOP)
		return syndrome;
	if (wqe.umr)
		return key_change(qp, be32toh(wqe.control->immediate), wqe.umr,
				  wqe.umr->translation_size ? (const void *)wqe.data : NULL);

	uint64_t length = wqe_length(&wqe);
	bool fetches = wqe.atomic || wqe.control->opcode == OP_READ;

	if (length > MAX_MESSAGE || (wqe.atomic && length != sizeof(uint64_t)))
		return LOCAL_LENGTH_ERROR;
	cqe->length = htobe32(length);
	spans_clear(&spans);
	if (fetches && length && length <= qp->send_data_in_cqe && wqe.control->flags & CONTROL_SIGNALED) {
		spans_add_bytes(&spans, cqe->data, length);
		cqe->opcode_and_owner |= CQE_DATA_32;
	} else {
		syndrome = wqe_spans(qp, &wqe, fetches ? IB_UVERBS_ACCESS_LOCAL_WRITE : ACCESS_LOCAL_READ, &spans);
	}
	if (syndrome)
		return syndrome;
	return wqe.datagram ? send_datagram(qp, &wqe, &spans) : respond(qp, &wqe, &spans, rnr_timer);
}

/* A failed request stops all of an RC QP, and only the sending side of the others. */
static void stop_after_failure(struct qp *qp)
{
	if (qp->type == IB_UVERBS_QPT_RC)
		qp_fail(qp);
	else if (qp->state == RTS)
		qp->state = SQE;
}

/* run_request reports whether the request has finished, with success or not. */
static bool run_request(struct qp *qp, uint8_t *bytes)
{
	const struct control_segment *control = (const void *)bytes;
	struct long_cqe entry = { 0 };
	enum syndrome syndrome;
	uint8_t rnr_timer = 0;

	if (qp->state != RTS) {
		syndrome = FLUSHED;
	} else if (qp->send.timeouts > qp->attributes.retry_cnt) {
		syndrome = RETRIES_EXCEEDED;
	} else {
		syndrome = execute(qp, bytes, &entry.cqe, &rnr_timer);
		if (process_of(&qp->object)->aborted || (qp->state == RTS && wait_to_retry(qp, syndrome, rnr_timer)))
			return false;
	}
	requests_executed++;
	memcpy(&qp->send.last_control, control, sizeof(qp->send.last_control));
	qp->send.next += wqe_blocks(control);
	qp->send.timeouts = 0;
	qp->send.rnr_naks = 0;

	if (syndrome)
		entry.cqe = (struct cqe){ .syndrome = syndrome, .opcode_and_owner = CQE_SEND_FAILED << CQE_OPCODE_SHIFT };
	entry.cqe.opcode_and_qp = htobe32(control->opcode << 24);
	entry.cqe.index = control->index;
	if (syndrome || control->flags & CONTROL_SIGNALED)
		qp_complete(qp, qp->send_cq, &qp->send.forecast, &entry);
	if (syndrome)
		stop_after_failure(qp);
	return true;
}

/* run_some runs the requests that one read of the ring brings, and reports whether more can follow. */
static bool run_some(struct qp *qp)
{
	_Alignas(8) uint8_t copy[BLOCKS_PER_READ * BLOCK_SIZE];
	unsigned blocks = MIN(blocks_posted(qp), BLOCKS_PER_READ);

	if (!read_ring(qp, qp->send.next, copy, blocks))
		return false;
	for (unsigned block = 0; block < blocks;) {
		uint8_t *bytes = copy + block * BLOCK_SIZE;

		if (!wqe_check_control(qp, (const void *)bytes, blocks_posted(qp)))
			return false;
		block += wqe_blocks((const void *)bytes);
		if (block <= blocks && !run_request(qp, bytes))
			return false;
	}
	return true;
}

void requester_run(struct qp *qp)
{
	if (qp->state < RTS || qp->send.retrying || process_of(&qp->object)->aborted || !read_record(qp))
		return;
	if (qp->state == ERR && blocks_posted(qp))
		receives_flush(qp); /* a program that drains a QP posts to both queues */
	while (blocks_posted(qp))
		if (!run_some(qp))
			return;
}
