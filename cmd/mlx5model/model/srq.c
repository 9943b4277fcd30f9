/* Shared receive queues. The entries form a linked list, and the doorbell record counts the posts. */
#include "verbs.h"

enum { MODIFY_SIZE = 1, MODIFY_LIMIT = 2 };

/* srq_read reads one entry, and the index of the entry after it. */
bool srq_read(struct srq *srq, uint16_t index, struct receive *receive, uint16_t *next)
{
	struct {
		struct srq_link_segment link;
		struct data_segment segments[COUNT(receive->segments)];
	} entry;
	struct process *process = process_of(&srq->object);

	if (process_read(process, srq->ring + index * srq->entry_size, &entry, srq->entry_size))
		return false;
	*next = be16toh(entry.link.next);
	if (*next >= srq->entries || *next == index) {
		malformed(process, "entry %u of an SRQ of %u entries links to entry %u", index, srq->entries, *next);
		return false;
	}
	receive->index = index;
	receive->count = srq->entry_size / SEGMENT_SIZE - 1;
	memcpy(receive->segments, entry.segments, receive->count * SEGMENT_SIZE);
	return true;
}

bool srq_take(struct srq *srq, struct receive *receive)
{
	if (srq->limit || (uint16_t)srq->posted == srq->taken)
		process_read_record(process_of(&srq->object), srq->record, &srq->posted);

	uint16_t waiting = srq->posted - srq->taken;

	if (waiting > srq->entries) {
		malformed(process_of(&srq->object), "the doorbell record of an SRQ of %u entries says that %u are posted",
			  srq->entries, waiting);
		return false;
	}
	if (!waiting || !srq_read(srq, srq->head, receive, &srq->head))
		return false;
	srq->taken++;
	if (waiting - 1u < srq->limit) {
		srq->limit = 0;
		object_raise(&srq->object, EVENT_SRQ_LIMIT);
	}
	return true;
}

static void srq_destroy(struct object *object)
{
	((struct srq *)object)->pd->users--;
}

int create_srq(struct command *command)
{
	const struct ib_uverbs_create_srq *in = command->in;
	const struct mlx5_ib_create_srq *driver_in = command->driver_in;
	struct ib_uverbs_create_srq_resp *out = command->out;
	struct mlx5_ib_create_srq_resp *driver_out = command->driver_out;
	struct object *pd = object_find(command->context, KIND_PD, in->pd_handle);

	if (!pd || in->max_wr >= MAX_RING || in->max_sge >= MAX_RECEIVE_SIZE / SEGMENT_SIZE)
		return -EINVAL;

	struct srq *srq = object_create(command->context, KIND_SRQ, sizeof(*srq), srq_destroy);

	srq->object.user_handle = in->user_handle;
	srq->pd = pd;
	pd->users++;
	srq->ring = driver_in->buf_addr;
	srq->record = driver_in->db_addr;
	srq->entries = round_up_to_power_of_two(in->max_wr + 1);
	srq->entry_size = round_up_to_power_of_two(MAX(in->max_sge + 1, 2) * SEGMENT_SIZE);
	srq->max_sge = in->max_sge;

	out->srq_handle = srq->object.handle;
	out->max_wr = srq->entries - 1;
	out->max_sge = srq->max_sge;
	driver_out->srqn = srq->object.handle;
	return 0;
}

int modify_srq(struct command *command)
{
	const struct ib_uverbs_modify_srq *in = command->in;
	struct srq *srq = object_find(command->context, KIND_SRQ, in->srq_handle);

	if (!srq || in->attr_mask & MODIFY_SIZE)
		return -EINVAL;
	if (in->attr_mask & MODIFY_LIMIT) {
		if (in->srq_limit >= srq->entries)
			return -EINVAL;
		srq->limit = in->srq_limit;
	}
	return 0;
}

int query_srq(struct command *command)
{
	const struct ib_uverbs_query_srq *in = command->in;
	struct ib_uverbs_query_srq_resp *out = command->out;
	struct srq *srq = object_find(command->context, KIND_SRQ, in->srq_handle);

	if (!srq)
		return -EINVAL;
	*out = (struct ib_uverbs_query_srq_resp){ srq->entries - 1, srq->max_sge, srq->limit };
	return 0;
}

int destroy_srq(struct command *command)
{
	const struct ib_uverbs_destroy_srq *in = command->in;
	struct ib_uverbs_destroy_srq_resp *out = command->out;

	return object_destroy(command->context, KIND_SRQ, in->srq_handle, &out->events_reported);
}
