/* An open device: the handles of its objects, their async events, and its protection domains. */
#include <stdlib.h>

#include "table.h"
#include "verbs.h"

static struct table handles;

void *object_create(struct context *context, enum kind kind, size_t size, void (*destroy)(struct object *))
{
	struct object *object = allocate(size);

	*object = (struct object){ .context = context, .kind = kind, .destroy = destroy };
	object->handle = table_add(&handles, object);
	LIST_INSERT_HEAD(&context->objects[kind], object, link);
	return object;
}

void *object_find(struct context *context, enum kind kind, uint32_t handle)
{
	struct object *object = table_get(&handles, handle);

	return object && object->context == context && object->kind == kind ? object : NULL;
}

static void object_free(struct object *object)
{
	if (object->destroy)
		object->destroy(object);
	LIST_REMOVE(object, link);
	table_remove(&handles, object->handle);
	free(object);
}

/* libibverbs waits for events_read acknowledgements, so events that it has not read are withdrawn. */
int object_destroy(struct context *context, enum kind kind, uint32_t handle, uint32_t *events_read)
{
	struct object *object = object_find(context, kind, handle);

	if (!object)
		return -EINVAL;
	if (object->users)
		return -EBUSY;
	if (object->events)
		*events_read = object->events - file_withdraw(context->events, object->user_handle,
							      sizeof(struct ib_uverbs_async_event_desc));
	object_free(object);
	return 0;
}

void object_raise(struct object *object, enum event event)
{
	struct ib_uverbs_async_event_desc record = { .element = object->user_handle, .event_type = event };

	cq_publish(); /* the completions that led to the event come first */
	object->events++;
	file_push(object->context->events, &record, sizeof(record));
}

int context_open(struct file *file, unsigned minor)
{
	unsigned index = minor - UVERBS_FIRST_MINOR;

	if (index >= device_count)
		return -ENOENT;

	struct context *context = allocate(sizeof(*context));

	context->device = &devices[index];
	context->process = file->opener;
	LIST_INSERT_HEAD(&context->device->contexts, context, link);
	file->private = context;
	return 0;
}

void context_release(struct file *file)
{
	struct context *context = file->private;

	for (enum kind kind = 0; kind < KINDS; kind++)
		while (!LIST_EMPTY(&context->objects[kind]))
			object_free(LIST_FIRST(&context->objects[kind]));
	if (context->events)
		file_release(context->events);
	LIST_REMOVE(context, link);
	free(context);
}

int get_context(struct command *command)
{
	const struct mlx5_ib_alloc_ucontext_req_v2 *driver_in = command->driver_in;
	struct ib_uverbs_get_context_resp *out = command->out;
	struct mlx5_ib_alloc_ucontext_resp *driver_out = command->driver_out;
	struct context *context = command->context;
	int events;

	if (context->events)
		return -EINVAL;
	if (!(driver_in->lib_caps & MLX5_LIB_CAP_DYN_UAR))
		return -EOPNOTSUPP; /* libmlx5 from before rdma-core 29 */
	context->events = file_create(context->process, NULL, &events);
	file_hold(context->events);
	call_install(command->call, events, command->out_address + offsetof(typeof(*out), async_fd));
	out->num_comp_vectors = COMPLETION_VECTORS;

	/* With no tot_bfregs, the library allocates its UAR pages one by one. */
	*driver_out = (struct mlx5_ib_alloc_ucontext_resp){
		.qp_tab_size = MAX_QPS,
		.bf_reg_size = UAR_REGISTER_SIZE,
		.cache_line_size = 64,
		.max_sq_desc_sz = MAX_SEND_SIZE,
		.max_rq_desc_sz = MAX_RECEIVE_SIZE,
		.max_send_wqebb = MAX_RING,
		.max_recv_wr = MAX_RING,
		.max_srq_recv_wr = MAX_RING,
		.num_ports = 1,
		.comp_mask = MLX5_IB_ALLOC_UCONTEXT_RESP_MASK_ECE,
		.response_length = sizeof(*driver_out),
		.cqe_version = 1,
		.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		.clock_info_versions = 1 << MLX5_IB_CLOCK_INFO_V1,
		.log_uar_size = __builtin_ctz(UAR_SIZE),
		.num_uars_per_page = 1,
	};
	return 0;
}

int alloc_pd(struct command *command)
{
	struct ib_uverbs_alloc_pd_resp *out = command->out;
	struct mlx5_ib_alloc_pd_resp *driver_out = command->driver_out;
	struct object *pd = object_create(command->context, KIND_PD, sizeof(*pd), NULL);

	out->pd_handle = pd->handle;
	driver_out->pdn = pd->handle;
	return 0;
}

int dealloc_pd(struct command *command)
{
	const struct ib_uverbs_dealloc_pd *in = command->in;

	return object_destroy(command->context, KIND_PD, in->pd_handle, NULL);
}
