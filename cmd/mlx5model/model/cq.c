/*
 * Completion queues and their channels.
 *
 * Entries that follow each other in one CQ are staged, and written together. The owner byte of the
 * first is written last, and a program polls in order, so it never sees half an entry.
 *
 * To arm a CQ, a program writes its arm record and then the CQ doorbell. The record has a sequence
 * number, which the program advances for each event that it reads, and an arming that repeats the
 * last event's number is ignored. It also has the program's index, and the event comes at once if
 * there are completions past that which came after the last event.
 */
#include <stdlib.h>

#include "verbs.h"

enum { SEQUENCE_MASK = 3 };

static const struct file_ops channel_ops;

static struct {
	struct cq *cq; /* or NULL */
	size_t offset; /* in the ring, around whose end the entries may wrap */
	size_t length;
	uint8_t bytes[MAX_RING * sizeof(struct cqe)];
} staged;

static uint32_t distance(uint32_t from, uint32_t to)
{
	return (to - from) & CQ_INDEX_MASK;
}

static void set_unannounced(struct cq *cq, bool unannounced)
{
	if (unannounced && !cq->unannounced)
		LIST_INSERT_HEAD(&cq->uar->unannounced, cq, unannounced_link);
	if (!unannounced && cq->unannounced)
		LIST_REMOVE(cq, unannounced_link);
	cq->unannounced = unannounced;
}

static void read_consumed(struct cq *cq)
{
	process_read_record(process_of(&cq->object), cq->records + RECORD_CONSUMED, &cq->consumed);
}

static bool is_armed(struct cq *cq)
{
	if (cq->uar->cq_doorbells == cq->last_doorbells)
		return false;
	process_read_record(process_of(&cq->object), cq->records + RECORD_ARM, &cq->arm_record);
	return (cq->arm_record >> ARM_SEQUENCE_SHIFT & SEQUENCE_MASK) != cq->last_sequence;
}

static void notify_if_armed(struct cq *cq)
{
	if (!is_armed(cq))
		return;

	uint32_t unseen = MIN(distance(cq->arm_record, cq->produced), cq->produced - cq->notified);
	struct ib_uverbs_comp_event_desc event = { cq->object.user_handle };

	if (!unseen || (cq->arm_record & ARM_SOLICITED_ONLY && cq->produced - cq->solicited >= unseen))
		return;
	cq->last_sequence = cq->arm_record >> ARM_SEQUENCE_SHIFT & SEQUENCE_MASK;
	cq->last_doorbells = cq->uar->cq_doorbells;
	cq->notified = cq->produced;
	cq->notifications++;
	file_push(cq->channel, &event, sizeof(event));
}

/* All of a context's CQs share one doorbell. Only those with unpolled entries can need an event now. */
void cqs_rung(struct uar *uar)
{
	cq_publish();
	uar->cq_doorbells++;
	for (struct cq *cq = LIST_FIRST(&uar->unannounced), *next; cq; cq = next) {
		next = LIST_NEXT(cq, unannounced_link);
		notify_if_armed(cq);
		read_consumed(cq);
		set_unannounced(cq, distance(cq->consumed, cq->produced) && cq->notified != cq->produced);
	}
}

void cq_publish(void)
{
	struct cq *cq = staged.cq;

	if (!cq)
		return;
	staged.cq = NULL;

	struct process *process = process_of(&cq->object);
	size_t before_end = MIN(staged.length, cq->entries * cq->entry_size - staged.offset);
	uint8_t *owner = &staged.bytes[cq->entry_size - 1];
	uint8_t valid = *owner;

	*owner = CQE_INVALID << CQE_OPCODE_SHIFT | (~valid & CQE_OWNER);
	process_write(process, cq->ring + staged.offset, staged.bytes, before_end);
	if (before_end < staged.length)
		process_write(process, cq->ring, staged.bytes + before_end, staged.length - before_end);
	cq->published_at = now();
	process_write(process, cq->ring + staged.offset + cq->entry_size - 1, &valid, sizeof(valid));
	if (cq->channel) {
		set_unannounced(cq, true);
		notify_if_armed(cq);
	}
}

static void stage(struct cq *cq, const struct long_cqe *entry)
{
	if (staged.cq != cq || staged.length == MIN(sizeof(staged.bytes), cq->entries * cq->entry_size)) {
		cq_publish();
		staged.cq = cq;
		staged.offset = (cq->produced & (cq->entries - 1)) * cq->entry_size;
		staged.length = 0;
	}
	memcpy(staged.bytes + staged.length, (const uint8_t *)(entry + 1) - cq->entry_size, cq->entry_size);
	staged.length += cq->entry_size;
	if (cq->produced & cq->entries)
		staged.bytes[staged.length - 1] |= CQE_OWNER;
	cq->produced++;
}

static bool is_full(struct cq *cq)
{
	if (cq->ignores_overrun || distance(cq->consumed, cq->produced) < cq->entries)
		return false;
	read_consumed(cq);
	return distance(cq->consumed, cq->produced) >= cq->entries;
}

/* cq_push fails once the CQ has overrun. */
bool cq_push(struct cq *cq, const struct long_cqe *entry)
{
	enum cqe_opcode opcode = entry->cqe.opcode_and_owner >> CQE_OPCODE_SHIFT;

	if (!cq->overrun && is_full(cq)) {
		cq->overrun = true;
		object_raise(&cq->object, EVENT_CQ_ERROR);
	}
	if (cq->overrun)
		return false;
	stage(cq, entry);
	if (entry->cqe.opcode_and_owner & CQE_SOLICITED || opcode == CQE_SEND_FAILED || opcode == CQE_RECEIVE_FAILED)
		cq->solicited = cq->produced;
	return true;
}

int create_comp_channel(struct command *command)
{
	int fd;

	file_create(command->context->process, &channel_ops, &fd);
	call_install(command->call, fd, command->out_address + offsetof(struct ib_uverbs_create_comp_channel_resp, fd));
	return 0;
}

static void cq_destroy(struct object *object)
{
	struct cq *cq = (struct cq *)object;

	cq_publish();
	set_unannounced(cq, false);
	cq->uar->object.users--;
	if (cq->channel)
		file_release(cq->channel);
}

int create_cq(struct command *command)
{
	const struct ib_uverbs_ex_create_cq *in = command->in;
	const struct mlx5_ib_create_cq *driver_in = command->driver_in;
	struct ib_uverbs_ex_create_cq_resp *out = command->out;
	struct mlx5_ib_create_cq_resp *driver_out = command->driver_out;
	struct file *channel = NULL;

	if (in->comp_vector >= COMPLETION_VECTORS || in->cqe >= MAX_CQ_ENTRIES || driver_in->cqe_comp_en)
		return -EINVAL;
	if (driver_in->cqe_size != sizeof(struct cqe) && driver_in->cqe_size != sizeof(struct long_cqe))
		return -EINVAL;
	if (in->comp_channel >= 0) {
		int err = call_file(command->call, in->comp_channel, &channel);

		if (err || channel->ops != &channel_ops)
			return err ?: -EBADF;
	}

	struct uar *uar = uar_attach(command->context, driver_in->uar_page_index);

	if (!uar)
		return -EINVAL;

	struct cq *cq = object_create(command->context, KIND_CQ, sizeof(*cq), cq_destroy);

	cq->object.user_handle = in->user_handle;
	cq->uar = uar;
	cq->channel = channel;
	if (channel)
		file_hold(channel);
	cq->ring = driver_in->buf_addr;
	cq->records = driver_in->db_addr;
	cq->entries = round_up_to_power_of_two(in->cqe + 1);
	cq->entry_size = driver_in->cqe_size;
	cq->ignores_overrun = in->flags & IB_UVERBS_CQ_FLAGS_IGNORE_OVERRUN;

	/* The first arming writes a record of 0. The record is preset to another value, so that the change can be seen. */
	cq->last_sequence = SEQUENCE_MASK;
	cq->last_doorbells = uar->cq_doorbells;
	cq->arm_record = SEQUENCE_MASK << ARM_SEQUENCE_SHIFT;

	uint32_t record = htobe32(cq->arm_record);

	out->base.cq_handle = cq->object.handle;
	out->base.cqe = cq->entries - 1;
	out->response_length = sizeof(*out);
	driver_out->cqn = cq->object.handle;
	return process_write(command->context->process, cq->records + RECORD_ARM, &record, sizeof(record));
}

/* A special entry ends the old ring. The library copies the entries before it to the new one. */
int resize_cq(struct command *command)
{
	const struct ib_uverbs_resize_cq *in = command->in;
	const struct mlx5_ib_resize_cq *driver_in = command->driver_in;
	struct ib_uverbs_resize_cq_resp *out = command->out;
	struct cq *cq = object_find(command->context, KIND_CQ, in->cq_handle);

	if (!cq || cq->overrun || in->cqe < 1 || in->cqe >= MAX_CQ_ENTRIES || driver_in->cqe_size != cq->entry_size)
		return -EINVAL;

	uint32_t entries = round_up_to_power_of_two(in->cqe + 1);

	read_consumed(cq);
	if (distance(cq->consumed, cq->produced) >= MIN(entries, cq->entries))
		return -EINVAL;
	stage(cq, &(struct long_cqe){ .cqe.opcode_and_owner = CQE_RESIZED << CQE_OPCODE_SHIFT });
	cq_publish();
	cq->ring = driver_in->buf_addr;
	cq->entries = entries;
	out->cqe = entries - 1;
	return 0;
}

int destroy_cq(struct command *command)
{
	const struct ib_uverbs_destroy_cq *in = command->in;
	struct ib_uverbs_destroy_cq_resp *out = command->out;
	struct cq *cq = object_find(command->context, KIND_CQ, in->cq_handle);

	if (cq && !cq->object.users && cq->notifications)
		out->comp_events_reported = cq->notifications - file_withdraw(cq->channel, cq->object.user_handle,
									      sizeof(struct ib_uverbs_comp_event_desc));
	return object_destroy(command->context, KIND_CQ, in->cq_handle, &out->async_events_reported);
}
