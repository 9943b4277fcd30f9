/*
 * Faults that a test can give a device's cable: lost packets, and a port that is down. What a
 * device sends to itself does not cross its cable.
 */
#include <stdlib.h>

#include "verbs.h"

/* cable_carries reports whether all of so many packets arrive. */
bool cable_carries(struct device *from, struct device *to, uint64_t packets)
{
	if (from == to)
		return true;
	if (from->is_down || to->is_down)
		return false;
	for (; from->loss > 0 && packets > 0; packets--) {
		if (drand48() < from->loss) {
			from->dropped++;
			return false;
		}
	}
	return true;
}

void cable_set_down(struct device *device, bool down)
{
	struct ib_uverbs_async_event_desc event = { .element = PORT, .event_type = down ? EVENT_PORT_ERROR : EVENT_PORT_ACTIVE };
	struct context *context;

	if (device->is_down == down)
		return;
	device->is_down = down;
	sysfs_show_port_state(device);
	LIST_FOREACH(context, &device->contexts, link) {
		if (context->events)
			file_push(context->events, &event, sizeof(event));
	}
}
