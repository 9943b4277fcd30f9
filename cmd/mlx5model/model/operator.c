/*
 * What an operator would do with ip, tc and rdma. A test connects to the socket, sends one of these
 * as a packet, and reads the answer, which is JSON. DEVICE is the number in the device's name.
 *
 *   resources DEVICE        How many objects of each kind it holds, as `rdma resource show` has them.
 *   listening PORT          Whether that port of the connection manager has a listener.
 *   loss DEVICE FRACTION    From now on it loses that part of the packets that it sends.
 *   dropped DEVICE          How many packets it has lost in that way.
 *   down DEVICE, up DEVICE  Its port goes down, or comes up.
 *
 * Anything else gets no answer.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "verbs.h"
#include "cm.h"

/*
 * The library holds a bounded number of revoked keys back, by moving their regions to a spare PD.
 * These are left out of the counts, which tests use to find leaks.
 */
static void print_resources(int fd, const struct device *device)
{
	unsigned contexts = 0;
	unsigned counts[KINDS] = { 0 };
	const struct context *context;
	const struct object *object;

	LIST_FOREACH(context, &device->contexts, link) {
		contexts++;
		for (enum kind kind = 0; kind < KINDS; kind++)
			LIST_FOREACH(object, &context->objects[kind], link)
				counts[kind]++;
		LIST_FOREACH(object, &context->objects[KIND_PD], link) {
			if (object->took_moved_region) {
				counts[KIND_PD]--;
				counts[KIND_REGION] -= object->users;
			}
		}
	}
	dprintf(fd, "{\"ctx\":%u, \"pd\":%u, \"mr\":%u, \"cq\":%u, \"qp\":%u, \"srq\":%u, \"cm_id\":%u}", contexts,
		counts[KIND_PD], counts[KIND_REGION], counts[KIND_CQ], counts[KIND_QP], counts[KIND_SRQ], cm_id_count(device));
}

static void obey(int fd, const char *order)
{
	char verb[16];
	unsigned number;
	double fraction = 0;

	if (sscanf(order, "%15s %u %lf", verb, &number, &fraction) < 2)
		return;
	if (strcmp(verb, "listening") == 0) {
		dprintf(fd, cm_is_listening(number) ? "true" : "false");
		return;
	}
	if (number >= device_count)
		return;

	struct device *device = &devices[number];

	if (strcmp(verb, "resources") == 0) {
		print_resources(fd, device);
	} else if (strcmp(verb, "dropped") == 0) {
		dprintf(fd, "%u", device->dropped);
	} else if (strcmp(verb, "loss") == 0) {
		device->loss = fraction;
		dprintf(fd, "true");
	} else if (strcmp(verb, "down") == 0 || strcmp(verb, "up") == 0) {
		cable_set_down(device, strcmp(verb, "down") == 0);
		dprintf(fd, "true");
	}
}

static void take_order(struct watch *client)
{
	char order[64] = { 0 };

	uars_poll();
	files_release_closed();
	if (read(client->fd, order, sizeof(order) - 1) > 0)
		obey(client->fd, order);
	watch_close(client);
	free(client);
}

static void accept_client(struct watch *listener)
{
	int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC);

	if (fd < 0)
		die("cannot accept an operator: %m");
	watch_start(allocate(sizeof(struct watch)), fd, EPOLLIN, take_order);
}

void operator_listen(const char *path)
{
	static struct watch listener;

	watch_listen(&listener, path, accept_client);
}
