/* Waiting for descriptors and for time. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "kernel.h"

#define SECOND (1000 * MILLISECOND)

static int watches;
static struct timer **heap; /* the earliest is at 1 */
static size_t running, heap_room;

uint64_t now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * SECOND + time.tv_nsec;
}

static void place(struct timer *timer, size_t position)
{
	heap[position] = timer;
	timer->position = position;
}

/* settle stores timer in the heap, sifting up or down from the free slot at position. */
static void settle(struct timer *timer, size_t position)
{
	for (; position > 1 && heap[position / 2]->deadline > timer->deadline; position /= 2)
		place(heap[position / 2], position);
	while (2 * position <= running) {
		size_t child = 2 * position;

		if (child < running && heap[child + 1]->deadline < heap[child]->deadline)
			child++;
		if (heap[child]->deadline >= timer->deadline)
			break;
		place(heap[child], position);
		position = child;
	}
	place(timer, position);
}

void timer_stop(struct timer *timer)
{
	if (!timer->position)
		return;

	struct timer *last = heap[running--];

	if (last != timer)
		settle(last, timer->position);
	timer->position = 0;
}

void timer_start(struct timer *timer, uint64_t delay, void (*fire)(struct timer *))
{
	timer_stop(timer);
	if (running + 1 >= heap_room) {
		heap_room = 2 * heap_room + 64;
		heap = reallocarray(heap, heap_room, sizeof(*heap));
		if (!heap)
			die("out of memory");
	}
	timer->deadline = now() + delay;
	timer->fire = fire;
	settle(timer, ++running);
}

void watch_start(struct watch *watch, int fd, uint32_t events, void (*ready)(struct watch *))
{
	*watch = (struct watch){ fd, ready };
	if (epoll_ctl(watches, EPOLL_CTL_ADD, fd, &(struct epoll_event){ events, { .ptr = watch } }))
		die("cannot watch a descriptor: %m");
}

void watch_listen(struct watch *watch, const char *path, void (*ready)(struct watch *))
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	snprintf(address.sun_path, sizeof(address.sun_path), "%s", path);
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, SOMAXCONN))
		die("cannot listen at %s: %m", path);
	watch_start(watch, fd, EPOLLIN, ready);
}

void watch_close(struct watch *watch)
{
	epoll_ctl(watches, EPOLL_CTL_DEL, watch->fd, NULL);
	close(watch->fd);
	watch->fd = -1;
}

void loop_init(void)
{
	watches = epoll_create1(EPOLL_CLOEXEC);
	if (watches < 0)
		die("cannot create an epoll descriptor: %m");
}

/* wait_for_watch returns false when the earliest timer is due first. epoll alone counts in milliseconds. */
static bool wait_for_watch(void)
{
	uint64_t start = now();
	uint64_t delay = running && heap[1]->deadline > start ? heap[1]->deadline - start : 0;
	struct timespec timeout = { delay / SECOND, delay % SECOND };

	return ppoll(&(struct pollfd){ watches, POLLIN }, 1, running ? &timeout : NULL, NULL) > 0;
}

/* It takes one descriptor at a time, so that a callback may free any watch. */
void loop_once(void)
{
	struct epoll_event event;

	if (wait_for_watch() && epoll_wait(watches, &event, 1, 0) == 1) {
		struct watch *watch = event.data.ptr;

		watch->ready(watch);
	}
	for (uint64_t time = now(); running && heap[1]->deadline <= time;) {
		struct timer *timer = heap[1];

		timer_stop(timer);
		timer->fire(timer);
	}
}
