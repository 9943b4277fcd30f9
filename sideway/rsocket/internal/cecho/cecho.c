//go:build (rxe || model) && cgo

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <rdma/rsocket.h>
#include <signal.h>

static int configure(int fd, int buffer, int queue)
{
	int half = buffer / 2; /* an rsocket doubles it */

	return rsetsockopt(fd, SOL_SOCKET, SO_SNDBUF, &half, sizeof half) ||
	       rsetsockopt(fd, SOL_SOCKET, SO_RCVBUF, &half, sizeof half) ||
	       rsetsockopt(fd, SOL_RDMA, RDMA_SQSIZE, &queue, sizeof queue) ||
	       rsetsockopt(fd, SOL_RDMA, RDMA_RQSIZE, &queue, sizeof queue);
}

static int keep_alive(int fd)
{
	int one = 1;

	return rsetsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &one, sizeof one) ||
	       rsetsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &one, sizeof one);
}

static int echo(int fd)
{
	static const size_t sizes[] = {1, 7, 64, 65, 1021, 3, 4099, 70001, 13};
	static char bytes[70001];

	for (unsigned i = 0;; i++) {
		ssize_t got = rrecv(fd, bytes, sizes[i % (sizeof sizes / sizeof *sizes)], 0);

		if (got <= 0)
			return got < 0 || rshutdown(fd, SHUT_WR) || rclose(fd);
		for (ssize_t done = 0, sent; done < got; done += sent) {
			sent = rsend(fd, bytes + done, got - done, 0);
			if (sent < 0)
				return 1;
		}
	}
}

int cecho_run(int listens, uint32_t host, uint16_t port, int buffer, int queue, int keepalive)
{
	struct sockaddr_in in = {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(host)};
	struct sockaddr *addr = (struct sockaddr *)&in;
	sigset_t all;
	int fd;

	/* The Go runtime's signals would interrupt the library's waits. */
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, NULL);
	fd = rsocket(AF_INET, SOCK_STREAM, 0);
	if (fd < 0 || configure(fd, buffer, queue) || (keepalive && keep_alive(fd)))
		return 1;
	if (!listens)
		return rconnect(fd, addr, sizeof in) || echo(fd);
	if (rbind(fd, addr, sizeof in) || rlisten(fd, 1))
		return 1;
	fd = raccept(fd, NULL, NULL);
	return fd < 0 || echo(fd);
}
