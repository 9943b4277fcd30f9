/*
 * The system calls on /dev/infiniband/uverbsN. Most commands come by write, which libibverbs falls
 * back to when the kernel lacks an ioctl method. The few methods here have no such form.
 */
#include <stdlib.h>

#include "verbs.h"

/* A command with a response starts with its address. An extended one has it in a second header. */
struct row {
	const char *name;
	command_handler *command;
	uint32_t number;
	uint16_t in_size, out_size; /* of the classic form; the driver's parts follow */
	bool has_extended_form; /* the handler then reads that form */
	method_handler *method;
	uint16_t object;
};

#define IN(name) sizeof(struct ib_uverbs_##name)
#define COMMAND(name, NAME) { #name, name, IB_USER_VERBS_CMD_##NAME, IN(name) }
#define QUERY(name, NAME) { #name, name, IB_USER_VERBS_CMD_##NAME, IN(name), IN(name##_resp) }
#define EXTENDED(name, NAME, out_size) { #name, name, IB_USER_VERBS_CMD_##NAME, IN(name), out_size, true }
#define METHOD(handler, OBJECT, NUMBER) { #handler, .method = handler, .object = OBJECT, .number = NUMBER }

static const struct row rows[] = {
	QUERY(get_context, GET_CONTEXT),
	EXTENDED(query_device, QUERY_DEVICE, IN(query_device_resp)),
	QUERY(query_port, QUERY_PORT),
	QUERY(alloc_pd, ALLOC_PD),
	COMMAND(dealloc_pd, DEALLOC_PD),
	QUERY(create_ah, CREATE_AH),
	COMMAND(destroy_ah, DESTROY_AH),
	QUERY(reg_mr, REG_MR),
	QUERY(rereg_mr, REREG_MR),
	COMMAND(dereg_mr, DEREG_MR),
	QUERY(alloc_mw, ALLOC_MW),
	COMMAND(dealloc_mw, DEALLOC_MW),
	QUERY(create_comp_channel, CREATE_COMP_CHANNEL),
	EXTENDED(create_cq, CREATE_CQ, IN(create_cq_resp)),
	QUERY(resize_cq, RESIZE_CQ),
	QUERY(destroy_cq, DESTROY_CQ),
	EXTENDED(create_qp, CREATE_QP, IN(create_qp_resp)),
	QUERY(query_qp, QUERY_QP),
	EXTENDED(modify_qp, MODIFY_QP, 0),
	QUERY(destroy_qp, DESTROY_QP),
	COMMAND(attach_mcast, ATTACH_MCAST),
	COMMAND(detach_mcast, DETACH_MCAST),
	QUERY(create_srq, CREATE_SRQ),
	COMMAND(modify_srq, MODIFY_SRQ),
	QUERY(query_srq, QUERY_SRQ),
	QUERY(destroy_srq, DESTROY_SRQ),
	METHOD(query_gid_entry, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_ENTRY),
	METHOD(query_gid_table, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_GID_TABLE),
	METHOD(reg_dmabuf_mr, UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR),
	METHOD(alloc_uar, MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC),
	METHOD(destroy_uar, MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY),
};

_Static_assert(COUNT(rows) <= COUNT(((struct process *)0)->commands), "each row has a counter");

int64_t uverbs_count(const struct process *process, const char *name)
{
	uint64_t all = 0;

	for (size_t i = 0; i < COUNT(rows); i++) {
		if (strcmp(rows[i].name, name) == 0)
			return process->commands[i];
		all += process->commands[i];
	}
	return strcmp(name, "verbs") == 0 ? (int64_t)all : -ENOENT;
}

static int counted(struct call *call, const struct row *row, int result)
{
	if (result != -ERESTART)
		call->process->commands[row - rows]++;
	return result;
}

/* Where the four parts of a command are. */
struct layout {
	size_t in, in_length, driver_in, driver_in_length; /* in what was written */
	uint64_t out;
	size_t out_length, driver_out_length;
};

static int lay_out_classic(const struct row *row, const struct ib_uverbs_cmd_hdr *header, size_t length,
			   struct layout *layout)
{
	size_t skipped = row->has_extended_form && row->out_size ? sizeof(layout->out) : 0;

	if (header->in_words * 4u != length || length < sizeof(*header) + row->in_size)
		return -EINVAL;
	if (header->out_words * 4u < row->out_size)
		return -ENOSPC;
	layout->in = sizeof(*header) + skipped;
	layout->in_length = row->in_size - skipped;
	layout->driver_in = sizeof(*header) + row->in_size;
	layout->driver_in_length = length - layout->driver_in;
	if (row->out_size) {
		memcpy(&layout->out, header + 1, sizeof(layout->out));
		layout->out_length = row->out_size;
		layout->driver_out_length = header->out_words * 4u - row->out_size;
	}
	return 0;
}

static int lay_out_extended(const struct row *row, const struct ib_uverbs_cmd_hdr *header, size_t length,
			    struct layout *layout)
{
	const struct ib_uverbs_ex_cmd_hdr *second = (const void *)(header + 1);

	if (!row->has_extended_form)
		return -EOPNOTSUPP;
	layout->in = sizeof(*header) + sizeof(*second);
	layout->in_length = header->in_words * 8u;
	layout->driver_in = layout->in + layout->in_length;
	layout->driver_in_length = second->provider_in_words * 8u;
	layout->out = second->response;
	layout->out_length = header->out_words * 8u;
	layout->driver_out_length = second->provider_out_words * 8u;
	return layout->driver_in + layout->driver_in_length == length ? 0 : -EINVAL;
}

static int run_command(struct call *call, struct context *context, const struct row *row, const uint8_t *data,
		       const struct layout *layout)
{
	struct {
		_Alignas(8) uint8_t in[sizeof(call->request->data)], driver_in[sizeof(call->request->data)];
		_Alignas(8) uint8_t out[1024], driver_out[1024];
	} buffers = { 0 };
	struct command command = {
		call, context, buffers.in, buffers.driver_in, buffers.out, buffers.driver_out, layout->out_length, layout->out,
	};

	if (layout->out_length > sizeof(buffers.out) || layout->driver_out_length > sizeof(buffers.driver_out))
		return -EINVAL;
	memcpy(buffers.in, data + layout->in, layout->in_length);
	memcpy(buffers.driver_in, data + layout->driver_in, layout->driver_in_length);
	return counted(call, row, row->command(&command)) ?:
	       process_write(call->process, layout->out, buffers.out, layout->out_length) ?:
	       process_write(call->process, layout->out + layout->out_length, buffers.driver_out, layout->driver_out_length);
}

static int uverbs_write(struct call *call, struct file *file, const void *data, size_t length)
{
	const struct ib_uverbs_cmd_hdr *header = data;
	struct context *context = file->private;
	struct layout layout = { 0 };

	if (call->process != context->process)
		return -EACCES;
	if (length < sizeof(*header))
		return -EINVAL;
	for (const struct row *row = rows; row < rows + COUNT(rows); row++) {
		if (!row->command || row->number != (header->command & IB_USER_VERBS_CMD_COMMAND_MASK))
			continue;
		if (!context->events && row->command != get_context)
			return -EINVAL;

		bool extended = header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED;
		int err = (extended ? lay_out_extended : lay_out_classic)(row, header, length, &layout);

		return err ?: run_command(call, context, row, data, &layout);
	}
	return -EOPNOTSUPP;
}

static const struct ib_uverbs_attr *find_attribute(struct method *method, uint16_t id)
{
	for (unsigned i = 0; i < method->count; i++)
		if (method->attributes[i].attr_id == id)
			return &method->attributes[i];
	return NULL;
}

/* method_in returns a number or a handle, or 0 if the attribute is missing. */
uint64_t method_in(struct method *method, uint16_t id)
{
	const struct ib_uverbs_attr *attribute = find_attribute(method, id);

	return attribute ? attribute->data : 0;
}

int method_out(struct method *method, uint16_t id, const void *data, size_t length)
{
	const struct ib_uverbs_attr *attribute = find_attribute(method, id);

	if (!attribute || attribute->len < length)
		return -EINVAL;
	return process_write(method->call->process, attribute->data, data, length);
}

int method_out_handle(struct method *method, uint16_t id, const struct object *object)
{
	const struct ib_uverbs_attr *attribute = find_attribute(method, id);
	uint64_t handle = object->handle;

	if (!attribute)
		return -EINVAL;

	size_t offset = (const char *)&attribute->data - (const char *)method->attributes;

	return process_write(method->call->process, method->address + offset, &handle, sizeof(handle));
}

static int uverbs_ioctl(struct call *call, struct file *file, uint64_t address)
{
	struct ib_uverbs_ioctl_hdr header;
	struct ib_uverbs_attr attributes[16];
	int err = process_read(call->process, address, &header, sizeof(header));

	if (err)
		return err;
	for (const struct row *row = rows; row < rows + COUNT(rows); row++) {
		if (!row->method || row->object != header.object_id || row->number != header.method_id)
			continue;

		struct method method = { call, file->private, address + sizeof(header), attributes, header.num_attrs };

		if (method.count > COUNT(attributes) || !method.context->events)
			return -EINVAL;
		return process_read(call->process, method.address, attributes, method.count * sizeof(*attributes)) ?:
		       counted(call, row, row->method(&method));
	}
	return -EPROTONOSUPPORT;
}

const struct file_ops uverbs_ops = {
	.open = context_open,
	.write = uverbs_write,
	.ioctl = uverbs_ioctl,
	.mmap = uar_mmap,
	.release = context_release,
};
