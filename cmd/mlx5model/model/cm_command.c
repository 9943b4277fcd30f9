/* The commands that a program writes to /dev/infiniband/rdma_cm. */
#include <string.h>
#include <sys/param.h>

#include "cm.h"

union arguments {
	struct rdma_ucm_create_id create;
	struct rdma_ucm_destroy_id destroy;
	struct rdma_ucm_bind_ip bind_ip;
	struct rdma_ucm_bind bind;
	struct rdma_ucm_resolve_ip resolve_ip;
	struct rdma_ucm_resolve_addr resolve_address;
	struct rdma_ucm_resolve_route resolve_route;
	struct rdma_ucm_query query;
	struct rdma_ucm_connect connect;
	struct rdma_ucm_listen listen;
	struct rdma_ucm_accept accept;
	struct rdma_ucm_reject reject;
	struct rdma_ucm_disconnect disconnect;
	struct rdma_ucm_init_qp_attr qp_attributes;
	struct rdma_ucm_get_event get_event;
	struct rdma_ucm_set_option option;
	struct rdma_ucm_notify notify;
	struct rdma_ucm_join_ip_mcast join_ip;
	struct rdma_ucm_join_mcast join;
	struct rdma_ucm_migrate_id migrate;
};

struct command {
	struct call *call;
	struct cm_channel *channel;
	struct cm_id *id; /* the one that it names, if it is about an id of this channel */
	size_t room; /* for the response */
	union arguments in;
};

static int respond(struct command *c, uint64_t address, const void *response, size_t size)
{
	return process_write(c->call->process, address, response, MIN(size, c->room));
}

/* address_of takes an address that a command holds in so many bytes. */
static union cm_address address_of(const void *bytes, size_t size)
{
	union cm_address address = {0};
	memcpy(&address, bytes, MIN(size, sizeof(address)));
	return address;
}

static bool is_whole(const struct __kernel_sockaddr_storage *address, size_t size)
{
	return size && size == cm_address_size(address->ss_family);
}

static bool is_ip(const struct sockaddr_in6 *address)
{
	return address->sin6_family == AF_INET || address->sin6_family == AF_INET6;
}

static int create_id(struct command *c)
{
	const struct rdma_ucm_create_id *in = &c->in.create;
	enum cm_transport transport;
	switch (in->ps) {
	case RDMA_PS_TCP:
		transport = CM_RC;
		break;
	case RDMA_PS_UDP:
	case RDMA_PS_IPOIB:
		transport = CM_UD;
		break;
	case RDMA_PS_IB:
		transport = in->qp_type;
		break;
	default:
		return -EINVAL;
	}
	struct cm_id *id = cm_create(c->channel, in->ps, transport);
	if (!id)
		return -ENOMEM;
	id->user_handle = in->uid;
	return respond(c, in->response, &id->name.handle, sizeof(id->name.handle));
}

static int destroy_id(struct command *c)
{
	uint32_t reported = c->id->events_reported;
	cm_destroy(c->id);
	return respond(c, c->in.destroy.response, &reported, sizeof(reported));
}

static int bind_ip(struct command *c)
{
	const struct rdma_ucm_bind_ip *in = &c->in.bind_ip;
	if (!is_ip(&in->addr))
		return -EINVAL;
	union cm_address address = address_of(&in->addr, sizeof(in->addr));
	return cm_bind(c->id, &address);
}

static int bind_address(struct command *c)
{
	const struct rdma_ucm_bind *in = &c->in.bind;
	if (in->reserved || !is_whole(&in->addr, in->addr_size))
		return -EINVAL;
	union cm_address address = address_of(&in->addr, in->addr_size);
	return cm_bind(c->id, &address);
}

static int resolve_ip(struct command *c)
{
	const struct rdma_ucm_resolve_ip *in = &c->in.resolve_ip;
	if ((in->src_addr.sin6_family && !is_ip(&in->src_addr)) || !is_ip(&in->dst_addr))
		return -EINVAL;
	union cm_address source = address_of(&in->src_addr, sizeof(in->src_addr));
	union cm_address destination = address_of(&in->dst_addr, sizeof(in->dst_addr));
	return cm_resolve_address(c->id, &source, &destination, in->timeout_ms);
}

static int resolve_address(struct command *c)
{
	const struct rdma_ucm_resolve_addr *in = &c->in.resolve_address;
	if (in->reserved || (in->src_size && !is_whole(&in->src_addr, in->src_size)) || !is_whole(&in->dst_addr, in->dst_size))
		return -EINVAL;
	union cm_address source = address_of(&in->src_addr, in->src_size);
	union cm_address destination = address_of(&in->dst_addr, in->dst_size);
	return cm_resolve_address(c->id, &source, &destination, in->timeout_ms);
}

static int resolve_route(struct command *c)
{
	return cm_resolve_route(c->id, c->in.resolve_route.timeout_ms);
}

static int query_route(struct command *c)
{
	struct rdma_ucm_query_route_resp route = {0};
	cm_query_route(c->id, &route);
	return respond(c, c->in.query.response, &route, sizeof(route));
}

static int query_path(struct command *c)
{
	struct {
		uint32_t count;
		uint32_t reserved;
		struct ib_path_rec_data path;
	} paths = {.count = c->id->has_path, .path.flags = PATH_FLAGS};
	memcpy(paths.path.path_rec, &c->id->path, sizeof(paths.path.path_rec));
	return respond(c, c->in.query.response, &paths, sizeof(paths));
}

static int query(struct command *c)
{
	struct rdma_ucm_query_addr_resp addresses = {0};
	switch (c->in.query.option) {
	case RDMA_USER_CM_QUERY_ADDR:
		cm_query_address(c->id, &addresses);
		break;
	case RDMA_USER_CM_QUERY_GID:
		cm_query_gids(c->id, &addresses);
		break;
	case RDMA_USER_CM_QUERY_PATH:
		return query_path(c);
	default:
		return -ENOSYS;
	}
	return respond(c, c->in.query.response, &addresses, sizeof(addresses));
}

static int connect_id(struct command *c)
{
	const struct rdma_ucm_connect *in = &c->in.connect;
	return in->conn_param.valid ? cm_connect(c->id, &in->conn_param, in->ece) : -EINVAL;
}

static int listen_id(struct command *c)
{
	return cm_listen(c->id, c->in.listen.backlog);
}

/* A dialer accepts the reply with no parameters. */
static int accept_id(struct command *c)
{
	const struct rdma_ucm_accept *in = &c->in.accept;
	if (!in->conn_param.valid)
		return cm_accept(c->id, NULL, in->ece);
	int err = cm_accept(c->id, &in->conn_param, in->ece);
	if (!err)
		c->id->user_handle = in->uid;
	return err;
}

static int reject_id(struct command *c)
{
	const struct rdma_ucm_reject *in = &c->in.reject;
	return cm_reject(c->id, in->reason, in->private_data, in->private_data_len);
}

static int disconnect_id(struct command *c)
{
	return cm_disconnect(c->id);
}

static int qp_attributes(struct command *c)
{
	struct ib_uverbs_qp_attr attributes = {0};
	int err = cm_qp_attributes(c->id, c->in.qp_attributes.qp_state, &attributes);
	if (err)
		return err;
	return respond(c, c->in.qp_attributes.response, &attributes, sizeof(attributes));
}

static int get_event(struct command *c)
{
	const struct rdma_ucm_event_resp *event = cm_peek_event(c->channel);
	if (!event)
		return -EAGAIN;
	int err = respond(c, c->in.get_event.response, event, sizeof(*event));
	if (!err)
		cm_consume_event(c->channel);
	return err;
}

static int read_option(struct command *c, void *value, size_t size)
{
	if (c->in.option.optlen != size)
		return -EINVAL;
	return process_read(c->call->process, c->in.option.optval, value, size);
}

static int set_reuse_address(struct command *c)
{
	int on;
	int err = read_option(c, &on, sizeof(on));
	if (err)
		return err;
	if (c->id->state != ID_IDLE && (!on || c->id->state == ID_LISTENING))
		return -EINVAL;
	c->id->reuse_address = on;
	return 0;
}

static int set_one_family(struct command *c)
{
	int on;
	int err = read_option(c, &on, sizeof(on));
	if (err)
		return err;
	if (c->id->state != ID_IDLE && c->id->state != ID_BOUND)
		return -EINVAL;
	c->id->one_family = on;
	c->id->one_family_is_set = true;
	return 0;
}

static int set_ack_timeout(struct command *c)
{
	if (c->id->transport != CM_RC)
		return -EINVAL;
	int err = read_option(c, &c->id->ack_timeout, sizeof(c->id->ack_timeout));
	if (!err)
		c->id->ack_timeout_is_set = true;
	return err;
}

/* set_path takes the first primary path in a list. */
static int set_path(struct command *c)
{
	const struct rdma_ucm_set_option *in = &c->in.option;
	struct ib_path_rec_data entry;
	if (in->optlen % sizeof(entry))
		return -EINVAL;
	for (size_t at = 0; at < in->optlen; at += sizeof(entry)) {
		int err = process_read(c->call->process, in->optval + at, &entry, sizeof(entry));
		if (err)
			return err;
		if (entry.flags == PATH_FLAGS) {
			struct cm_path path;
			memcpy(&path, entry.path_rec, sizeof(path));
			return cm_set_path(c->id, &path);
		}
	}
	return -EINVAL;
}

static int set_option(struct command *c)
{
	const struct rdma_ucm_set_option *in = &c->in.option;
	if (in->level == RDMA_OPTION_IB && in->optname == RDMA_OPTION_IB_PATH)
		return set_path(c);
	if (in->level != RDMA_OPTION_ID)
		return -ENOSYS;
	switch (in->optname) {
	case RDMA_OPTION_ID_TOS:
		return read_option(c, &c->id->type_of_service, sizeof(c->id->type_of_service));
	case RDMA_OPTION_ID_REUSEADDR:
		return set_reuse_address(c);
	case RDMA_OPTION_ID_AFONLY:
		return set_one_family(c);
	case RDMA_OPTION_ID_ACK_TIMEOUT:
		return set_ack_timeout(c);
	}
	return -ENOSYS;
}

/* The one other event that Linux takes is a migration, which needs an alternate path. */
static int notify(struct command *c)
{
	enum { COMMUNICATION_ESTABLISHED = 4 }; /* as in enum ibv_event_type */
	return c->in.notify.event == COMMUNICATION_ESTABLISHED ? cm_data_arrived(c->id) : -EINVAL;
}

static int join(struct command *c, union cm_address group, uint64_t user_handle, uint64_t response)
{
	uint32_t handle;
	int err = cm_join(c->id, &group, user_handle, &handle);
	if (err)
		return err;
	return respond(c, response, &handle, sizeof(handle));
}

static int join_ip(struct command *c)
{
	const struct rdma_ucm_join_ip_mcast *in = &c->in.join_ip;
	if (!is_ip(&in->addr))
		return -EINVAL;
	return join(c, address_of(&in->addr, sizeof(in->addr)), in->uid, in->response);
}

/* A member that only sends differs in that librdmacm does not attach its queue pair. */
static int join_address(struct command *c)
{
	const struct rdma_ucm_join_mcast *in = &c->in.join;
	if (!is_whole(&in->addr, in->addr_size) || in->join_flags >= RDMA_MC_JOIN_FLAG_RESERVED)
		return -EINVAL;
	return join(c, address_of(&in->addr, in->addr_size), in->uid, in->response);
}

static int leave_group(struct command *c)
{
	struct cm_id *id;
	struct cm_group *group;
	LIST_FOREACH(id, &c->channel->ids, in_channel) {
		LIST_FOREACH(group, &id->groups, link) {
			if (group->handle != c->in.destroy.id)
				continue;
			uint32_t reported = group->events_reported;
			cm_leave(group);
			return respond(c, c->in.destroy.response, &reported, sizeof(reported));
		}
	}
	return -ENOENT;
}

/* migrate moves an id and its unread events from the channel that the command names to this one. */
static int migrate(struct command *c)
{
	struct file *file;
	int err = call_file(c->call, c->in.migrate.fd, &file);
	if (err)
		return err;
	if (file->ops != &cm_ops)
		return -EINVAL;
	struct cm_id *id;
	err = cm_find_in_channel(file->private, c->in.migrate.id, &id);
	if (err)
		return err;

	cm_migrate(id, c->channel);
	return respond(c, c->in.migrate.response, &id->events_reported, sizeof(id->events_reported));
}

enum subject { CHANNEL, ANY_ID, ID_ON_DEVICE };

#define ABOUT(subject, arguments_name) subject, offsetof(union arguments, arguments_name.id)

static const struct {
	int (*run)(struct command *);
	enum subject subject;
	size_t handle_offset;
} commands[] = {
	[RDMA_USER_CM_CMD_CREATE_ID] = {create_id, CHANNEL, 0},
	[RDMA_USER_CM_CMD_DESTROY_ID] = {destroy_id, ABOUT(ANY_ID, destroy)},
	[RDMA_USER_CM_CMD_BIND_IP] = {bind_ip, ABOUT(ANY_ID, bind_ip)},
	[RDMA_USER_CM_CMD_RESOLVE_IP] = {resolve_ip, ABOUT(ANY_ID, resolve_ip)},
	[RDMA_USER_CM_CMD_RESOLVE_ROUTE] = {resolve_route, ABOUT(ID_ON_DEVICE, resolve_route)},
	[RDMA_USER_CM_CMD_QUERY_ROUTE] = {query_route, ABOUT(ANY_ID, query)},
	[RDMA_USER_CM_CMD_CONNECT] = {connect_id, ABOUT(ID_ON_DEVICE, connect)},
	[RDMA_USER_CM_CMD_LISTEN] = {listen_id, ABOUT(ANY_ID, listen)},
	[RDMA_USER_CM_CMD_ACCEPT] = {accept_id, ABOUT(ID_ON_DEVICE, accept)},
	[RDMA_USER_CM_CMD_REJECT] = {reject_id, ABOUT(ID_ON_DEVICE, reject)},
	[RDMA_USER_CM_CMD_DISCONNECT] = {disconnect_id, ABOUT(ID_ON_DEVICE, disconnect)},
	[RDMA_USER_CM_CMD_INIT_QP_ATTR] = {qp_attributes, ABOUT(ID_ON_DEVICE, qp_attributes)},
	[RDMA_USER_CM_CMD_GET_EVENT] = {get_event, CHANNEL, 0},
	[RDMA_USER_CM_CMD_SET_OPTION] = {set_option, ABOUT(ANY_ID, option)},
	[RDMA_USER_CM_CMD_NOTIFY] = {notify, ABOUT(ANY_ID, notify)},
	[RDMA_USER_CM_CMD_JOIN_IP_MCAST] = {join_ip, ABOUT(ID_ON_DEVICE, join_ip)},
	[RDMA_USER_CM_CMD_LEAVE_MCAST] = {leave_group, CHANNEL, 0},
	[RDMA_USER_CM_CMD_MIGRATE_ID] = {migrate, CHANNEL, 0},
	[RDMA_USER_CM_CMD_QUERY] = {query, ABOUT(ANY_ID, query)},
	[RDMA_USER_CM_CMD_BIND] = {bind_address, ABOUT(ANY_ID, bind)},
	[RDMA_USER_CM_CMD_RESOLVE_ADDR] = {resolve_address, ABOUT(ANY_ID, resolve_address)},
	[RDMA_USER_CM_CMD_JOIN_MCAST] = {join_address, ABOUT(ID_ON_DEVICE, join)},
};

static int channel_write(struct call *call, struct file *file, const void *data, size_t length)
{
	struct rdma_ucm_cmd_hdr header;
	if (length < sizeof(header))
		return -EINVAL;
	memcpy(&header, data, sizeof(header));
	if (header.cmd >= COUNT(commands) || sizeof(header) + header.in > length)
		return -EINVAL;
	if (!commands[header.cmd].run)
		return -ENOSYS; /* Linux has no GET_OPTION either */

	struct command c = {.call = call, .channel = file->private, .room = header.out};
	memset(&c.in, 0, sizeof(c.in)); /* an older library sends no ECE */
	memcpy(&c.in, (const char *)data + sizeof(header), MIN(header.in, sizeof(c.in)));

	enum subject subject = commands[header.cmd].subject;
	if (subject != CHANNEL) {
		uint32_t handle;
		memcpy(&handle, (const char *)&c.in + commands[header.cmd].handle_offset, sizeof(handle));
		int err = cm_find_in_channel(c.channel, handle, &c.id);
		if (err)
			return err;
		if (subject == ID_ON_DEVICE && !c.id->device)
			return -EINVAL;
	}
	return commands[header.cmd].run(&c);
}

const struct file_ops cm_ops = {.open = cm_channel_open, .write = channel_write, .release = cm_channel_release};
