/* The library, its device and its events. With OLD defined, it lacks all that came after 2017. */
#define _GNU_SOURCE
#include <endian.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fake.h"

pthread_mutex_t big_lock = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	char name[48];
	int64_t value;
} table[256];

/* Locks the table, and returns the value that has a name. The caller unlocks. */
static int64_t *lock_entry(const char *name)
{
	size_t i = 0;

	pthread_mutex_lock(&table_lock);
	while (table[i].name[0] && strcmp(table[i].name, name)) {
		i++;
		if (i == sizeof(table) / sizeof(*table))
			abort();
	}
	if (!table[i].name[0])
		snprintf(table[i].name, sizeof(table[i].name), "%s", name);
	return &table[i].value;
}

void fake_set(const char *name, int64_t value)
{
	*lock_entry(name) = value;
	pthread_mutex_unlock(&table_lock);
}

int64_t fake_get(const char *name)
{
	int64_t value = *lock_entry(name);

	pthread_mutex_unlock(&table_lock);
	return value;
}

void fake_reset(void)
{
	pthread_mutex_lock(&table_lock);
	memset(table, 0, sizeof(table));
	pthread_mutex_unlock(&table_lock);
}

/* The real library keeps an older ABI under the same names. Finding this one is a bug. */
__asm__(".symver decoy, ibv_get_device_list@IBVERBS_1.0");
__asm__(".symver get_device_list, ibv_get_device_list@@IBVERBS_1.1");

void decoy(void)
{
	abort();
}

static struct sw_ibv_device devices[] = {
	{ .name = "broken0" },
	{ .name = "fake0", .ibdev_path = SYSFS },
};

struct sw_ibv_device **get_device_list(int *count)
{
	static struct sw_ibv_device *list[] = { &devices[0], &devices[1], NULL };
	int broken = fake_get("has.broken_device");

	*count = 1 + broken;
	return list + !broken;
}

void ibv_free_device_list(struct sw_ibv_device **list)
{
}

uint64_t ibv_get_device_guid(struct sw_ibv_device *device)
{
	return htobe64(0x0200000000000000 + (device - devices));
}

int ibv_query_device(struct sw_ibv_context *context, struct sw_ibv_device_attr *attr)
{
	*attr = (struct sw_ibv_device_attr){
		.fw_ver = "0.0.0", .max_mr_size = 1ULL << 46, .phys_port_cnt = 1, .atomic_cap = 1,
		.vendor_id = fake_get("vendor"), .vendor_part_id = fake_get("part"),
		.device_cap_flags = SW_IBV_DEVICE_MEM_WINDOW_TYPE_2B,
		.max_qp = MAX_QP - 2, .max_qp_wr = MAX_DEPTH, .max_sge = MAX_SGE, .max_sge_rd = MAX_SGE,
		.max_cq = 1 << 16, .max_cqe = MAX_CQE, .max_mr = 1 << 20, .max_pd = 1 << 16, .max_mw = 1 << 20,
		.max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16, .max_mcast_grp = 64, .max_ah = 1 << 20,
		.max_srq = 1 << 16, .max_srq_wr = 1 << 15, .max_srq_sge = MAX_SGE,
	};
	return failure("fail.query_device");
}

int ibv_query_port(struct sw_ibv_context *context, uint8_t port, struct sw_ibv_port_attr *attr)
{
	*attr = (struct sw_ibv_port_attr){
		.state = 4, .max_mtu = 5, .active_mtu = 5, .gid_tbl_len = 256, .pkey_tbl_len = 1, .max_msg_sz = 1 << 23,
		.active_width = 2, .active_speed = 32, .link_layer = SW_IBV_LINK_LAYER_ETHERNET,
		.flags = SW_IBV_QPF_GRH_REQUIRED,
	};
	if (fake_get("lacks.link_layer"))
		attr->link_layer = attr->flags = 0;
	return port != 1 ? EINVAL : failure("fail.query_port");
}

int ibv_query_pkey(struct sw_ibv_context *context, uint8_t port, int index, uint16_t *pkey)
{
	*pkey = htobe16(0x8001);
	errno = ENOENT;
	return port == 1 && index == 0 ? 0 : -1;
}

#ifndef OLD
/* Slot n holds 127.0.2.(n+1), on the loopback interface. */
long _ibv_query_gid_table(struct sw_ibv_context *context, struct sw_ibv_gid_entry *entries, size_t room,
			  uint32_t flags, size_t size)
{
	size_t count = 1 + fake_get("has.more_gids");

	if (count > room || flags || size != sizeof(*entries))
		return -EINVAL;
	for (size_t i = 0; i < count; i++)
		entries[i] = (struct sw_ibv_gid_entry){
			.gid.raw = { [10] = 0xff, 0xff, 127, 0, 2, i + 1 },
			.gid_index = i, .port_num = 1, .gid_type = SW_IBV_GID_TYPE_ROCE_V2, .ndev_ifindex = 1,
		};
	if (fake_get("lacks.link_layer"))
		entries[0] = (struct sw_ibv_gid_entry){ .gid.raw = { 0xfe, 0x80, [15] = 1 }, .port_num = 1 };
	return count;
}
#endif

static int query_device_ex(struct sw_ibv_context *context, const struct sw_ibv_query_device_ex_input *input,
			   struct sw_ibv_device_attr_ex *attr, size_t size)
{
	if (input || size < sizeof(*attr))
		return EINVAL;
	attr->odp_caps.general_caps = fake_get("lacks.odp") ? 0 : SW_IBV_ODP_SUPPORT;
	attr->completion_timestamp_mask = fake_get("lacks.timestamps") ? 0 : UINT64_MAX;
	attr->hca_core_clock = fake_get("lacks.timestamps") ? 0 : 1000000;
	return ibv_query_device(context, &attr->orig_attr);
}

static int failing_post_send(struct sw_ibv_qp *qp, struct sw_ibv_send_wr *wr, struct sw_ibv_send_wr **bad)
{
	*bad = (void *)wr->next;
	return fake_get("fail.data_path");
}

static int failing_poll(struct sw_ibv_cq *cq, int room, struct sw_ibv_wc *wc)
{
	return fake_get("fail.data_path");
}

struct context {
	struct sw_verbs_context verbs;
	int writer;
};

static struct context *whole(struct sw_ibv_context *context)
{
	return (void *)((char *)context - offsetof(struct context, verbs.context));
}

struct sw_ibv_context *ibv_open_device(struct sw_ibv_device *device)
{
	int ends[2];

	errno = EIO;
	if (device == &devices[0] || pipe2(ends, O_CLOEXEC))
		return NULL;

	struct context *c = allocate(sizeof(*c));

	c->writer = ends[1];
	c->verbs = (struct sw_verbs_context){
		.query_device_ex = query_device_ex,
		.create_cq_ex = fake_get("lacks.extended") ? NULL : create_cq_ex,
		.create_qp_ex = fake_get("lacks.extended") ? NULL : create_qp_ex,
		.sz = sizeof(c->verbs),
		.context = { .device = device, .async_fd = ends[0], .num_comp_vectors = 8 },
	};
	set_queue_ops(&c->verbs.context.ops);
#ifndef OLD
	c->verbs.context.abi_compat = UINTPTR_MAX;
	c->verbs.context.ops.alloc_mw = alloc_mw;
	c->verbs.context.ops.dealloc_mw = dealloc_mw;
#endif
	if (fake_get("fail.data_path")) {
		c->verbs.context.ops.post_send = failing_post_send;
		c->verbs.context.ops.poll_cq = failing_poll;
	}
	return &c->verbs.context;
}

int ibv_close_device(struct sw_ibv_context *context)
{
	close(context->async_fd);
	close(whole(context)->writer);
	free(whole(context));
	return 0;
}

int fake_raise(struct sw_ibv_context *context, uint32_t kind, uintptr_t element)
{
	struct sw_ibv_async_event event = { element, kind };

	return write(whole(context)->writer, &event, sizeof(event)) == sizeof(event);
}

/* From now on the descriptor is always readable and every read fails, as after a removal. */
void fake_hang_up(struct sw_ibv_context *context)
{
	close(whole(context)->writer);
	whole(context)->writer = -1;
}

int read_event(int fd, void *event, size_t size)
{
	ssize_t got = read(fd, event, size);

	if (got == 0)
		errno = EIO;
	return got > 0 ? 0 : -1;
}

int ibv_get_async_event(struct sw_ibv_context *context, struct sw_ibv_async_event *event)
{
	fake_set("async.reads", fake_get("async.reads") + 1);
	return read_event(context->async_fd, event, sizeof(*event));
}

void ibv_ack_async_event(struct sw_ibv_async_event *event)
{
	fake_set("async.acks", fake_get("async.acks") + 1);
}
