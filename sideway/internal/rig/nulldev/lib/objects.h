/* What the control path shares. */
#include <stdlib.h>
#include <string.h>

#include "null.h"

extern pthread_mutex_t big_lock;

/* failure gives what a test has told a call to return; with it goes an errno, for -1. */
static inline int failure(const char *name)
{
	int rc = null_get("removed") ? EIO : null_get(name);

	errno = null_get("errno");
	return rc;
}

/* Zeroed, and on cache lines of its own, as a provider's queues are. */
static inline void *allocate(size_t size)
{
	size = (size + 127) & ~(size_t)127;
	return memset(aligned_alloc(128, size), 0, size);
}

int read_event(int fd, void *event, size_t size);
struct sw_ibv_cq_ex *create_cq_ex(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr);
struct sw_ibv_qp *create_qp_ex(struct sw_ibv_context *context, struct sw_ibv_qp_init_attr_ex *attr);
struct sw_ibv_mw *alloc_mw(struct sw_ibv_pd *pd, uint32_t type);
int dealloc_mw(struct sw_ibv_mw *mw);
