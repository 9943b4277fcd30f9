/* The programs that use the fabric, and their memory. */
#include <endian.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernel.h"

bool any_malformed;

/* /proc/PID/mem moves nothing once the program has ended, and fails at a page that is not mapped. */
static int outcome(ssize_t moved, size_t length)
{
	if (moved == (ssize_t)length)
		return 0;
	return moved == 0 ? -ESRCH : -EFAULT;
}

int process_read(struct process *process, uint64_t address, void *to, size_t length)
{
	return outcome(pread(process->memory, to, length, address), length);
}

int process_write(struct process *process, uint64_t address, const void *from, size_t length)
{
	return outcome(pwrite(process->memory, from, length, address), length);
}

/*
 * process_read_record reads a doorbell record, whose last known value is in value. The kernel may
 * copy it a byte at a time while the program stores it, so a new value counts when it is read twice.
 */
int process_read_record(struct process *process, uint64_t address, uint32_t *value)
{
	for (uint32_t previous = *value;;) {
		uint32_t raw;
		int err = process_read(process, address, &raw, sizeof(raw));

		if (err)
			return err;
		if (be32toh(raw) == previous) {
			*value = previous;
			return 0;
		}
		previous = be32toh(raw);
	}
}

void process_hold(struct process *process)
{
	process->references++;
}

void process_release(struct process *process)
{
	if (--process->references)
		return;
	if (process->faults >= 0)
		watch_close(&process->fault_watch);
	close(process->memory);
	free(process);
}

void malformed(struct process *process, const char *format, ...)
{
	char text[512];
	va_list arguments;

	if (process->aborted)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "mlx5model: aborting process %d: %s\n", process->pid, text);
	process->aborted = true;
	any_malformed = true;
	if (process->socket.fd >= 0) /* otherwise it has ended, and the number may be another's */
		kill(process->pid, SIGABRT);
}

/* A program's memory goes a moment before its descriptors do. Address 0 is never mapped. */
bool process_is_alive(struct process *process)
{
	uint8_t byte;

	return process_read(process, 0, &byte, sizeof(byte)) != -ESRCH;
}
