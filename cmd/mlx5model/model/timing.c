/*
 * Timing a program's posts and polls with none of the model's time among them.
 *
 * 1. The program pauses the NIC, posts once, and steps it. The NIC notes each queue's last completion.
 * 2. The program has it predict a window: the NIC writes that many more completions like the
 *    last, before their requests exist. The rings must have room for the whole window.
 * 3. It times the window. Each poll finds its completions, and the NIC does nothing.
 * 4. It steps the NIC, which carries out the requests and aborts the program unless their
 *    completions are the ones that it predicted.
 */
#include "verbs.h"

static LIST_HEAD(, forecast) unfulfilled;

void timing_forget(struct forecast *forecast)
{
	if (forecast->pending)
		LIST_REMOVE(forecast, link);
	*forecast = (struct forecast){ 0 };
}

static bool uses_srq(const struct qp *qp, const struct forecast *forecast)
{
	return qp->srq && forecast == &qp->receive.forecast;
}

/* timing_observe sees every completion, and reports whether it was written beforehand. */
bool timing_observe(struct qp *qp, struct forecast *forecast, const struct long_cqe *entry)
{
	uint16_t index = be16toh(entry->cqe.index);
	uint16_t last_index = be16toh(forecast->last.cqe.index);

	if (!forecast->pending) {
		uint16_t first_stride = forecast == &qp->send.forecast ? qp->send.next : 1;

		forecast->stride = forecast->seen ? index - last_index : first_stride;
		forecast->last = *entry;
		forecast->seen = true;
		return false;
	}
	forecast->last.cqe.index = uses_srq(qp, forecast) ? entry->cqe.index : htobe16(last_index + forecast->stride);
	if (memcmp(&forecast->last, entry, sizeof(*entry)))
		malformed(process_of(&qp->object), "QP %#x: the completion of entry %u, with syndrome %#x, is not as predicted",
			  qp->number, index, entry->cqe.syndrome);
	if (--forecast->pending == 0)
		LIST_REMOVE(forecast, link);
	return true;
}

void timing_check_fulfilled(struct process *process)
{
	struct forecast *forecast;

	LIST_FOREACH(forecast, &unfulfilled, link)
		if (process_of(&forecast->qp->object) == process)
			malformed(process, "QP %#x: %u completions were predicted, and no request led to them",
				  forecast->qp->number, forecast->pending);
}

static int predict(struct qp *qp, struct cq *cq, struct forecast *forecast, unsigned count)
{
	struct long_cqe entry = forecast->last;
	uint16_t srq_head = qp->srq ? qp->srq->head : 0;
	struct receive receive;

	if (!count)
		return 0;
	if (!forecast->seen || forecast->pending)
		return -EINVAL;
	forecast->qp = qp;
	forecast->pending = count;
	LIST_INSERT_HEAD(&unfulfilled, forecast, link);
	while (count--) {
		if (!uses_srq(qp, forecast))
			entry.cqe.index = htobe16(be16toh(entry.cqe.index) + forecast->stride);
		else if (srq_read(qp->srq, srq_head, &receive, &srq_head))
			entry.cqe.index = htobe16(receive.index);
		if (!cq_push(cq, &entry))
			return -EOVERFLOW;
	}
	return 0;
}

static struct region ring_of(const struct cq *cq)
{
	return (struct region){ cq->ring, (uint64_t)cq->entries * cq->entry_size };
}

/* It returns in warm the memory that the window will touch. */
int timing_predict(struct qp *qp, unsigned sends, unsigned receives, struct region warm[8])
{
	if (!process_of(&qp->object)->paused)
		return -EINVAL;
	*warm++ = (struct region){ qp->records, 1 };
	if (sends) {
		*warm++ = (struct region){ qp->send.ring, qp->send.blocks * BLOCK_SIZE };
		*warm++ = ring_of(qp->send_cq);
	}
	if (receives && qp->srq)
		*warm++ = (struct region){ qp->srq->ring, qp->srq->entries * qp->srq->entry_size };
	if (receives) {
		*warm++ = (struct region){ qp->receive.ring, qp->receive.entries * qp->receive.entry_size };
		*warm++ = ring_of(qp->receive_cq);
	}
	return predict(qp, qp->send_cq, &qp->send.forecast, sends) ?:
	       predict(qp, qp->receive_cq, &qp->receive.forecast, receives);
}
