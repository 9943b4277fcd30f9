/* The objects of the fake library. Each starts with what libibverbs shows of it. */
#pragma once

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

enum { TYPE_UD = 4 };
enum { MAX_QP = 1 << 10, MAX_DEPTH = 256, MAX_CQE = 4096, MAX_SGE = 16, MAX_INLINE = 256, GRH_SIZE = 40 };

struct channel {
	struct sw_ibv_comp_channel verbs;
	int writer;
};

/* A request keeps its place until its completion, or a later one, has been polled. */
struct queue {
	uint32_t depth, posted, polled;
};

struct completion {
	struct sw_ibv_wc wc;
	struct queue *queue;
	uint32_t position;
};

struct cq {
	struct sw_ibv_cq_ex verbs;
	struct completion entries[MAX_CQE];
	uint32_t produced, consumed;
	struct sw_ibv_wc current; /* of an extended poll */
	int armed;
	uint32_t number; /* names it in its channel's pipe */
	int unacknowledged;
	struct cq *next;
};

struct request {
	uint64_t id;
	uint32_t opcode, flags, imm, length, dest_qp;
};

struct qp {
	struct sw_ibv_qp_ex verbs;
	struct sw_ibv_qp_attr attr;
	struct cq *send_cq, *recv_cq;
	struct queue sends, receives;
	uint64_t receive_ids[MAX_DEPTH];
	uint32_t received;
	struct request building[MAX_DEPTH]; /* an extended post in progress */
	uint32_t built;
};

extern struct qp *qps[MAX_QP];
extern pthread_mutex_t big_lock;

/* One table holds both what a test asks of the library and what the library saw. */
void fake_set(const char *name, int64_t value);
int64_t fake_get(const char *name);

/* Returns what a test has told a call to return. It also sets errno, for a call that returns -1. */
static inline int failure(const char *name)
{
	int rc = fake_get("removed") ? EIO : fake_get(name);

	errno = fake_get("errno");
	return rc;
}

static inline void *allocate(size_t size)
{
	return calloc(1, size);
}

int read_event(int fd, void *event, size_t size);
struct sw_ibv_cq_ex *create_cq_ex(struct sw_ibv_context *context, struct sw_ibv_cq_init_attr_ex *attr);
struct sw_ibv_qp *create_qp_ex(struct sw_ibv_context *context, struct sw_ibv_qp_init_attr_ex *attr);
struct sw_ibv_mw *alloc_mw(struct sw_ibv_pd *pd, uint32_t type);
int dealloc_mw(struct sw_ibv_mw *mw);
void set_queue_ops(struct sw_ibv_context_ops *ops);
void set_cq_ops(struct sw_ibv_cq_ex *cq);
void set_qp_ops(struct sw_ibv_qp_ex *qp);
