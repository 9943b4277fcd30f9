/*
 * Decoding a send request. A wrong request that libmlx5 could have written gets the error that a
 * NIC would give. One that no correct writer of the ring can produce aborts the program.
 */
#include "verbs.h"

static bool refuse(struct qp *qp, const struct control_segment *control, const char *reason)
{
	const __be32 *words = (const void *)control;

	malformed(process_of(&qp->object), "QP %#x: the request at block %u, which starts %08x %08x %08x %08x, %s",
		  qp->number, qp->send.next, be32toh(words[0]), be32toh(words[1]), be32toh(words[2]), be32toh(words[3]),
		  reason);
	return false;
}

bool wqe_check_control(struct qp *qp, const struct control_segment *control, unsigned blocks_posted)
{
	if (be32toh(control->qp_and_size) >> 8 != qp->number)
		return refuse(qp, control, "has another QP's number");
	if (be16toh(control->index) != qp->send.next)
		return refuse(qp, control, "has another block's index");
	if (wqe_segments(control) == 0 || wqe_segments(control) >= MAX_SEND_SIZE / SEGMENT_SIZE)
		return refuse(qp, control, "must have from 1 to 63 segments");
	if (wqe_blocks(control) > blocks_posted)
		return refuse(qp, control, "goes on past the doorbell record");
	if (control->modifier || control->flags & ~(CONTROL_SOLICITED | CONTROL_SIGNALED | CONTROL_FENCES))
		return refuse(qp, control, "has flags that the model does not know");
	return true;
}

static bool is_allowed(uint8_t type, enum opcode opcode)
{
	switch (opcode) {
	case OP_NOP:
	case OP_SEND:
	case OP_SEND_IMMEDIATE:
		return true;
	case OP_WRITE:
	case OP_WRITE_IMMEDIATE:
	case OP_SEND_INVALIDATE:
	case OP_UMR:
		return type != IB_UVERBS_QPT_UD;
	default:
		return type == IB_UVERBS_QPT_RC;
	}
}

static void *take(struct wqe *wqe, size_t size)
{
	wqe->data += size;
	return wqe->data - size;
}

/* take_headers fails for an opcode that it does not know. */
static bool take_headers(struct qp *qp, struct wqe *wqe)
{
	switch (wqe->control->opcode) {
	case OP_NOP:
		wqe->data = wqe->end;
		return true;
	case OP_SEND:
	case OP_SEND_IMMEDIATE:
	case OP_SEND_INVALIDATE:
		if (qp->type == IB_UVERBS_QPT_UD)
			wqe->datagram = take(wqe, sizeof(*wqe->datagram));
		return true;
	case OP_WRITE:
	case OP_WRITE_IMMEDIATE:
	case OP_READ:
		wqe->remote = take(wqe, sizeof(*wqe->remote));
		return true;
	case OP_COMPARE_SWAP:
	case OP_FETCH_ADD:
		wqe->remote = take(wqe, sizeof(*wqe->remote));
		wqe->atomic = take(wqe, sizeof(*wqe->atomic));
		return true;
	case OP_UMR:
		wqe->umr = take(wqe, sizeof(*wqe->umr));
		return true;
	default:
		return false;
	}
}

static bool is_inline(const struct data_segment *segment)
{
	return be32toh(segment->length) & INLINE_DATA;
}

static uint32_t inline_length(const struct data_segment *segment)
{
	return be32toh(segment->length) & ~INLINE_DATA;
}

static size_t size_in_ring(const struct data_segment *segment)
{
	if (!is_inline(segment))
		return SEGMENT_SIZE;
	return roundup(sizeof(segment->length) + inline_length(segment), SEGMENT_SIZE);
}

#define FOR_EACH_SEGMENT(segment, wqe) \
	for (struct data_segment *segment = (void *)(wqe)->data; (uint8_t *)segment < (wqe)->end; \
	     segment = (void *)((uint8_t *)segment + size_in_ring(segment)))

/* find_flaw returns NULL for a request that is well formed. */
static const char *find_flaw(const struct wqe *wqe)
{
	if (wqe->data > wqe->end)
		return "has too few segments for its opcode";
	if (wqe->datagram && !(be32toh(wqe->datagram->qp_number) & EXTENDED_ADDRESS))
		return "has an address that is not marked as extended";
	if (wqe->umr && !(wqe->umr->flags & UMR_INLINE))
		return "is a UMR whose translation is not inline";
	if (wqe->umr && wqe->umr->translation_size && wqe->end - wqe->data < be16toh(wqe->umr->translation_size) * SEGMENT_SIZE)
		return "is a UMR that is shorter than its translation";
	if (wqe->umr)
		return NULL;
	FOR_EACH_SEGMENT(segment, wqe)
		if (size_in_ring(segment) > (size_t)(wqe->end - (uint8_t *)segment))
			return "has more inline data than segments";
	return NULL;
}

enum syndrome wqe_decode(struct qp *qp, uint8_t *bytes, struct wqe *wqe)
{
	const struct control_segment *control = (const void *)bytes;

	*wqe = (struct wqe){
		.control = control,
		.data = bytes + sizeof(*control),
		.end = bytes + wqe_segments(control) * SEGMENT_SIZE,
	};

	bool known = take_headers(qp, wqe);

	if (known && !is_allowed(qp->type, control->opcode))
		return LOCAL_OPERATION_ERROR;

	const char *flaw = known ? find_flaw(wqe) : "has an opcode that the model does not know";

	if (flaw) {
		refuse(qp, control, flaw);
		return LOCAL_OPERATION_ERROR;
	}
	return SUCCESS;
}

uint64_t wqe_length(const struct wqe *wqe)
{
	uint64_t length = 0;

	FOR_EACH_SEGMENT(segment, wqe)
		length += is_inline(segment) ? inline_length(segment) : segment_length(segment);
	return length;
}

/* wqe_spans checks the request's own buffers. */
enum syndrome wqe_spans(struct qp *qp, const struct wqe *wqe, unsigned access, struct spans *spans)
{
	FOR_EACH_SEGMENT(segment, wqe) {
		if (is_inline(segment) && access != ACCESS_LOCAL_READ)
			return LOCAL_OPERATION_ERROR;
		if (is_inline(segment))
			spans_add_bytes(spans, &segment->key, inline_length(segment));
		else if (!spans_add(spans, qp, qp->pd, be32toh(segment->key), be64toh(segment->address),
				    segment_length(segment), access))
			return LOCAL_PROTECTION_ERROR;
	}
	return SUCCESS;
}
