/* The objects of the null device. Each starts with what libibverbs shows of it. */
#ifndef NULL_H
#define NULL_H

#include <errno.h>

#include "abi.h"

#define unlikely(condition) __builtin_expect(!!(condition), 0)
#define INLINE static inline __attribute__((always_inline))

enum { STATE_RESET = 0, STATE_ERR = 6, TYPE_RC = 2, TYPE_UD = 4 };
enum { MAX_QP = 1 << 16, MAX_SGE = 16, MAX_INLINE = 256, GRH_SIZE = 40 };

/* As on a NIC, queue entries are big-endian. */
struct segment {
	uint32_t length, lkey;
	uint64_t addr;
};

struct wqe {
	uint32_t opcode, qp_num, flags, imm;
	uint64_t remote_addr;
	uint32_t key, dest_qp;
	struct segment data[];
};

struct cqe {
	uint32_t qp_num, index, length, imm, src_qp;
	uint8_t opcode, status, flags, receive;
} __attribute__((aligned(64)));

struct layout {
	char *entries;
	uint64_t *ids;
	uint32_t mask, stride;
};

struct ring {
	pthread_spinlock_t lock;
	uint32_t head;  /* posted */
	uint32_t taken; /* receives: consumed by a message */
	uint32_t tail;  /* polled */
	uint32_t max_sge;
	volatile uint32_t doorbell;
	struct layout layout;
};

struct channel {
	struct sw_ibv_comp_channel verbs;
	int writer;
};

struct cq {
	struct sw_ibv_cq_ex verbs;
	pthread_spinlock_t lock;
	uint32_t produced, consumed, size;
	volatile uint32_t doorbell;
	int armed;
	struct cqe *entries;
	const struct cqe *current;
	uint32_t number; /* names it in its channel's pipe */
	int unacknowledged;
	struct cq *next;
};

struct srq {
	struct sw_ibv_srq verbs;
	struct ring ring;
	uint32_t limit;
};

struct qp {
	struct sw_ibv_qp_ex verbs;
	struct ring send, own_receives, *receives;
	struct cq *send_cq, *recv_cq;
	uint32_t state, dest_qp;
	uint32_t number; /* big-endian */
	/* An extended post in progress. */
	struct wqe *building;
	uint32_t cursor;
	int failure;
	struct sw_ibv_qp_attr attr;
};

struct ah {
	struct sw_ibv_ah verbs;
	uint64_t route;
};

extern struct qp *qps[MAX_QP];

/* One table holds both what a test asks of the device and what the device saw. */
void null_set(const char *name, int64_t value);
int64_t null_get(const char *name);

void set_queue_ops(struct sw_ibv_context_ops *ops);
void set_poll_ops(struct sw_ibv_context_ops *ops);
void set_cq_ops(struct sw_ibv_cq_ex *cq);
void set_qp_ops(struct sw_ibv_qp_ex *qp);
void flush_receives(struct qp *qp);

#endif
