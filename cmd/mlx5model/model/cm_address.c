/*
 * Ports, addresses and routes.
 *
 * Each device has an IPv4 address in one /24, and on RoCE a link-local IPv6 address. Any other
 * address in those two subnets belongs to a host that does not answer. A multicast group is
 * reached from a device that the id is bound to. There is no other route.
 */
#include <endian.h>
#include <string.h>

#include "cm.h"

enum {
	PORTS = 1 << 16,
	FIRST_FREE_PORT = 32768, /* Linux's default ip_local_port_range */
	LAST_FREE_PORT = 60999,
	MAX_BACKLOG = 1024,
	ROCE_LIFETIME = 16, /* of a packet, as the exponent of 4.096 µs */
	ROCE_HOPS = 64,
	INFINIBAND_LIFETIME = 18, /* OpenSM's default */
	INFINIBAND_RATE = 16, /* 100 Gb/s */
};

/* The ids that are bound to each port, in all port spaces. */
static LIST_HEAD(, cm_id) owners[PORTS];

size_t cm_address_size(sa_family_t family)
{
	switch (family) {
	case AF_INET:
		return sizeof(struct sockaddr_in);
	case AF_INET6:
		return sizeof(struct sockaddr_in6);
	case AF_IB:
		return sizeof(struct cm_ib_address);
	}
	return 0;
}

/* The port lies at the same place in both IP families. */
uint16_t cm_port(const union cm_address *address)
{
	if (address->family == AF_IB)
		return be64toh(address->ib.service & address->ib.service_mask);
	return ntohs(address->v4.sin_port);
}

static void set_port(union cm_address *address, uint16_t port)
{
	if (address->family != AF_IB) {
		address->v4.sin_port = htons(port);
		return;
	}
	address->ib.service = (address->ib.service & address->ib.service_mask) | htobe64(port);
	address->ib.service_mask = UINT64_MAX;
}

/* cm_service returns InfiniBand's service ID for a port, in network order. */
uint64_t cm_service(const struct cm_id *id, const union cm_address *address)
{
	return htobe64((uint64_t)id->port_space << 16 | cm_port(address));
}

static bool is_link_local(const union cm_address *address)
{
	return address->family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

static bool is_group(const union cm_address *address)
{
	if (address->family == AF_INET)
		return IN_MULTICAST(ntohl(address->v4.sin_addr.s_addr));
	return address->family == AF_INET6 && IN6_IS_ADDR_MULTICAST(&address->v6.sin6_addr);
}

static bool is_on_link(const union cm_address *address)
{
	if (address->family == AF_INET)
		return ntohl(address->v4.sin_addr.s_addr) >> 8 == ntohl(devices[0].address.s_addr) >> 8;
	return link_is_roce && is_link_local(address) && address->v6.sin6_scope_id == loopback_index;
}

/* Linux takes a loopback address as it takes the wildcard. */
bool cm_is_wildcard(const union cm_address *address)
{
	static const uint8_t zero[16];
	uint32_t v4 = ntohl(address->v4.sin_addr.s_addr);
	switch (address->family) {
	case AF_INET:
		return v4 == INADDR_ANY || (v4 >> 24 == IN_LOOPBACKNET && !is_on_link(address));
	case AF_INET6:
		return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr) || IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
	}
	return !memcmp(address->ib.gid, zero, sizeof(zero));
}

static bool same_host(const union cm_address *a, const union cm_address *b)
{
	if (a->family != b->family)
		return false;
	if (a->family == AF_INET)
		return a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr;
	return IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

static struct device *device_at(const union cm_address *address)
{
	if (!is_on_link(address))
		return NULL;
	if (address->family == AF_INET)
		return device_by_address(address->v4.sin_addr);
	return device_by_gid(address->v6.sin6_addr.s6_addr);
}

/* cm_gid gives the GID for an address of a device. On RoCE it is the address, and device may be NULL. */
void cm_gid(const struct device *device, const union cm_address *address, uint8_t gid[16])
{
	memset(gid, 0, 16);
	if (!link_is_roce) {
		if (device)
			memcpy(gid, device->gids[0].gid, 16);
	} else if (address->family == AF_INET) {
		memset(gid + 10, 0xff, 2);
		memcpy(gid + 12, &address->v4.sin_addr, 4);
	} else if (address->family == AF_INET6) {
		memcpy(gid, &address->v6.sin6_addr, 16);
	}
}

/* Ports */

/* port_conflict says why an id cannot have a port, or returns 0. */
static int port_conflict(const struct cm_id *id, uint16_t port, bool reuse)
{
	const struct cm_id *other;
	LIST_FOREACH(other, &owners[port], on_port) {
		if (other == id || other->port_space != id->port_space || (reuse && other->reuse_address))
			continue;
		if (id->one_family && other->one_family && id->source.family != other->source.family)
			continue;
		if (cm_is_wildcard(&id->source) || cm_is_wildcard(&other->source))
			return -EADDRNOTAVAIL;
		if (same_host(&id->source, &other->source))
			return -EADDRINUSE;
	}
	return 0;
}

/* free_port returns 0 if there is none. */
static uint16_t free_port(void)
{
	static uint16_t last = FIRST_FREE_PORT;
	for (int tried = FIRST_FREE_PORT; tried <= LAST_FREE_PORT; tried++) {
		last = last == LAST_FREE_PORT ? FIRST_FREE_PORT : last + 1;
		if (LIST_EMPTY(&owners[last]))
			return last;
	}
	return 0;
}

static int take_port(struct cm_id *id)
{
	uint16_t port = cm_port(&id->source);
	if (port) {
		int err = port_conflict(id, port, id->reuse_address);
		if (err)
			return err;
	} else {
		port = free_port();
		if (!port)
			return -EADDRNOTAVAIL;
	}
	set_port(&id->source, port);
	LIST_INSERT_HEAD(&owners[port], id, on_port);
	id->owns_port = true;
	return 0;
}

/* IPoIB's port space exists on InfiniBand alone. */
static bool port_space_exists(const struct cm_id *id)
{
	return !link_is_roce || id->port_space != RDMA_PS_IPOIB;
}

int cm_bind(struct cm_id *id, const union cm_address *address)
{
	if (id->state != ID_IDLE || (is_link_local(address) && !address->v6.sin6_scope_id))
		return -EINVAL;
	struct device *device = NULL;
	if (!cm_is_wildcard(address)) {
		if (address->family == AF_IB)
			return -EAFNOSUPPORT;
		device = device_at(address);
		if (!device)
			return is_link_local(address) ? -ENODEV : -EADDRNOTAVAIL;
		if (!port_space_exists(id))
			return -EINVAL;
	}
	if (!id->one_family_is_set)
		id->one_family = address->family == AF_INET;
	id->source = *address;
	id->destination.family = address->family;
	int err = take_port(id);
	if (err)
		return err;
	id->device = device;
	id->state = ID_BOUND;
	return 0;
}

void cm_unbind(struct cm_id *id)
{
	if (id->owns_port)
		LIST_REMOVE(id, on_port);
}

/* Listening */

int cm_listen(struct cm_id *id, uint32_t backlog)
{
	id->backlog = backlog == 0 || backlog > MAX_BACKLOG ? MAX_BACKLOG : backlog;
	if (id->state != ID_BOUND) {
		int err = cm_bind(id, &(union cm_address){.v4.sin_family = AF_INET});
		if (err)
			return err;
	}
	/* A port can be shared only until one of its owners listens. */
	if (id->reuse_address) {
		int err = port_conflict(id, cm_port(&id->source), false);
		if (err)
			return err;
		id->reuse_address = false;
	}
	id->state = ID_LISTENING;
	return 0;
}

bool cm_is_listening(uint16_t port)
{
	const struct cm_id *id;
	LIST_FOREACH(id, &owners[port], on_port) {
		if (id->state == ID_LISTENING)
			return true;
	}
	return false;
}

static bool listens_at(const struct cm_id *listener, const union cm_address *address)
{
	if (cm_is_wildcard(address))
		return false; /* Linux takes no request for a loopback address from a link */
	if (cm_is_wildcard(&listener->source))
		return !listener->one_family || listener->source.family == address->family;
	return same_host(&listener->source, address);
}

/* cm_listener finds the listener for a request. Without one, port_is_served tells if another address has one. */
struct cm_id *cm_listener(uint16_t port_space, const struct device *device, const union cm_address *address, bool *port_is_served)
{
	struct cm_id *id;
	*port_is_served = false;
	LIST_FOREACH(id, &owners[cm_port(address)], on_port) {
		if (id->state != ID_LISTENING || id->port_space != port_space || (id->device && id->device != device))
			continue;
		*port_is_served = true;
		if (listens_at(id, address))
			return id;
	}
	return NULL;
}

/* Resolving */

static void set_host(union cm_address *address, union cm_address host)
{
	set_port(&host, cm_port(address));
	*address = host;
}

static void neighbour_is_silent(struct timer *timer)
{
	struct cm_id *id = CONTAINER(timer, struct cm_id, timer);
	id->state = ID_BOUND;
	cm_notify(id, CM_ADDR_ERROR, -ETIMEDOUT);
}

static int bind_for(struct cm_id *id, const union cm_address *source, const union cm_address *destination)
{
	union cm_address wildcard = {.v6.sin6_family = destination->family};
	return cm_bind(id, source->family ? source : &wildcard);
}

int cm_resolve_address(struct cm_id *id, const union cm_address *source, const union cm_address *destination, uint32_t timeout_ms)
{
	if (destination->family == AF_IB)
		return -EAFNOSUPPORT;
	if (id->state != ID_BOUND) {
		int err = bind_for(id, source, destination);
		if (err)
			return err;
	}
	if (id->source.family != destination->family)
		return -EINVAL;
	bool is_own = cm_is_wildcard(destination) || (id->device && is_group(destination));
	if (!is_own && !is_on_link(destination))
		return -ENETUNREACH;
	id->destination = *destination;

	if (is_own)
		id->remote_device = id->device ? id->device : &devices[0];
	else
		id->remote_device = device_at(destination);
	if (!id->remote_device || id->remote_device->is_down || (id->device && id->device->is_down)) {
		id->state = ID_RESOLVING;
		timer_start(&id->timer, timeout_ms * MILLISECOND, neighbour_is_silent);
		return 0;
	}
	if (!port_space_exists(id)) {
		cm_notify(id, CM_ADDR_ERROR, -EINVAL);
		return 0;
	}
	/* Every destination is an address of this host, so the route to it starts there too. */
	if (!id->device) {
		id->device = id->remote_device;
		set_host(&id->source, *destination);
	}
	id->state = ID_ADDRESS_RESOLVED;
	cm_notify(id, CM_ADDR_RESOLVED, 0);
	return 0;
}

int cm_set_path(struct cm_id *id, const struct cm_path *path)
{
	if (id->state != ID_ADDRESS_RESOLVED)
		return -EINVAL;
	if (link_is_roce && cm_is_wildcard(&id->destination))
		return -ENODEV; /* no RoCE device is on the loopback interface */
	id->path = *path;
	id->has_path = true;
	id->state = ID_ROUTE_RESOLVED;
	cm_notify(id, CM_ROUTE_RESOLVED, 0);
	return 0;
}

/* On RoCE the kernel makes the path up. On InfiniBand the subnet manager gives it. */
int cm_resolve_route(struct cm_id *id, uint32_t timeout_ms)
{
	if (!timeout_ms || id->state != ID_ADDRESS_RESOLVED)
		return -EINVAL;
	struct cm_path path = {
		.service = cm_service(id, &id->destination),
		.destination_lid = htons(id->remote_device->lid),
		.source_lid = htons(id->device->lid),
		.reversible = 0x80,
		.pkey = htons(DEFAULT_PKEY),
		.mtu = PATH_EXACTLY | id->device->active_mtu,
		.rate = PATH_EXACTLY | INFINIBAND_RATE,
		.lifetime = PATH_EXACTLY | INFINIBAND_LIFETIME,
	};
	cm_gid(id->device, &id->source, path.source_gid);
	cm_gid(id->remote_device, &id->destination, path.destination_gid);
	if (link_is_roce) {
		uint32_t flow = (cm_port(&id->source) * 31 + cm_port(&id->destination)) & 0xfffff;
		bool timeout_chosen = id->ack_timeout_is_set && id->ack_timeout;
		path.flow_and_hops = htonl(flow << 8 | ROCE_HOPS);
		path.traffic_class = id->type_of_service;
		path.rate = PATH_EXACTLY; /* the port's own */
		path.lifetime = PATH_EXACTLY | (timeout_chosen ? id->ack_timeout - 1 : ROCE_LIFETIME);
	}
	return cm_set_path(id, &path);
}
