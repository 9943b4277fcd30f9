//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

#include <endian.h>
#include <string.h>

#include "verbs.h"

struct sw_verbs_table sw_verbs;
struct sw_mlx5_table sw_mlx5;

static void *unsupported(void)
{
	errno = EOPNOTSUPP;
	return NULL;
}

/*
 * Newer verbs are fields of struct verbs_context, whose last field is the ibv_context, and which grows
 * at its front. extension returns that struct, or NULL if it is too old to have the field at this offset.
 */
static struct sw_verbs_context *extension(struct sw_ibv_context *context, size_t offset)
{
	struct sw_verbs_context *outer = (void *)((char *)context - offsetof(struct sw_verbs_context, context));

	if (context->abi_compat != UINTPTR_MAX || outer->sz < sizeof(*outer) - offset)
		return NULL;
	return outer;
}

/* EXTENDED gives a newer verb, or NULL where the library or provider lacks it. */
#define EXTENDED(context, verb) ({ \
	struct sw_verbs_context *outer = extension(context, offsetof(struct sw_verbs_context, verb)); \
	outer ? outer->verb : NULL; \
})

struct sw_ibv_device **sw_get_device_list(int *count)
{
	return sw_verbs.ibv_get_device_list(count);
}

void sw_free_device_list(struct sw_ibv_device **list)
{
	sw_verbs.ibv_free_device_list(list);
}

uint64_t sw_get_device_guid(struct sw_ibv_device *device)
{
	return be64toh(sw_verbs.ibv_get_device_guid(device));
}

struct sw_ibv_context *sw_open_device(struct sw_ibv_device *device)
{
	return sw_verbs.ibv_open_device(device);
}

int sw_close_device(struct sw_ibv_context *context)
{
	return STATUS(sw_verbs.ibv_close_device(context));
}

int sw_query_device(struct sw_ibv_context *context, struct sw_ibv_device_attr_ex *attr)
{
	__auto_type query = EXTENDED(context, query_device_ex);
	/* We declare only the front of the struct. The rest is room for a provider that ignores the size. */
	union {
		struct sw_ibv_device_attr_ex front;
		char room[1024];
	} whole = { .room = { 0 } };
	int status = query ? STATUS(query(context, NULL, &whole.front, sizeof(whole.front))) : EOPNOTSUPP;

	if (status == EOPNOTSUPP || status == ENOSYS)
		status = STATUS(sw_verbs.ibv_query_device(context, &whole.front.orig_attr));
	*attr = whole.front;
	return status;
}

int sw_query_port(struct sw_ibv_context *context, uint8_t port, struct sw_ibv_port_attr *attr)
{
	__auto_type query = EXTENDED(context, query_port);

	memset(attr, 0, sizeof(*attr));
	if (query)
		return STATUS(query(context, port, attr, sizeof(*attr)));
	return STATUS(sw_verbs.ibv_query_port(context, port, (void *)attr));
}

int sw_query_pkey(struct sw_ibv_context *context, uint8_t port, int index, uint16_t *pkey)
{
	int status = STATUS(sw_verbs.ibv_query_pkey(context, port, index, pkey));

	*pkey = be16toh(*pkey);
	return status;
}

int sw_query_gids(struct sw_ibv_context *context, struct sw_ibv_gid_entry *entries, size_t *count)
{
	if (!sw_verbs._ibv_query_gid_table)
		return EOPNOTSUPP;

	long filled = sw_verbs._ibv_query_gid_table(context, entries, *count, 0, sizeof(*entries));

	if (filled < 0)
		return -filled;
	*count = filled;
	return 0;
}

/*
 * Destroying an object waits until its events are acknowledged. So between the get and
 * the ack, and only then, the object is sure to exist.
 */
int sw_next_event(struct sw_ibv_context *context, struct sw_event *out)
{
	struct sw_ibv_async_event event = { 0 };
	int status = STATUS(sw_verbs.ibv_get_async_event(context, &event));

	if (status)
		return status;
	*out = (struct sw_event){ .kind = event.event_type };
	switch (event.event_type) {
	case SW_IBV_EVENT_CQ_ERR:
		out->owner = ((struct sw_ibv_cq *)event.element)->cq_context;
		break;
	case SW_IBV_EVENT_QP_FATAL:
	case SW_IBV_EVENT_QP_REQ_ERR:
	case SW_IBV_EVENT_QP_ACCESS_ERR:
	case SW_IBV_EVENT_COMM_EST:
	case SW_IBV_EVENT_SQ_DRAINED:
	case SW_IBV_EVENT_PATH_MIG:
	case SW_IBV_EVENT_PATH_MIG_ERR:
	case SW_IBV_EVENT_QP_LAST_WQE_REACHED:
		out->owner = ((struct sw_ibv_qp *)event.element)->qp_context;
		break;
	case SW_IBV_EVENT_SRQ_ERR:
	case SW_IBV_EVENT_SRQ_LIMIT_REACHED:
		out->owner = ((struct sw_ibv_srq *)event.element)->srq_context;
		break;
	default:
		out->port = (uint32_t)event.element;
	}
	sw_verbs.ibv_ack_async_event(&event);
	return 0;
}

/* Returns 0 when out is full, and otherwise why reading stopped: usually EAGAIN. */
int sw_next_notifications(uintptr_t channel, struct sw_notifications *out)
{
	for (out->count = 0; out->count < (int)(sizeof(out->owners) / sizeof(*out->owners)); out->count++) {
		struct sw_ibv_cq *cq;
		void *owner;
		int status = STATUS(sw_verbs.ibv_get_cq_event((void *)channel, &cq, &owner));

		if (status)
			return status;
		sw_verbs.ibv_ack_cq_events(cq, 1);
		out->owners[out->count] = (uintptr_t)owner;
	}
	return 0;
}

struct sw_ibv_comp_channel *sw_create_channel(struct sw_ibv_context *context)
{
	return sw_verbs.ibv_create_comp_channel(context);
}

int sw_destroy_channel(struct sw_ibv_comp_channel *channel)
{
	return STATUS(sw_verbs.ibv_destroy_comp_channel(channel));
}

struct sw_ibv_cq *sw_create_cq(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr)
{
	return sw_verbs.ibv_create_cq(context, attr->cqe, (void *)attr->cq_context, attr->channel, attr->comp_vector);
}

struct sw_ibv_cq *sw_create_cq_ex(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr)
{
	__auto_type create = EXTENDED(context, create_cq_ex);

	return create ? (void *)create(context, attr) : unsupported();
}

int sw_resize_cq(struct sw_ibv_cq *cq, int entries)
{
	return STATUS(sw_verbs.ibv_resize_cq(cq, entries));
}

int sw_destroy_cq(struct sw_ibv_cq *cq)
{
	return STATUS(sw_verbs.ibv_destroy_cq(cq));
}

struct sw_ibv_pd *sw_alloc_pd(struct sw_ibv_context *context)
{
	return sw_verbs.ibv_alloc_pd(context);
}

struct sw_thread_domain sw_alloc_thread_domain(struct sw_ibv_pd *pd)
{
	__auto_type alloc_td = EXTENDED(pd->context, alloc_td);
	__auto_type alloc_parent = EXTENDED(pd->context, alloc_parent_domain);
	struct sw_thread_domain domain = { 0 };

	if (alloc_td && alloc_parent)
		domain.td = alloc_td(pd->context, &(struct sw_ibv_td_init_attr){ 0 });
	if (!domain.td)
		return domain;
	domain.pd = alloc_parent(pd->context, &(struct sw_ibv_parent_domain_init_attr){ .pd = pd, .td = domain.td });
	if (!domain.pd) {
		EXTENDED(pd->context, dealloc_td)(domain.td);
		domain.td = NULL;
	}
	return domain;
}

void sw_dealloc_thread_domain(struct sw_thread_domain domain)
{
	struct sw_ibv_context *context = domain.pd->context;

	sw_verbs.ibv_dealloc_pd(domain.pd);
	EXTENDED(context, dealloc_td)(domain.td);
}

int sw_dealloc_pd(struct sw_ibv_pd *pd)
{
	return STATUS(sw_verbs.ibv_dealloc_pd(pd));
}

struct sw_ibv_mr *sw_reg_mr(struct sw_ibv_pd *pd, uintptr_t addr, size_t length, uint64_t iova, unsigned access)
{
	if (sw_verbs.ibv_reg_mr_iova2)
		return sw_verbs.ibv_reg_mr_iova2(pd, (void *)addr, length, iova, access);
	if (iova != addr)
		return unsupported();
	/* Optional flags, such as relaxed ordering, are hints: whoever does not know one drops it. */
	return sw_verbs.ibv_reg_mr(pd, (void *)addr, length, access & ~SW_IBV_ACCESS_OPTIONAL_RANGE);
}

struct sw_ibv_mr *sw_reg_dmabuf_mr(struct sw_ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
				   int fd, unsigned access)
{
	if (!sw_verbs.ibv_reg_dmabuf_mr)
		return unsupported();
	return sw_verbs.ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access);
}

/* Gives an MR another PD and range, and keeps its rights. */
int sw_move_mr(struct sw_ibv_mr *mr, struct sw_ibv_pd *pd, uintptr_t addr, size_t length)
{
	int changes = SW_IBV_REREG_MR_CHANGE_TRANSLATION | SW_IBV_REREG_MR_CHANGE_PD;

	if (!sw_verbs.ibv_rereg_mr)
		return EOPNOTSUPP;
	/* A failure returns a code for the step that failed, and sets errno. */
	return STATUS(sw_verbs.ibv_rereg_mr(mr, changes, pd, (void *)addr, length, 0) ? -1 : 0);
}

int sw_dereg_mr(struct sw_ibv_mr *mr)
{
	return STATUS(sw_verbs.ibv_dereg_mr(mr));
}

struct sw_ibv_mw *sw_alloc_mw(struct sw_ibv_pd *pd)
{
	if (!pd->context->ops.alloc_mw)
		return unsupported();
	return pd->context->ops.alloc_mw(pd, SW_IBV_MW_TYPE_2);
}

int sw_dealloc_mw(struct sw_ibv_mw *mw)
{
	return STATUS(mw->context->ops.dealloc_mw(mw));
}

struct sw_ibv_ah *sw_create_ah(struct sw_ibv_pd *pd, struct sw_ibv_ah_attr *attr)
{
	return sw_verbs.ibv_create_ah(pd, attr);
}

int sw_destroy_ah(struct sw_ibv_ah *ah)
{
	return STATUS(sw_verbs.ibv_destroy_ah(ah));
}

struct sw_ibv_srq *sw_create_srq(struct sw_ibv_pd *pd, struct sw_ibv_srq_init_attr *attr)
{
	return sw_verbs.ibv_create_srq(pd, attr);
}

int sw_modify_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr, int mask)
{
	return STATUS(sw_verbs.ibv_modify_srq(srq, attr, mask));
}

int sw_query_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr)
{
	return STATUS(sw_verbs.ibv_query_srq(srq, attr));
}

int sw_destroy_srq(struct sw_ibv_srq *srq)
{
	return STATUS(sw_verbs.ibv_destroy_srq(srq));
}

_Bool sw_mlx5_is_supported(struct sw_ibv_device *device)
{
	return sw_mlx5.mlx5dv_is_supported(device);
}

/*
 * By default mlx5 carries a small message in its completion, and the poll copies it to the
 * receive's address. That crashes on GPU memory, and writes to an MR that has been closed.
 */
static struct sw_ibv_qp *create_mlx5_qp(struct sw_ibv_context *context, struct sw_ibv_qp_init_attr_ex *attr)
{
	struct sw_mlx5dv_qp_init_attr options = {
		.comp_mask = SW_MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
		.create_flags = SW_MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
	};

	attr->comp_mask |= SW_IBV_QP_INIT_ATTR_PD;
	return sw_mlx5.mlx5dv_create_qp(context, attr, &options);
}

struct sw_ibv_qp *sw_create_qp(struct sw_ibv_qp_init_attr_ex *attr, _Bool mlx5dv)
{
	if (mlx5dv)
		return create_mlx5_qp(attr->pd->context, attr);
	/* The classic attributes are the front of the extended ones. */
	return sw_verbs.ibv_create_qp(attr->pd, (void *)attr);
}

struct sw_ibv_qp_ex *sw_create_qp_ex(struct sw_ibv_qp_init_attr_ex *attr, _Bool mlx5dv)
{
	__auto_type create = mlx5dv ? create_mlx5_qp : EXTENDED(attr->pd->context, create_qp_ex);

	if (!create || !sw_verbs.ibv_qp_to_qp_ex)
		return unsupported();

	struct sw_ibv_qp *qp = create(attr->pd->context, attr);

	if (!qp)
		return NULL;

	struct sw_ibv_qp_ex *extended = sw_verbs.ibv_qp_to_qp_ex(qp);

	if (!extended) {
		sw_verbs.ibv_destroy_qp(qp);
		return unsupported();
	}
	return extended;
}

int sw_modify_qp(struct sw_ibv_qp *qp, struct sw_ibv_qp_attr *attr, int mask)
{
	return STATUS(sw_verbs.ibv_modify_qp(qp, attr, mask));
}

/*
 * Rings Soft-RoCE's doorbell without posting anything. Its provider refuses an atomic that has no
 * buffer, and rings the doorbell all the same.
 */
void sw_ring_rxe_doorbell(struct sw_ibv_qp *qp)
{
	struct sw_ibv_send_wr invalid = { .opcode = SW_IBV_WR_ATOMIC_FETCH_AND_ADD };
	struct sw_ibv_send_wr *refused;

	qp->context->ops.post_send(qp, &invalid, &refused);
}

int sw_query_qp(struct sw_ibv_qp *qp, struct sw_ibv_qp_attr *attr, int mask)
{
	struct sw_ibv_qp_init_attr created = { 0 };

	return STATUS(sw_verbs.ibv_query_qp(qp, attr, mask, &created));
}

/* The result is the library's, and no errno. A library without the call promises no order. */
int sw_query_data_in_order(struct sw_ibv_qp *qp, uint32_t opcode, uint32_t flags)
{
	if (!sw_verbs.ibv_query_qp_data_in_order)
		return 0;
	return sw_verbs.ibv_query_qp_data_in_order(qp, opcode, flags);
}

int sw_destroy_qp(struct sw_ibv_qp *qp)
{
	return STATUS(sw_verbs.ibv_destroy_qp(qp));
}

int sw_attach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid)
{
	return STATUS(sw_verbs.ibv_attach_mcast(qp, group, lid));
}

int sw_detach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid)
{
	return STATUS(sw_verbs.ibv_detach_mcast(qp, group, lid));
}
