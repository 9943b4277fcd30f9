/* The system calls that preload.c forwards. */
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/stat.h>
#include <unistd.h>

#include "verbs.h"

int call_descriptor(struct call *call, int number)
{
	if (number < 0)
		return -EBADF;
	if (call->received >= 0)
		return call->received;
	call->reply->need = NEED_DESCRIPTOR;
	call->reply->descriptor = number;
	return -ERESTART;
}

int call_file(struct call *call, int number, struct file **file)
{
	struct stat status;
	int fd = call_descriptor(call, number);

	if (fd < 0)
		return fd;
	*file = fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode) ? file_find(status.st_ino) : NULL;
	return *file ? 0 : -EBADF;
}

int call_fault_in(struct call *call, uint64_t address, uint64_t length, bool writable)
{
	if (call->request->faulted_in)
		return 0;
	call->reply->need = NEED_FAULT_IN;
	call->reply->regions[0] = (struct region){ address, length };
	call->reply->writable = writable;
	return -ERESTART;
}

void call_install(struct call *call, int fd, uint64_t address)
{
	call->to_send = fd;
	call->reply->install_at = address;
}

static int take_received(struct call *call)
{
	int fd = call->received;

	call->received = -1;
	return fd;
}

static int open_node(struct call *call, unsigned major, unsigned minor)
{
	const struct file_ops *ops = major == UVERBS_MAJOR ? &uverbs_ops : &cm_ops;
	struct file *file = file_create(call->process, ops, &call->to_send);
	int err = ops->open ? ops->open(file, minor) : 0;

	if (err) {
		file->ops = NULL;
		close(call->to_send);
		call->to_send = -1;
	}
	return err;
}

static int call_on_file(struct call *call)
{
	const struct request *request = call->request;
	struct file *file = file_find(request->inode);

	if (!file || !file->ops)
		return -EBADF;
	if (file->ops == &cm_ops)
		call->process->cm_commands++;
	switch (request->kind) {
	case REQUEST_WRITE:
		return file->ops->write ? file->ops->write(call, file, request->data, request->length) : -EINVAL;
	case REQUEST_IOCTL:
		return file->ops->ioctl ? file->ops->ioctl(call, file, request->arguments[0]) : -ENOTTY;
	default:
		return file->ops->mmap ? file->ops->mmap(call, file, request->arguments[0], request->arguments[1]) : -ENODEV;
	}
}

static int64_t dispatch(struct call *call)
{
	const struct request *request = call->request;

	switch (request->kind) {
	case REQUEST_MEMORY:
		call->process->memory = take_received(call);
		return 0;
	case REQUEST_FAULTS:
		uars_trap_with(call->process, take_received(call));
		return 0;
	case REQUEST_OPEN:
		return open_node(call, request->arguments[0], request->arguments[1]);
	case REQUEST_WRITE:
	case REQUEST_IOCTL:
	case REQUEST_MMAP:
		return call_on_file(call);
	default:
		return control(call);
	}
}

static void serve(struct watch *socket)
{
	struct process *process = CONTAINER(socket, struct process, socket);
	struct request request;
	struct reply reply = { 0 };
	struct call call = { .process = process, .request = &request, .reply = &reply, .to_send = -1 };

	if (receive_message(socket->fd, &request, sizeof(request), &call.received) <= 0) {
		watch_close(socket);
		process_release(process);
		return;
	}
	/* What the program did before this call takes effect before it. */
	uars_poll();
	files_release_closed();

	reply.result = dispatch(&call);
	cq_publish();
	if (call.received >= 0)
		close(call.received);
	send_message(socket->fd, &reply, sizeof(reply), call.to_send);
	if (call.to_send >= 0)
		close(call.to_send);
}

static void accept_process(struct watch *listener)
{
	struct ucred peer;
	socklen_t length = sizeof(peer);
	int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);

	if (fd < 0 || getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length))
		die("cannot accept a program: %m");

	struct process *process = allocate(sizeof(*process));

	*process = (struct process){ .pid = peer.pid, .memory = -1, .faults = -1, .references = 1 };
	watch_start(&process->socket, fd, EPOLLIN, serve);
}

void calls_listen(const char *path)
{
	static struct watch listener;

	watch_listen(&listener, path, accept_process);
}
