/*
 * The control path. cgo cannot call a function pointer, so each verb has a wrapper.
 * One that returns int gives 0 or a positive errno; one that returns a pointer gives
 * NULL and sets errno.
 */
#ifndef SIDEWAY_VERBS_H
#define SIDEWAY_VERBS_H

#include <errno.h>

#include "abi.h"
#include "mlx5_abi.h"

extern struct sw_verbs_table sw_verbs;
extern struct sw_mlx5_table sw_mlx5;

/* Libraries and providers report failure as errno, as -errno, or as -1 with errno set. */
static inline int sw_status(long rc)
{
	if (rc == -1)
		return errno ? errno : EIO;
	return rc < 0 ? -rc : rc;
}

/* STATUS makes a call, and keeps an errno from before it out of the answer. */
#define STATUS(call) (errno = 0, sw_status(call))

struct sw_ibv_device **sw_get_device_list(int *count);
void sw_free_device_list(struct sw_ibv_device **list);
uint64_t sw_get_device_guid(struct sw_ibv_device *device);
struct sw_ibv_context *sw_open_device(struct sw_ibv_device *device);
int sw_close_device(struct sw_ibv_context *context);
int sw_query_device(struct sw_ibv_context *context, struct sw_ibv_device_attr_ex *attr);
int sw_query_port(struct sw_ibv_context *context, uint8_t port, struct sw_ibv_port_attr *attr);
int sw_query_pkey(struct sw_ibv_context *context, uint8_t port, int index, uint16_t *pkey);
int sw_query_gids(struct sw_ibv_context *context, struct sw_ibv_gid_entry *entries, size_t *count);

/* An async event, already acknowledged. */
struct sw_event {
	uint32_t kind;
	uint32_t port;
	uintptr_t owner; /* the context value of its CQ, QP or SRQ; 0 for a device or port */
};

int sw_next_event(struct sw_ibv_context *context, struct sw_event *out);

/* Completion events, already acknowledged: the context values of their CQs. */
struct sw_notifications {
	int count;
	uintptr_t owners[32];
};

int sw_next_notifications(uintptr_t channel, struct sw_notifications *out);

struct sw_ibv_comp_channel *sw_create_channel(struct sw_ibv_context *context);
int sw_destroy_channel(struct sw_ibv_comp_channel *channel);
struct sw_ibv_cq *sw_create_cq(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr);
struct sw_ibv_cq *sw_create_cq_ex(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr);
int sw_resize_cq(struct sw_ibv_cq *cq, int entries);
int sw_destroy_cq(struct sw_ibv_cq *cq);

struct sw_ibv_pd *sw_alloc_pd(struct sw_ibv_context *context);
int sw_dealloc_pd(struct sw_ibv_pd *pd);

/* A thread domain, and the PD through which a QP is made in it. Both are NULL, or neither. */
struct sw_thread_domain {
	struct sw_ibv_td *td;
	struct sw_ibv_pd *pd;
};

struct sw_thread_domain sw_alloc_thread_domain(struct sw_ibv_pd *pd);
void sw_dealloc_thread_domain(struct sw_thread_domain domain);

struct sw_ibv_mr *sw_reg_mr(struct sw_ibv_pd *pd, uintptr_t addr, size_t length, uint64_t iova, unsigned access);
struct sw_ibv_mr *sw_reg_dmabuf_mr(struct sw_ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
				   int fd, unsigned access);
int sw_move_mr(struct sw_ibv_mr *mr, struct sw_ibv_pd *pd, uintptr_t addr, size_t length);
int sw_dereg_mr(struct sw_ibv_mr *mr);
struct sw_ibv_mw *sw_alloc_mw(struct sw_ibv_pd *pd);
int sw_dealloc_mw(struct sw_ibv_mw *mw);
struct sw_ibv_ah *sw_create_ah(struct sw_ibv_pd *pd, struct sw_ibv_ah_attr *attr);
int sw_destroy_ah(struct sw_ibv_ah *ah);

struct sw_ibv_srq *sw_create_srq(struct sw_ibv_pd *pd, struct sw_ibv_srq_init_attr *attr);
int sw_modify_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr, int mask);
int sw_query_srq(struct sw_ibv_srq *srq, struct sw_ibv_srq_attr *attr);
int sw_destroy_srq(struct sw_ibv_srq *srq);

/* With mlx5dv set, a QP is made through libmlx5, with scatter-to-CQE off. */
_Bool sw_mlx5_is_supported(struct sw_ibv_device *device);
struct sw_ibv_qp *sw_create_qp(struct sw_ibv_qp_init_attr_ex *attr, _Bool mlx5dv);
struct sw_ibv_qp_ex *sw_create_qp_ex(struct sw_ibv_qp_init_attr_ex *attr, _Bool mlx5dv);
int sw_modify_qp(struct sw_ibv_qp *qp, struct sw_ibv_qp_attr *attr, int mask);
void sw_ring_rxe_doorbell(struct sw_ibv_qp *qp);
int sw_query_qp(struct sw_ibv_qp *qp, struct sw_ibv_qp_attr *attr, int mask);
int sw_query_data_in_order(struct sw_ibv_qp *qp, uint32_t opcode, uint32_t flags);
int sw_destroy_qp(struct sw_ibv_qp *qp);
int sw_attach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid);
int sw_detach_mcast(struct sw_ibv_qp *qp, const union sw_ibv_gid *group, uint16_t lid);

#endif
