/*
 * The pages of doorbell registers (UARs). Each is a page of shared memory, and a store to it is
 * the only way that the NIC hears of a send or of a CQ's arming.
 *
 * An awake page is polled: the NIC takes what is in its registers and leaves zero. After a quiet
 * moment the page sleeps, write-protected with userfaultfd. The next store then stops its thread
 * and wakes the NIC, so an idle fabric uses no processor. Without userfaultfd pages never sleep,
 * and the polls slow down to one a millisecond.
 *
 * One store can overwrite another before the NIC has seen it. So a store to any register of a page
 * makes the NIC read the doorbell records of all the page's QPs.
 */
#include <linux/userfaultfd.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "verbs.h"

#define SHORTEST_POLL (20 * MICROSECOND)
#define LONGEST_POLL MILLISECOND
#define AWAKE_AFTER_DOORBELL (30 * MICROSECOND)
#define AWAKE_AFTER_TRAP MILLISECOND /* the stopped thread has yet to make its store */

/* Each of a page's two registers has two halves, which the program uses in turn. */
enum { REGISTER_HALVES = 4 };

/* An mmap offset is a page number, with a command in its second byte. */
enum { COMMAND_SHIFT = 8, FIRST_UAR_PAGE = 1 << 16 };

static LIST_HEAD(, uar) mapped, awake;
static struct timer poll_timer;
static uint64_t last_activity;

static uint64_t *register_half(struct uar *uar, unsigned half)
{
	return (uint64_t *)(uar->page + UAR_REGISTERS + half * UAR_REGISTER_SIZE / 2);
}

static uint64_t take(uint64_t *doorbell)
{
	return __atomic_load_n(doorbell, __ATOMIC_RELAXED) ? __atomic_exchange_n(doorbell, 0, __ATOMIC_SEQ_CST) : 0;
}

/* Doorbell records lie side by side, so one read of their page serves many QPs. */
static void run_qps(struct uar *uar)
{
	__be32 records[1024];
	uint64_t records_address = 0;
	struct qp *qp;

	LIST_FOREACH(qp, &uar->qps, uar_link) {
		uint64_t offset = (qp->records + RECORD_SEND) % sizeof(records);
		uint64_t address = qp->records + RECORD_SEND - offset;

		if (address != records_address && process_read(process_of(&uar->object), address, records, sizeof(records)))
			return;
		records_address = address;
		if ((uint16_t)be32toh(records[offset / sizeof(*records)]) != qp->send.next)
			(metering ? meter_run : requester_run)(qp);
	}
}

/* answer_doorbells reports whether there were any. */
static bool answer_doorbells(struct uar *uar)
{
	bool sends = false;
	bool arming = take((uint64_t *)(uar->page + UAR_CQ_DOORBELL));

	for (unsigned half = 0; half < REGISTER_HALVES; half++) {
		uint64_t doorbell = take(register_half(uar, half));

		if (doorbell) {
			requester_check_doorbell(uar, doorbell);
			sends = true;
		}
	}
	if (arming)
		cqs_rung(uar);
	if (sends)
		run_qps(uar);
	cq_publish();
	return sends || arming;
}

static bool protect(struct process *process, uint64_t address, bool on)
{
	struct uffdio_writeprotect change = { { address, getpagesize() }, on ? UFFDIO_WRITEPROTECT_MODE_WP : 0 };

	return ioctl(process->faults, UFFDIO_WRITEPROTECT, &change) == 0;
}

static void stop_polling(struct uar *uar)
{
	if (uar->awake)
		LIST_REMOVE(uar, awake_link);
	uar->awake = false;
}

static void poll_timer_fired(struct timer *timer)
{
	uars_poll();
}

static void wake(struct uar *uar, uint64_t duration)
{
	if (uar->trappable)
		protect(process_of(&uar->object), uar->address, false);
	if (!uar->awake)
		LIST_INSERT_HEAD(&awake, uar, awake_link);
	uar->awake = true;
	last_activity = now();
	uar->sleep_at = last_activity + duration;
	timer_start(&poll_timer, SHORTEST_POLL, poll_timer_fired);
}

static void try_to_sleep(struct uar *uar)
{
	if (!uar->object.users) {
		stop_polling(uar);
	} else if (uar->trappable && protect(process_of(&uar->object), uar->address, true)) {
		stop_polling(uar);
		if (answer_doorbells(uar)) /* a store came just before the protection */
			wake(uar, AWAKE_AFTER_DOORBELL);
	}
}

void uars_poll(void)
{
	for (struct uar *uar = LIST_FIRST(&awake), *next; uar; uar = next) {
		next = LIST_NEXT(uar, awake_link);
		if (process_of(&uar->object)->paused) {
			stop_polling(uar);
		} else if (answer_doorbells(uar)) {
			last_activity = now();
			uar->sleep_at = last_activity + AWAKE_AFTER_DOORBELL;
		} else if (now() >= uar->sleep_at) {
			try_to_sleep(uar);
		}
	}
	if (!LIST_EMPTY(&awake))
		timer_start(&poll_timer, MIN(SHORTEST_POLL + (now() - last_activity) / 8, LONGEST_POLL), poll_timer_fired);
}

/*
 * A thread has been stopped at a store to a sleeping page. It has written its doorbell record
 * already, so the work is done first, on the processor that the thread has left.
 */
static void trapped(struct watch *watch)
{
	struct process *process = CONTAINER(watch, struct process, fault_watch);
	struct uffd_msg message;
	struct uar *uar;

	if (read(watch->fd, &message, sizeof(message)) != sizeof(message))
		return;

	uint64_t address = message.arg.pagefault.address & -(uint64_t)getpagesize();

	LIST_FOREACH(uar, &mapped, link) {
		if (process_of(&uar->object) != process || uar->address != address)
			continue;
		if (!process->paused) {
			cqs_rung(uar);
			run_qps(uar);
			cq_publish();
		}
		wake(uar, AWAKE_AFTER_TRAP);
		return;
	}
	protect(process, address, false);
}

void uars_trap_with(struct process *process, int userfaultfd)
{
	struct uffdio_api api = { .api = UFFD_API, .features = UFFD_FEATURE_WP_HUGETLBFS_SHMEM };

	/* A trap would count in a metered program's time. The feature came in Linux 5.19. */
	if (metering || ioctl(userfaultfd, UFFDIO_API, &api)) {
		close(userfaultfd);
		return;
	}
	process->faults = userfaultfd;
	watch_start(&process->fault_watch, userfaultfd, EPOLLIN, trapped);
}

/* uar_attach returns the page for a new QP or CQ, which counts as its user, or NULL. */
struct uar *uar_attach(struct context *context, uint32_t index)
{
	struct uar *uar;

	LIST_FOREACH(uar, &mapped, link)
		if (uar->object.context == context && uar->index == index)
			break;
	if (!uar || uar->object.users++)
		return uar;

	struct uffdio_register registration = { { uar->address, getpagesize() }, UFFDIO_REGISTER_MODE_WP };

	uar->trappable = ioctl(context->process->faults, UFFDIO_REGISTER, &registration) == 0;
	wake(uar, 0);
	return uar;
}

/* While the NIC is paused, a doorbell can outlast the request that it was for. */
void uar_forget_doorbells(struct uar *uar, uint32_t qp_number)
{
	for (unsigned half = 0; half < REGISTER_HALVES; half++) {
		uint64_t doorbell = __atomic_load_n(register_half(uar, half), __ATOMIC_RELAXED);

		if ((be64toh(doorbell) >> 8 & MASK_24) == qp_number)
			__atomic_compare_exchange_n(register_half(uar, half), &doorbell, 0, false, __ATOMIC_SEQ_CST,
						    __ATOMIC_RELAXED);
	}
}

void uars_wake(struct process *process)
{
	struct uar *uar;

	LIST_FOREACH(uar, &mapped, link)
		if (process_of(&uar->object) == process)
			wake(uar, 0);
}

void uars_step(struct process *process)
{
	struct uar *uar;

	LIST_FOREACH(uar, &mapped, link)
		if (process_of(&uar->object) == process)
			answer_doorbells(uar);
}

static void uar_destroy(struct object *object)
{
	struct uar *uar = (struct uar *)object;

	stop_polling(uar);
	if (uar->page) {
		LIST_REMOVE(uar, link);
		munmap(uar->page, getpagesize());
	}
}

int alloc_uar(struct method *method)
{
	struct uar *uar = object_create(method->context, KIND_UAR, sizeof(*uar), uar_destroy);
	uint64_t offset = ((uint64_t)FIRST_UAR_PAGE + uar->object.handle) * getpagesize();
	uint32_t length = getpagesize();

	uar->index = ++method->context->uars_given;
	return method_out_handle(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, &uar->object) ?:
	       method_out(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, &offset, sizeof(offset)) ?:
	       method_out(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, &length, sizeof(length)) ?:
	       method_out(method, MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, &uar->index, sizeof(uar->index));
}

/* The library destroys its pages when it closes a device, even one that still has QPs. */
int destroy_uar(struct method *method)
{
	uint32_t handle = method_in(method, MLX5_IB_ATTR_UAR_OBJ_DESTROY_HANDLE);
	struct uar *uar = object_find(method->context, KIND_UAR, handle);

	if (!uar || !uar->object.users)
		return object_destroy(method->context, KIND_UAR, handle, NULL);
	stop_polling(uar);
	uar->trappable = false;
	uar->address = 0;
	return 0;
}

/* share_page returns our mapping of a new page, which goes to the program with the reply. */
static void *share_page(struct call *call)
{
	call->to_send = memfd_create("mlx5model", MFD_CLOEXEC);
	if (call->to_send < 0 || ftruncate(call->to_send, getpagesize()))
		die("cannot create a shared page: %m");

	void *page = mmap(NULL, getpagesize(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, call->to_send, 0);

	if (page == MAP_FAILED)
		die("cannot map a shared page: %m");
	return page;
}

/* The clock's page tells the library how to turn a completion's timestamp into the time of day. */
static void share_clock(struct call *call)
{
	struct mlx5_ib_clock_info *clock = share_page(call);
	struct timespec wall;

	clock_gettime(CLOCK_REALTIME, &wall);
	*clock = (struct mlx5_ib_clock_info){
		.nsec = wall.tv_sec * 1000 * MILLISECOND + wall.tv_nsec,
		.cycles = now(),
		.mult = 1,
		.mask = INT64_MAX,
	};
	munmap(clock, getpagesize());
}

int uar_mmap(struct call *call, struct file *file, uint64_t offset, uint64_t address)
{
	uint64_t number = offset / getpagesize();

	if (number == MLX5_IB_MMAP_CLOCK_INFO << COMMAND_SHIFT) {
		share_clock(call);
		return 0;
	}

	struct uar *uar = object_find(file->private, KIND_UAR, number - FIRST_UAR_PAGE);

	if (!uar || uar->page)
		return -EINVAL;
	uar->page = share_page(call);
	uar->address = address;
	LIST_INSERT_HEAD(&mapped, uar, link);
	return 0;
}
