/* What preload.c and the model say to each other: one request and then one reply, on a Unix socket. */
#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

#define SOCKET_VARIABLE "MLX5MODEL_SOCKET"

/* The device numbers of the nodes under /dev/infiniband. */
enum { UVERBS_MAJOR = 231, UVERBS_FIRST_MINOR = 192, CM_MAJOR = 10, CM_MINOR = 121 };

enum request_kind {
	REQUEST_MEMORY, /* comes with the program's /proc/self/mem */
	REQUEST_FAULTS, /* comes with its userfaultfd */
	REQUEST_OPEN, /* arguments: major, minor */
	REQUEST_WRITE,
	REQUEST_IOCTL, /* arguments: pointer */
	REQUEST_MMAP, /* arguments: offset, address */
	REQUEST_COUNT, /* data: the command's name */
	REQUEST_PAUSE,
	REQUEST_STEP,
	REQUEST_RESUME,
	REQUEST_PREDICT, /* arguments: QP number, sends, receives */
};

struct request {
	uint32_t kind;
	uint32_t length; /* of data */
	uint64_t inode; /* of the file that the call is on */
	uint64_t arguments[3];
	uint32_t faulted_in; /* the program has answered NEED_FAULT_IN */
	_Alignas(8) uint8_t data[1024];
};

/* What the program must do before it makes the call again. */
enum need { NEED_NOTHING, NEED_DESCRIPTOR, NEED_FAULT_IN };

struct region {
	uint64_t address, length;
};

struct reply {
	int64_t result; /* a negated errno for a failure */
	uint32_t need;
	int32_t descriptor; /* for NEED_DESCRIPTOR */
	uint32_t writable; /* for NEED_FAULT_IN, which is about regions[0] */
	uint64_t install_at; /* where to store the number of the descriptor that comes with the reply */
	struct region regions[8];
};

union descriptor_message {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(int))];
};

/* send_message sends fd along, unless it is negative. */
static inline ssize_t send_message(int socket, const void *data, size_t length, int fd)
{
	struct iovec vector = { (void *)data, length };
	struct msghdr message = { .msg_iov = &vector, .msg_iovlen = 1 };
	union descriptor_message control = { .room = { 0 } };

	if (fd >= 0) {
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		control.header.cmsg_len = CMSG_LEN(sizeof(fd));
		memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
		message.msg_control = &control;
		message.msg_controllen = sizeof(control);
	}
	return sendmsg(socket, &message, MSG_NOSIGNAL);
}

/* receive_message sets fd to the descriptor that came along, or to -1. */
static inline ssize_t receive_message(int socket, void *data, size_t room, int *fd)
{
	struct iovec vector = { data, room };
	union descriptor_message control;
	struct msghdr message = {
		.msg_iov = &vector,
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};
	ssize_t length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);

	*fd = -1;
	if (length > 0 && message.msg_controllen >= CMSG_LEN(sizeof(*fd)))
		memcpy(fd, CMSG_DATA(&control.header), sizeof(*fd));
	return length;
}
