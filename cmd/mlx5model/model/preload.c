/*
 * The library that each program loads with LD_PRELOAD. It forwards the system calls on
 * /dev/infiniband to the model, and knows nothing of what they mean. It starts no thread.
 *
 * A program may close a descriptor without libc, as Go does. So a descriptor counts as a device
 * node only while it still has the inode that it had when it was opened.
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/futex.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_user_cm.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include "protocol.h"

/* NEXT is the function that the program would have called without us. */
#define NEXT(name) ({ \
	static __typeof__(name) *next; \
	if (!__atomic_load_n(&next, __ATOMIC_RELAXED)) \
		__atomic_store_n(&next, dlsym(RTLD_NEXT, #name), __ATOMIC_RELAXED); \
	next; \
})

enum { MAX_DESCRIPTORS = 1 << 20, CACHE_LINE = 64 };

static struct node {
	uint64_t inode;
	dev_t device;
} nodes[MAX_DESCRIPTORS];

static int model = -1;

/*
 * Threads call the model one at a time, in the order in which they came. With a plain mutex, a
 * thread that makes call after call would keep another waiting, which no kernel does.
 */
static _Atomic uint32_t next_ticket, ticket_served;

/* The kernel wakes only the waiters whose bit this is. */
static uint32_t bit_of(uint32_t ticket)
{
	return 1u << ticket % 32;
}

static void await_turn(void)
{
	uint32_t ticket = next_ticket++;

	for (uint32_t served = ticket_served; served != ticket; served = ticket_served)
		syscall(SYS_futex, &ticket_served, FUTEX_WAIT_BITSET_PRIVATE, served, NULL, NULL, bit_of(ticket));
}

static void end_turn(void)
{
	uint32_t served = ++ticket_served;

	if (served != next_ticket)
		syscall(SYS_futex, &ticket_served, FUTEX_WAKE_BITSET_PRIVATE, INT32_MAX, NULL, NULL, bit_of(served));
}

static long fail(long negated_errno)
{
	errno = -negated_errno;
	return -1;
}

static uint64_t inode_of(int fd)
{
	struct stat status;

	if (syscall(SYS_fstat, fd, &status) || !S_ISFIFO(status.st_mode))
		return 0;
	return status.st_ino;
}

static struct node *node_of(int fd)
{
	if (fd < 0 || fd >= MAX_DESCRIPTORS || !nodes[fd].inode)
		return NULL;
	return nodes[fd].inode == inode_of(fd) ? &nodes[fd] : NULL;
}

/* exchange returns the reply's result. The caller holds the lock. */
static long exchange(const struct request *request, int to_send, struct reply *reply, int *received)
{
	ssize_t length;

	*reply = (struct reply){ 0 };
	*received = -1;
	do
		length = send_message(model, request, offsetof(struct request, data) + request->length, to_send);
	while (length < 0 && errno == EINTR);
	if (length < 0)
		return errno == EBADF && to_send >= 0 ? -EBADF : -EIO;
	do
		length = receive_message(model, reply, sizeof(*reply), received);
	while (length < 0 && errno == EINTR);
	return length == sizeof(*reply) ? reply->result : -EIO;
}

/* hand_over gives the model fd, which is the result of a system call, and closes it here. */
static long hand_over(enum request_kind kind, int fd)
{
	struct request request = { .kind = kind };
	struct reply reply;
	int received;

	if (fd < 0)
		return -errno;

	long result = exchange(&request, fd, &reply, &received);

	close(fd);
	return result;
}

static long connect_to_model(void)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	long result;

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", getenv(SOCKET_VARIABLE) ?: "");
	model = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (model < 0)
		return -errno;
	if (connect(model, (struct sockaddr *)&address, sizeof(address)))
		result = -errno;
	else
		result = hand_over(REQUEST_MEMORY, open("/proc/self/mem", O_RDWR | O_CLOEXEC));
	if (result < 0) {
		close(model);
		model = -1;
		return result;
	}
	/* Where this is forbidden, the NIC polls for doorbells. */
	hand_over(REQUEST_FAULTS, syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
	return 0;
}

/* fault_in does to a region what the kernel does before it pins one, and fails where that would. */
static long fault_in(struct region region, bool writable)
{
	int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
	uint64_t start = region.address & -(uint64_t)getpagesize();

	if (madvise((void *)start, region.address + region.length - start, advice) == 0)
		return 0;
	return madvise(NULL, 0, advice) == 0 ? -EFAULT : 0; /* before Linux 5.14 we cannot tell */
}

/* call makes a request, and makes it again with whatever the model turns out to need. */
static long call(struct request *request, struct reply *reply, int *received)
{
	int cancel_state;
	int to_send = -1;
	long result;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	for (;;) {
		*reply = (struct reply){ 0 };
		*received = -1;
		await_turn();
		result = model < 0 ? connect_to_model() : 0;
		if (result == 0)
			result = exchange(request, to_send, reply, received);
		end_turn();

		if (reply->need == NEED_DESCRIPTOR) {
			to_send = reply->descriptor;
			continue;
		}
		if (reply->need != NEED_FAULT_IN)
			break;
		result = fault_in(reply->regions[0], reply->writable);
		if (result < 0)
			break;
		request->faulted_in = true;
	}
	pthread_setcancelstate(cancel_state, NULL);
	return result;
}

/* command is a call whose reply may bring a descriptor for the caller's response. */
static long command(struct request *request)
{
	struct reply reply;
	int received;
	long result = call(request, &reply, &received);

	if (result < 0 || !reply.install_at)
		return result;
	if (received < 0)
		return -EMFILE;
	memcpy((void *)reply.install_at, &received, sizeof(received));
	return result;
}

/* A child has its own memory, so it needs its own connection. */
static void after_fork(void)
{
	next_ticket = ticket_served = 0;
	if (model >= 0)
		close(model);
	model = -1;
}

__attribute__((constructor)) static void start(void)
{
	pthread_atfork(NULL, NULL, after_fork);
}

/* device_at returns the number of the device node at path, or 0. */
static dev_t device_at(const char *path)
{
	static const char uverbs[] = "/dev/infiniband/uverbs";

	if (strcmp(path, "/dev/infiniband/rdma_cm") == 0)
		return makedev(CM_MAJOR, CM_MINOR);
	if (strncmp(path, uverbs, strlen(uverbs)) == 0)
		return makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + atoi(path + strlen(uverbs)));
	return 0;
}

static int open_node(dev_t device, int flags)
{
	struct request request = { .kind = REQUEST_OPEN, .arguments = { major(device), minor(device) } };
	struct reply reply;
	int fd;
	long result = call(&request, &reply, &fd);

	if (result < 0)
		return fail(result);
	if (fd < 0 || fd >= MAX_DESCRIPTORS) {
		close(fd);
		return fail(-EMFILE);
	}
	fcntl(fd, F_SETFL, flags & O_NONBLOCK);
	nodes[fd] = (struct node){ inode_of(fd), device };
	return fd;
}

int open(const char *path, int flags, ...)
{
	dev_t device = device_at(path);
	va_list rest;

	if (device)
		return open_node(device, flags);
	va_start(rest, flags);

	mode_t mode = va_arg(rest, mode_t);

	va_end(rest);
	return NEXT(open)(path, flags, mode);
}

static int describe(dev_t device, struct stat *status)
{
	*status = (struct stat){ .st_mode = S_IFCHR | 0666, .st_rdev = device, .st_nlink = 1 };
	return 0;
}

int stat(const char *path, struct stat *status)
{
	dev_t device = device_at(path);

	return device ? describe(device, status) : fstatat(AT_FDCWD, path, status, 0);
}

int fstat(int fd, struct stat *status)
{
	struct node *node = node_of(fd);

	return node ? describe(node->device, status) : syscall(SYS_fstat, fd, status);
}

/* Libraries that were built for glibc before 2.33, as conda-forge's are, call these. */
int __xstat(int version, const char *path, struct stat *status)
{
	return stat(path, status);
}

int __fxstat(int version, int fd, struct stat *status)
{
	return fstat(fd, status);
}

/* The one command that waits is rdma_cm's GET_EVENT. No command of uverbs has its number and its length. */
static bool may_wait(int fd, const struct request *request)
{
	const struct rdma_ucm_cmd_hdr *header = (const void *)request->data;

	return request->length == sizeof(*header) + sizeof(struct rdma_ucm_get_event) &&
	       header->cmd == RDMA_USER_CM_CMD_GET_EVENT && !(fcntl(fd, F_GETFL) & O_NONBLOCK);
}

static void close_held(void *fd)
{
	syscall(SYS_close, *(int *)fd);
}

/* A call that waits keeps its file open, as in Linux. rping closes its channel under a thread that waits. */
static long command_waiting(int fd, struct request *request)
{
	int held = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	long result;

	if (held < 0)
		return -errno;
	pthread_cleanup_push(close_held, &held);
	while ((result = command(request)) == -EAGAIN)
		poll(&(struct pollfd){ .fd = held, .events = POLLIN }, 1, -1);
	pthread_cleanup_pop(true);
	return result;
}

ssize_t write(int fd, const void *data, size_t length)
{
	struct node *node = node_of(fd);

	if (!node)
		return NEXT(write)(fd, data, length);

	struct request request = { .kind = REQUEST_WRITE, .inode = node->inode, .length = length };
	long result;

	if (length > sizeof(request.data))
		return fail(-EINVAL);
	memcpy(request.data, data, length);
	result = may_wait(fd, &request) ? command_waiting(fd, &request) : command(&request);
	return result < 0 ? fail(result) : (ssize_t)length;
}

int ioctl(int fd, unsigned long number, ...)
{
	struct node *node = node_of(fd);
	va_list rest;

	va_start(rest, number);

	void *argument = va_arg(rest, void *);

	va_end(rest);
	if (!node)
		return NEXT(ioctl)(fd, number, argument);

	struct request request = { .kind = REQUEST_IOCTL, .inode = node->inode, .arguments = { (uintptr_t)argument } };
	long result = command(&request);

	return result < 0 ? fail(result) : 0;
}

/* The race detector maps memory before dlsym may be called, so this one goes straight to the kernel. */
static void *map(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	return (void *)syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

void *mmap(void *address, size_t length, int protection, int flags, int fd, off_t offset)
{
	struct node *node = flags & MAP_ANONYMOUS ? NULL : node_of(fd);

	if (!node)
		return map(address, length, protection, flags, fd, offset);

	/* The model needs to know the address, so the room is reserved first. */
	void *room = map(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (room == MAP_FAILED)
		return MAP_FAILED;

	struct request request = { .kind = REQUEST_MMAP, .inode = node->inode, .arguments = { offset, (uintptr_t)room } };
	struct reply reply;
	int page;
	long result = call(&request, &reply, &page);

	if (result == 0 && map(room, length, protection, MAP_SHARED | MAP_FIXED, page, 0) == MAP_FAILED)
		result = page < 0 ? -EMFILE : -errno;
	if (page >= 0)
		close(page);
	if (result == 0)
		return room;
	munmap(room, length);
	fail(result);
	return MAP_FAILED;
}

/* libibverbs asks netlink for devices before it reads sysfs, and would find the machine's own. */
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
		return fail(-EPROTONOSUPPORT);
	return NEXT(socket)(domain, type, protocol);
}

/* Tests find the functions below with dlsym. control.c says what they do. */

long mlx5model_count(const char *name)
{
	struct request request = { .kind = REQUEST_COUNT, .length = strnlen(name, sizeof(request.data) - 1) + 1 };

	memcpy(request.data, name, request.length - 1);
	return command(&request);
}

long mlx5model_pause(void)
{
	return command(&(struct request){ .kind = REQUEST_PAUSE });
}

long mlx5model_step(void)
{
	return command(&(struct request){ .kind = REQUEST_STEP });
}

long mlx5model_resume(void)
{
	return command(&(struct request){ .kind = REQUEST_RESUME });
}

/* The model has pulled the rings into its own processor's cache. This brings them back. */
static void warm(struct region region)
{
	for (uint64_t offset = 0; offset < region.length; offset += CACHE_LINE)
		__atomic_fetch_or((volatile uint8_t *)(region.address + offset), 0, __ATOMIC_RELAXED);
}

long mlx5model_predict(uint32_t qp_number, uint32_t sends, uint32_t receives)
{
	struct request request = { .kind = REQUEST_PREDICT, .arguments = { qp_number, sends, receives } };
	struct reply reply;
	int received;
	long result = call(&request, &reply, &received);

	for (size_t i = 0; i < sizeof(reply.regions) / sizeof(*reply.regions); i++)
		warm(reply.regions[i]);
	return result;
}
