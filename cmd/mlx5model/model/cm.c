/* The table of ids, and the channels that queue their events. */
#include <stdlib.h>
#include <sys/param.h>

#include "cm.h"

enum { MAX_IDS = 1 << 16 }; /* librdmacm indexes no more in one process */

struct cm_event {
	TAILQ_ENTRY(cm_event) link;
	struct cm_id *id;
	struct cm_id *request; /* the new id of a CM_CONNECT_REQUEST */
	struct cm_group *group;
	struct rdma_ucm_event_resp response;
};

static struct cm_id *ids[MAX_IDS];
static uint32_t lowest_free; /* no handle below it is free */

/* cm_create returns NULL if there are too many ids. */
struct cm_id *cm_create(struct cm_channel *channel, uint16_t port_space, enum cm_transport transport)
{
	static uint64_t last_serial;

	while (lowest_free < MAX_IDS && ids[lowest_free])
		lowest_free++;
	if (lowest_free == MAX_IDS)
		return NULL;

	struct cm_id *id = allocate(sizeof(*id));
	id->name = (struct cm_name){lowest_free, ++last_serial};
	id->channel = channel;
	id->port_space = port_space;
	id->transport = transport;
	id->terms.receive_psn = random() & 0xffffff;
	LIST_INSERT_HEAD(&channel->ids, id, in_channel);
	ids[lowest_free] = id;
	return id;
}

struct cm_id *cm_find(struct cm_name name)
{
	struct cm_id *id = ids[name.handle];
	return id && id->name.serial == name.serial ? id : NULL;
}

unsigned cm_id_count(const struct device *device)
{
	unsigned count = 0;
	for (size_t i = 0; i < MAX_IDS; i++) {
		const struct cm_id *id = ids[i];
		/* A wildcard listener listens on each device. */
		if (id && (id->device == device || (!id->device && id->state == ID_LISTENING)))
			count++;
	}
	return count;
}

/* Events */

static void update_readiness(struct cm_channel *channel)
{
	file_set_readable(channel->file, !TAILQ_EMPTY(&channel->events));
}

static struct cm_event *enqueue(struct cm_id *id, struct rdma_ucm_event_resp response)
{
	struct cm_event *event = allocate(sizeof(*event));
	event->id = id;
	event->response = response;
	TAILQ_INSERT_TAIL(&id->channel->events, event, link);
	update_readiness(id->channel);
	return event;
}

static void dequeue(struct cm_channel *channel, struct cm_event *event)
{
	TAILQ_REMOVE(&channel->events, event, link);
	update_readiness(channel);
}

/* The events of a request that has not been accepted are dropped, and accepting it then fails. */
void cm_report(struct cm_id *id, struct rdma_ucm_event_resp response)
{
	if (!id->user_handle)
		return;
	response.uid = id->user_handle;
	response.id = id->name.handle;
	enqueue(id, response);
}

void cm_notify(struct cm_id *id, enum cm_event_type type, int status)
{
	cm_report(id, (struct rdma_ucm_event_resp){.event = type, .status = status});
}

void cm_report_request(struct cm_id *listener, struct cm_id *request, struct rdma_ucm_event_resp response)
{
	response.uid = listener->user_handle;
	response.id = request->name.handle;
	listener->backlog--;
	enqueue(listener, response)->request = request;
}

void cm_report_join(struct cm_group *group, struct rdma_ucm_event_resp response)
{
	enqueue(group->id, response)->group = group;
}

/* first_event returns the oldest unread event of an id, or of one of its groups if that is given. */
static struct cm_event *first_event(const struct cm_id *id, const struct cm_group *group)
{
	struct cm_event *event;
	TAILQ_FOREACH(event, &id->channel->events, link) {
		if (event->id == id && (!group || event->group == group))
			break;
	}
	return event;
}

/* The end of ids and groups */

void cm_leave(struct cm_group *group)
{
	struct cm_event *event;
	while ((event = first_event(group->id, group))) {
		dequeue(group->id->channel, event);
		free(event);
	}
	LIST_REMOVE(group, link);
	free(group);
}

/* The requests that a listener has not read end with it, and their dialers are rejected. */
void cm_destroy(struct cm_id *id)
{
	cm_hang_up(id);
	cm_unbind(id);
	while (!LIST_EMPTY(&id->groups))
		cm_leave(LIST_FIRST(&id->groups));

	struct cm_event *event;
	while ((event = first_event(id, NULL))) {
		dequeue(id->channel, event);
		if (event->request)
			cm_destroy(event->request);
		free(event);
	}
	LIST_REMOVE(id, in_channel);
	ids[id->name.handle] = NULL;
	lowest_free = MIN(lowest_free, id->name.handle);
	free(id);
}

int cm_find_in_channel(const struct cm_channel *channel, uint32_t handle, struct cm_id **id)
{
	if (handle >= MAX_IDS || !ids[handle])
		return -ENOENT;
	*id = ids[handle];
	return (*id)->channel == channel ? 0 : -EINVAL;
}

/* Channels */

/* cm_peek_event returns the oldest unread event, or NULL. */
const struct rdma_ucm_event_resp *cm_peek_event(const struct cm_channel *channel)
{
	struct cm_event *event = TAILQ_FIRST(&channel->events);
	return event ? &event->response : NULL;
}

/* cm_consume_event removes that event, now that the program has read it. */
void cm_consume_event(struct cm_channel *channel)
{
	struct cm_event *event = TAILQ_FIRST(&channel->events);
	event->id->events_reported++;
	if (event->group)
		event->group->events_reported++;
	if (event->request)
		event->id->backlog++;
	dequeue(channel, event);
	free(event);
}

/* cm_migrate moves an id and its unread events to another channel. */
void cm_migrate(struct cm_id *id, struct cm_channel *to)
{
	struct cm_channel *from = id->channel;
	struct cm_event *event;
	while (from != to && (event = first_event(id, NULL))) {
		dequeue(from, event);
		TAILQ_INSERT_TAIL(&to->events, event, link);
		if (event->request) {
			LIST_REMOVE(event->request, in_channel);
			LIST_INSERT_HEAD(&to->ids, event->request, in_channel);
			event->request->channel = to;
		}
	}
	LIST_REMOVE(id, in_channel);
	LIST_INSERT_HEAD(&to->ids, id, in_channel);
	id->channel = to;
	update_readiness(to);
}

int cm_channel_open(struct file *file, unsigned minor)
{
	(void)minor;
	struct cm_channel *channel = allocate(sizeof(*channel));
	channel->file = file;
	TAILQ_INIT(&channel->events);
	file->private = channel;
	return 0;
}

/* This is how the peers of a program that has died learn of it. */
void cm_channel_release(struct file *file)
{
	struct cm_channel *channel = file->private;
	while (!TAILQ_EMPTY(&channel->events)) {
		struct cm_event *event = TAILQ_FIRST(&channel->events);
		TAILQ_REMOVE(&channel->events, event, link);
		free(event);
	}
	while (!LIST_EMPTY(&channel->ids))
		cm_destroy(LIST_FIRST(&channel->ids));
	free(channel);
}
