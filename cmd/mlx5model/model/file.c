/*
 * The descriptors that programs hold. The model keeps only the write end of each pipe, which
 * reports an error when the last reader has gone.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernel.h"

static LIST_HEAD(, file) buckets[1024];
static struct watch closings; /* an epoll descriptor over every pipe */

struct file *file_create(struct process *opener, const struct file_ops *ops, int *read_end)
{
	struct file *file = allocate(sizeof(*file));
	struct stat status;
	int ends[2];

	if (pipe2(ends, O_CLOEXEC) || fstat(ends[0], &status) ||
	    epoll_ctl(closings.fd, EPOLL_CTL_ADD, ends[1], &(struct epoll_event){ .data.ptr = file }))
		die("cannot create a pipe: %m");
	fcntl(ends[1], F_SETFL, O_NONBLOCK);
	fcntl(ends[1], F_SETPIPE_SZ, getpagesize()); /* a user may have only so many pages in pipes */
	*file = (struct file){ .pipe = ends[1], .inode = status.st_ino, .references = 1, .ops = ops, .opener = opener };
	process_hold(opener);
	LIST_INSERT_HEAD(&buckets[file->inode % COUNT(buckets)], file, link);
	*read_end = ends[0];
	return file;
}

struct file *file_find(uint64_t inode)
{
	struct file *file;

	LIST_FOREACH(file, &buckets[inode % COUNT(buckets)], link)
		if (file->inode == inode)
			return file;
	return NULL;
}

void file_hold(struct file *file)
{
	file->references++;
}

void file_release(struct file *file)
{
	if (--file->references)
		return;
	process_release(file->opener);
	free(file);
}

void files_release_closed(void)
{
	struct epoll_event event;

	while (epoll_wait(closings.fd, &event, 1, 0) == 1) {
		struct file *file = event.data.ptr;

		LIST_REMOVE(file, link);
		close(file->pipe);
		file->pipe = -1;
		if (file->ops && file->ops->release)
			file->ops->release(file);
		file_release(file);
	}
}

static void closings_ready(struct watch *watch)
{
	files_release_closed();
}

void files_init(void)
{
	watch_start(&closings, epoll_create1(EPOLL_CLOEXEC), EPOLLIN, closings_ready);
}

void file_push(struct file *file, const void *record, size_t size)
{
	while (file->pipe >= 0 && write(file->pipe, record, size) < 0 && errno == EAGAIN)
		if (fcntl(file->pipe, F_SETPIPE_SZ, 2 * fcntl(file->pipe, F_GETPIPE_SZ)) < 0)
			die("process %d has left more events unread than a pipe can hold", file->opener->pid);
}

/* take_unread empties the pipe, and returns what was in it for the caller to free. */
static uint8_t *take_unread(struct file *file, size_t *length)
{
	char path[32];
	int waiting = 0;

	*length = 0;
	if (file->pipe < 0 || ioctl(file->pipe, FIONREAD, &waiting) || !waiting)
		return NULL;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", file->pipe);

	uint8_t *unread = allocate(waiting);
	int read_end = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);

	if (read_end < 0)
		die("cannot open a pipe again: %m");

	ssize_t taken = read(read_end, unread, waiting); /* the program may have read it first */

	*length = MAX(taken, 0);
	close(read_end);
	return unread;
}

/* file_withdraw removes the unread records that start with owner, and returns how many they were. */
unsigned file_withdraw(struct file *file, uint64_t owner, size_t size)
{
	size_t length;
	uint8_t *unread = take_unread(file, &length);
	unsigned withdrawn = 0;

	for (size_t offset = 0; offset < length; offset += size) {
		if (memcmp(unread + offset, &owner, sizeof(owner)) == 0)
			withdrawn++;
		else
			file_push(file, unread + offset, size);
	}
	free(unread);
	return withdrawn;
}

void file_set_readable(struct file *file, bool readable)
{
	size_t length;

	if (readable == file->readable)
		return;
	file->readable = readable;
	if (readable)
		file_push(file, "", 1);
	else
		free(take_unread(file, &length));
}
