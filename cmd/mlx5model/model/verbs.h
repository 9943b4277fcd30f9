/*
 * The objects of a device, the commands that make them, and the NIC that works on them.
 *
 * A request goes through these stages, all within one callback:
 * 1. uar.c sees that a doorbell register was written.
 * 2. requester.c reads the doorbell record and the ring, and wqe.c decodes each request.
 * 3. responder.c, or datagram.c for UD, plays the peer. key.c checks the keys and moves the bytes.
 * 4. cq.c writes the completions, and raises the event of an armed CQ.
 */
#pragma once

#include <endian.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "kernel.h"
#include "rings.h"

enum {
	MAX_QPS = 1 << 17,
	MAX_RING = 1 << 15,
	MAX_CQ_ENTRIES = 1 << 22,
	MAX_MESSAGE = 1 << 30,
	MAX_READ_DEPTH = 16,
	COMPLETION_VECTORS = 8,
	MASK_24 = 0xffffff, /* QP numbers and PSNs have 24 bits */
};

enum { MTU_256 = 1, MTU_1024 = 3, MTU_4096 = 5 };

static inline uint32_t mtu_bytes(uint8_t mtu)
{
	return 128u << mtu;
}

static inline bool is_power_of_two(uint32_t n)
{
	return n && !(n & (n - 1));
}

static inline uint32_t round_up_to_power_of_two(uint32_t n)
{
	return n <= 1 ? 1 : 1u << (32 - __builtin_clz(n - 1));
}

/* context.c: an open device, and the handles of its objects. */

/* A context that closes destroys its objects in this order. */
enum kind { KIND_QP, KIND_SRQ, KIND_CQ, KIND_WINDOW, KIND_REGION, KIND_AH, KIND_PD, KIND_UAR, KINDS };

enum event {
	EVENT_CQ_ERROR = 0,
	EVENT_QP_FATAL = 1,
	EVENT_QP_INVALID_REQUEST = 2,
	EVENT_QP_ACCESS_ERROR = 3,
	EVENT_ESTABLISHED = 4,
	EVENT_PORT_ACTIVE = 9,
	EVENT_PORT_ERROR = 10,
	EVENT_SRQ_LIMIT = 15,
	EVENT_LAST_RECEIVE = 16,
};

/* Every object starts with this. */
struct object {
	LIST_ENTRY(object) link;
	struct context *context;
	enum kind kind;
	uint32_t handle;
	unsigned users; /* the objects that must be destroyed first */
	bool took_moved_region; /* of a PD: see operator.c */
	uint64_t user_handle; /* names it in events */
	unsigned events; /* how many async events it has raised */
	void (*destroy)(struct object *); /* undoes all but the allocation, or is NULL */
};

struct context {
	LIST_ENTRY(context) link;
	struct device *device;
	struct process *process;
	struct file *events; /* NULL until GET_CONTEXT */
	uint32_t uars_given;
	LIST_HEAD(, object) objects[KINDS];
};

void *object_create(struct context *, enum kind, size_t size, void (*destroy)(struct object *));
void *object_find(struct context *, enum kind, uint32_t handle);
int object_destroy(struct context *, enum kind, uint32_t handle, uint32_t *events_read);
void object_raise(struct object *, enum event);
int context_open(struct file *, unsigned minor);
void context_release(struct file *);

static inline struct process *process_of(const struct object *object)
{
	return object->context->process;
}

/* uverbs.c: the commands that come by write, and the methods that come by ioctl. */

/* The four buffers are zeroed, and have room for any structure. */
struct command {
	struct call *call;
	struct context *context;
	const void *in, *driver_in;
	void *out, *driver_out;
	size_t out_length;
	uint64_t out_address;
};

struct method {
	struct call *call;
	struct context *context;
	uint64_t address; /* of the attributes, in the program */
	const struct ib_uverbs_attr *attributes;
	unsigned count;
};

uint64_t method_in(struct method *, uint16_t attribute);
int method_out(struct method *, uint16_t attribute, const void *data, size_t length);
int method_out_handle(struct method *, uint16_t attribute, const struct object *);
int64_t uverbs_count(const struct process *, const char *name);

typedef int command_handler(struct command *);
typedef int method_handler(struct method *);

command_handler get_context, alloc_pd, dealloc_pd; /* context.c */
command_handler query_device, query_port; /* device.c */
method_handler query_gid_entry, query_gid_table;
command_handler reg_mr, rereg_mr, dereg_mr, alloc_mw, dealloc_mw; /* key.c */
method_handler reg_dmabuf_mr;
command_handler create_comp_channel, create_cq, resize_cq, destroy_cq; /* cq.c */
command_handler create_srq, modify_srq, query_srq, destroy_srq; /* srq.c */
command_handler create_qp, query_qp, destroy_qp; /* qp.c */
command_handler modify_qp; /* modify.c */
command_handler create_ah, destroy_ah; /* path.c */
command_handler attach_mcast, detach_mcast; /* datagram.c */
method_handler alloc_uar, destroy_uar; /* uar.c */

/* uar.c: the pages of doorbell registers. */

struct uar {
	struct object object;
	LIST_ENTRY(uar) link; /* among all that are mapped */
	LIST_ENTRY(uar) awake_link;
	uint32_t index;
	uint8_t *page; /* our mapping, or NULL */
	uint64_t address; /* the program's mapping */
	bool trappable;
	bool awake;
	uint64_t sleep_at;
	uint64_t cq_doorbells; /* how many have been seen */
	LIST_HEAD(, qp) qps;
	LIST_HEAD(, cq) unannounced; /* the CQs that arming may wake at once */
};

struct uar *uar_attach(struct context *, uint32_t index);
void uar_forget_doorbells(struct uar *, uint32_t qp_number);
int uar_mmap(struct call *, struct file *, uint64_t offset, uint64_t address);
void uars_trap_with(struct process *, int userfaultfd);
void uars_poll(void);
void uars_wake(struct process *);
void uars_step(struct process *);

/* key.c: regions, windows, and the bytes that they lead to. */

enum { ACCESS_LOCAL_READ = 0 };

/* A span is in the model's own memory if bytes is set, and otherwise in a region. */
struct span {
	uint8_t *bytes;
	const struct key *region;
	uint64_t address, length;
};

struct spans {
	unsigned count;
	uint64_t length;
	struct span list[MAX_SEND_SIZE / SEGMENT_SIZE];
};

enum copy_result { COPIED, SOURCE_FAILED, TARGET_FAILED };

void spans_clear(struct spans *);
void spans_add_bytes(struct spans *, void *bytes, uint64_t length);
bool spans_add(struct spans *, const struct qp *, const struct object *pd, uint32_t key, uint64_t address,
	       uint64_t length, unsigned access);
enum copy_result spans_copy(const struct spans *to, uint64_t offset, const struct spans *from);
enum syndrome key_change(struct qp *, uint32_t key, const struct umr_segments *, const struct data_segment *);
bool key_invalidate(struct qp *, uint32_t key);

/* cq.c */

struct cq {
	struct object object;
	struct uar *uar;
	struct file *channel; /* or NULL */
	uint64_t ring, records;
	uint32_t entries, entry_size;
	bool ignores_overrun, overrun;
	uint32_t produced; /* counts from creation */
	uint32_t consumed; /* as last read */
	uint32_t solicited; /* produced, as it was after the last solicited or failed completion */
	uint32_t notified; /* produced, as it was at the last event */
	uint32_t arm_record; /* as last read */
	unsigned last_sequence; /* of the arming that raised the last event */
	uint64_t last_doorbells; /* the UAR's cq_doorbells at that time */
	unsigned notifications;
	uint64_t published_at; /* just before its latest entries could be seen */
	bool unannounced;
	LIST_ENTRY(cq) unannounced_link;
};

bool cq_push(struct cq *, const struct long_cqe *);
void cq_publish(void);
void cqs_rung(struct uar *);

/* srq.c */

struct srq {
	struct object object;
	struct object *pd;
	uint64_t ring, record;
	uint32_t entries, entry_size, max_sge;
	uint32_t limit;
	uint32_t posted;
	uint16_t taken, head;
};

/* path.c: addresses. */

bool gid_is_ipv4(const uint8_t gid[16]);
bool gid_is_multicast(const uint8_t gid[16]);
int path_check(const struct device *, const struct ib_uverbs_qp_dest *);
int path_resolve(const struct device *, const struct ib_uverbs_qp_dest *, uint8_t mac[6]);
struct device *path_follow(const struct device *, const struct ib_uverbs_qp_dest *);

/* qp.c and modify.c */

enum qp_state { RESET, INIT, RTR, RTS, SQD, SQE, ERR };

/* What timing.c knows of one queue's completions. */
struct forecast {
	struct long_cqe last;
	uint16_t stride; /* between the indices of the last two */
	bool seen;
	unsigned pending;
	LIST_ENTRY(forecast) link; /* among those with completions pending */
	struct qp *qp;
};

struct qp {
	struct object object;
	LIST_ENTRY(qp) number_link, uar_link;
	uint32_t number, user_index;
	uint8_t type;
	struct object *pd;
	struct cq *send_cq, *receive_cq;
	struct srq *srq;
	struct uar *uar;
	uint64_t records;
	bool signals_all, signed_receives;
	unsigned send_data_in_cqe, receive_data_in_cqe; /* up to how many bytes */

	enum qp_state state;
	enum qp_state kernel_state; /* the kernel learns of the NIC's own moves only by a query */
	struct ib_uverbs_modify_qp attributes; /* the PSNs in it advance */
	bool established;

	struct {
		uint64_t ring;
		uint32_t blocks;
		uint32_t posted; /* the doorbell record, as last read */
		uint16_t next;
		uint64_t last_control; /* the first 8 bytes of the last request */
		bool retrying; /* the next request waits for retry_timer */
		struct timer retry_timer;
		unsigned timeouts, rnr_naks; /* that the next request has had */
		struct forecast forecast;
	} send;

	struct {
		uint64_t ring;
		uint32_t entries, entry_size;
		uint32_t posted;
		uint16_t next;
		struct timer flush_timer;
		uint64_t last_flush;
		struct forecast forecast;
	} receive;
};

extern const uint32_t ece_supported;

struct qp *qp_find(const struct device *, uint32_t number);
bool qp_number_was_given(const struct device *, uint32_t number);
unsigned qp_remote_access(const struct qp *);
void qp_reset(struct qp *);
void qp_fail(struct qp *);
void qp_complete(struct qp *, struct cq *, struct forecast *, struct long_cqe *);
void qp_detach_groups(struct qp *);

static inline struct device *device_of(const struct qp *qp)
{
	return qp->object.context->device;
}

/* wqe.c: a send request, decoded. The pointers are into the requester's copy of the ring. */

struct wqe {
	const struct control_segment *control;
	const struct remote_segment *remote;
	const struct atomic_segment *atomic;
	const struct datagram_segment *datagram;
	const struct umr_segments *umr;
	uint8_t *data, *end; /* the data segments */
};

bool wqe_check_control(struct qp *, const struct control_segment *, unsigned blocks_posted);
enum syndrome wqe_decode(struct qp *, uint8_t *bytes, struct wqe *);
uint64_t wqe_length(const struct wqe *);
enum syndrome wqe_spans(struct qp *, const struct wqe *, unsigned access, struct spans *);

static inline unsigned wqe_segments(const struct control_segment *control)
{
	return be32toh(control->qp_and_size) & 0xff;
}

static inline unsigned wqe_blocks(const struct control_segment *control)
{
	return howmany(wqe_segments(control) * SEGMENT_SIZE, BLOCK_SIZE);
}

static inline uint64_t segment_length(const struct data_segment *segment)
{
	return be32toh(segment->length) ?: 1ull << 31;
}

/* requester.c */

extern uint64_t requests_executed;

void requester_check_doorbell(struct uar *, uint64_t doorbell);
void requester_run(struct qp *);

/* responder.c and datagram.c. The spans are the requester's. */

enum syndrome respond(struct qp *requester, const struct wqe *, const struct spans *, uint8_t *rnr_timer);
enum syndrome send_datagram(struct qp *sender, const struct wqe *, const struct spans *);

/* receive.c: receive queues, shared or not. */

struct receive {
	uint16_t index;
	unsigned count;
	struct data_segment segments[MAX_RECEIVE_SIZE / SEGMENT_SIZE];
};

bool receive_take(struct qp *, struct receive *);
enum syndrome receive_fill(struct qp *, const struct receive *, uint64_t offset, const struct spans *, struct long_cqe *);
void receive_complete(struct qp *, const struct receive *, const struct wqe *, uint32_t length, struct long_cqe *);
void receive_fail(struct qp *, const struct receive *, enum syndrome);
void receives_flush(struct qp *);
bool srq_take(struct srq *, struct receive *);
bool srq_read(struct srq *, uint16_t index, struct receive *, uint16_t *next);

/* control.c, timing.c and meter.c: what tests and benchmarks may ask of the model. */

extern bool metering;

int64_t control(struct call *);
int timing_predict(struct qp *, unsigned sends, unsigned receives, struct region warm[8]);
bool timing_observe(struct qp *, struct forecast *, const struct long_cqe *);
void timing_check_fulfilled(struct process *);
void timing_forget(struct forecast *);
void meter_run(struct qp *);
void meter_report(void);
