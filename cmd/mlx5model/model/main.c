/*
 * The model's process: model FOLDER roce|ib DEVICES [meter]. It makes sysfs and its socket in
 * FOLDER, closes its output to say that it is ready, and serves until its input ends.
 */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "verbs.h"

enum { STATUS_FAILED = 1, STATUS_MALFORMED = 2 };

void die(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	fputs("mlx5model: ", stderr);
	vfprintf(stderr, format, arguments);
	fputs("\n", stderr);
	va_end(arguments);
	exit(STATUS_FAILED);
}

void *allocate(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		die("out of memory");
	return memory;
}

/* A NIC answers at once. A short time slice lets Linux 6.12 and later preempt a busy poller for us. */
static void ask_for_prompt_wakeups(void)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime, deadline, period;
	} attributes = { .size = sizeof(attributes), .nice = getpriority(PRIO_PROCESS, 0), .runtime = 100 * MICROSECOND };

	syscall(SYS_sched_setattr, 0, &attributes, 0);
	prctl(PR_SET_TIMERSLACK, MICROSECOND);
}

/* The model holds a descriptor for each one that it gives to any program. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static void input_ended(struct watch *input)
{
	meter_report();
	exit(any_malformed ? STATUS_MALFORMED : 0);
}

int main(int argc, char **argv)
{
	struct watch input;

	if (argc < 4 || chdir(argv[1]))
		die("usage: model FOLDER roce|ib DEVICES [meter]");
	signal(SIGPIPE, SIG_IGN);
	raise_descriptor_limit();
	ask_for_prompt_wakeups();
	metering = argc > 4;

	loop_init();
	files_init();
	devices_init(atoi(argv[3]), strcmp(argv[2], "roce") == 0);
	sysfs_create("sys");
	calls_listen("socket");
	operator_listen("socket.op");
	watch_start(&input, STDIN_FILENO, EPOLLIN, input_ended);
	close(STDOUT_FILENO);
	for (;;) {
		loop_once();
		cq_publish();
	}
}
