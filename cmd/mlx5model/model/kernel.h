/*
 * The model of the kernel and the NIC is one process with one thread, so it has no locks.
 *
 * 1. preload.c, loaded into each program, forwards the system calls that it makes on
 *    /dev/infiniband to this process (call.c).
 * 2. This process reads and writes the program's memory through /proc/PID/mem, as a kernel copies
 *    from a user and as a NIC does DMA (process.c). So a stopped program's NIC goes on working.
 * 3. Every descriptor that a program gets is the read end of a pipe (file.c). It can be polled,
 *    and the model sees its last close, however that comes about.
 *
 * This header is what the parts of the kernel share. verbs.h has the objects of a device.
 * A function that can fail returns 0 or a negated errno.
 */
#pragma once

#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/types.h>

#include "protocol.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define PRINTF(index) __attribute__((format(printf, index, index + 1)))

/* loop.c: waiting for descriptors and for time. */

#define MICROSECOND 1000ull
#define MILLISECOND (1000 * MICROSECOND)

struct watch {
	int fd;
	void (*ready)(struct watch *);
};

/* A zeroed timer is stopped. It fires once. */
struct timer {
	size_t position; /* in the heap of running timers, from 1 */
	uint64_t deadline;
	void (*fire)(struct timer *);
};

uint64_t now(void); /* in nanoseconds */
void timer_start(struct timer *, uint64_t delay, void (*fire)(struct timer *));
void timer_stop(struct timer *);
void watch_start(struct watch *, int fd, uint32_t events, void (*ready)(struct watch *));
void watch_listen(struct watch *, const char *path, void (*ready)(struct watch *)); /* on a Unix socket */
void watch_close(struct watch *);
void loop_init(void);
void loop_once(void);

/* main.c */

void *allocate(size_t size); /* zeroed, and never NULL */
_Noreturn void die(const char *format, ...) PRINTF(1); /* for a fault of the model or the machine */

/* process.c: the programs that use the fabric. */

struct process {
	struct watch socket;
	pid_t pid;
	int memory; /* its /proc/PID/mem */
	int faults; /* its userfaultfd, or -1 */
	struct watch fault_watch;
	bool aborted;
	bool paused; /* the NIC leaves its queues alone */
	unsigned references;
	uint64_t commands[64]; /* how many it has made of each row of the table in uverbs.c */
	uint64_t cm_commands;
};

int process_read(struct process *, uint64_t address, void *to, size_t length);
int process_write(struct process *, uint64_t address, const void *from, size_t length);
int process_read_record(struct process *, uint64_t address, uint32_t *value);
bool process_is_alive(struct process *);
void process_hold(struct process *);
void process_release(struct process *);

/* malformed prints what the program did wrong and aborts it. The caller goes on. */
void malformed(struct process *, const char *format, ...) PRINTF(2);
extern bool any_malformed;

/* call.c: one system call of a program. */

struct file;

struct call {
	struct process *process;
	const struct request *request;
	struct reply *reply;
	int received; /* the descriptor that came with the request, or -1 */
	int to_send; /* the descriptor that goes with the reply, or -1 */
};

/*
 * Some things only the program can do. These functions first fail with -ERESTART, which a handler
 * returns before it changes anything. The program does its part and makes the call again.
 */
int call_descriptor(struct call *, int number); /* returns our copy, open until the call ends */
int call_file(struct call *, int number, struct file **); /* -EBADF if it is not one of ours */
int call_fault_in(struct call *, uint64_t address, uint64_t length, bool writable);

/* call_install gives fd to the program, and stores its number there at address. */
void call_install(struct call *, int fd, uint64_t address);
void calls_listen(const char *path);

/* file.c: the descriptors that programs hold. */

struct file {
	LIST_ENTRY(file) link;
	int pipe; /* the write end, or -1 once the program has closed its end */
	uint64_t inode;
	bool readable;
	unsigned references;
	const struct file_ops *ops;
	struct process *opener;
	void *private;
};

/*
 * Any of these may be NULL. If write returns -EAGAIN and the program's descriptor is blocking,
 * the program waits until the file is readable and makes the call again.
 */
struct file_ops {
	int (*open)(struct file *, unsigned minor);
	int (*write)(struct call *, struct file *, const void *data, size_t length);
	int (*ioctl)(struct call *, struct file *, uint64_t argument);
	int (*mmap)(struct call *, struct file *, uint64_t offset, uint64_t address);
	void (*release)(struct file *); /* after the last close, which a program's death is too */
};

extern const struct file_ops uverbs_ops; /* /dev/infiniband/uverbsN */
extern const struct file_ops cm_ops; /* /dev/infiniband/rdma_cm */

/* file_create returns the program's end in read_end. */
struct file *file_create(struct process *, const struct file_ops *, int *read_end);
struct file *file_find(uint64_t inode);
void files_init(void);
void files_release_closed(void);
void file_hold(struct file *);
void file_release(struct file *);
void file_set_readable(struct file *, bool readable); /* for a file whose events are fetched by a command */
void file_push(struct file *, const void *record, size_t size); /* for a file whose events are read */
unsigned file_withdraw(struct file *, uint64_t owner, size_t size);

/* device.c: the NICs and their addresses. Each has one port, number 1. */

enum { MAX_DEVICES = 8, PORT = 1, GID_TABLE_LENGTH = 16, PKEY_TABLE_LENGTH = 2, DEFAULT_PKEY = 0xffff };

struct gid_entry {
	bool valid;
	uint8_t gid[16];
	uint8_t type; /* IB_UVERBS_GID_TYPE_* */
};

enum counter { SENT_WORDS, SENT_PACKETS, RECEIVED_WORDS, RECEIVED_PACKETS, OUT_OF_BUFFER, ACK_TIMEOUTS, COUNTERS };

struct device {
	unsigned index;
	char name[16];
	uint64_t guid; /* in host order */
	uint16_t lid; /* 0 on RoCE */
	uint8_t mac[6];
	struct in_addr address; /* its interface's, or on InfiniBand its IPoIB interface's */
	uint8_t active_mtu; /* as verbs codes it: 3 is 1024 and 5 is 4096 */
	struct gid_entry gids[GID_TABLE_LENGTH];
	LIST_HEAD(, context) contexts;
	bool is_down;
	double loss; /* the part of the packets that it sends which is lost */
	unsigned dropped;
	uint64_t counters[COUNTERS];
	struct timer counters_timer;
};

extern struct device devices[MAX_DEVICES];
extern unsigned device_count;
extern bool link_is_roce;
extern unsigned loopback_index; /* the interface that every GID and address names */

void devices_init(unsigned count, bool roce);
struct device *device_by_address(struct in_addr);
struct device *device_by_gid(const uint8_t gid[16]);
struct device *device_by_lid(uint16_t lid);

/* sysfs.c */

void sysfs_create(const char *root);
void sysfs_show_port_state(const struct device *);
void sysfs_count(struct device *, enum counter, uint64_t amount);
void sysfs_count_traffic(struct device *from, struct device *to, uint64_t packets, uint64_t bytes);

/* cable.c and operator.c: the faults that a test can cause, and the socket where it asks for them. */

bool cable_carries(struct device *from, struct device *to, uint64_t packets);
void cable_set_down(struct device *, bool down);
void operator_listen(const char *path);
