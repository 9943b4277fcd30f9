/*
 * The RDMA connection manager, as Linux 6.12 shows it through /dev/infiniband/rdma_cm.
 *
 *   cm_command.c    decodes the program's commands
 *   cm.c            keeps the ids and their queues of events
 *   cm_address.c    binds ports, and resolves addresses and routes
 *   cm_query.c      describes an id, and gives the attributes for its queue pair
 *   cm_connect.c    exchanges InfiniBand's connection messages between ids
 *   cm_multicast.c  joins groups
 *
 * As in Linux, an id has two states. One says how far the program has taken it, and the other
 * where its exchange with the peer stands. The manager never touches a queue pair: that is
 * librdmacm's job, or the program's.
 *
 * It differs from Linux in these ways:
 * - The devices' own subnet lies within 127.0.0.0/8, and is treated as an ordinary one.
 * - An AF_IB address can only be the wildcard, which librdmacm binds to see if the kernel is recent.
 * - Ports below 1024 need no privilege.
 */
#pragma once

#include "kernel.h"

#include <rdma/rdma_user_cm.h> /* after netinet/in.h, whose structures it would otherwise define */

/* Events have the numbers of enum rdma_cm_event_type. */
enum cm_event_type {
	CM_ADDR_RESOLVED = 0,
	CM_ADDR_ERROR = 1,
	CM_ROUTE_RESOLVED = 2,
	CM_ROUTE_ERROR = 3,
	CM_CONNECT_REQUEST = 4,
	CM_CONNECT_RESPONSE = 5,
	CM_UNREACHABLE = 7,
	CM_REJECTED = 8,
	CM_ESTABLISHED = 9,
	CM_DISCONNECTED = 10,
	CM_MULTICAST_JOIN = 12,
	CM_TIMEWAIT_EXIT = 15,
};

enum cm_transport { CM_RC = 2, CM_UC = 3, CM_UD = 4 }; /* as in enum ibv_qp_type */

enum cm_state {
	ID_IDLE,
	ID_BOUND,
	ID_RESOLVING,
	ID_ADDRESS_RESOLVED,
	ID_ROUTE_RESOLVED,
	ID_LISTENING,
	ID_CONNECTING, /* it stays so while it is connected */
	ID_DISCONNECTED,
};

/* These are in the order of a connection's life, and the code compares them. */
enum exchange_state {
	EXCHANGE_UNUSED, /* no message has been sent or received */
	EXCHANGE_OVER,
	REQUEST_SENT,
	REQUEST_RECEIVED,
	REPLY_SENT,
	REPLY_RECEIVED,
	CONNECTED,
	DISCONNECT_SENT,
	DISCONNECT_RECEIVED,
	TIMEWAIT,
};

/* struct sockaddr_ib, which is in no header of the kernel's. */
struct cm_ib_address {
	uint16_t family;
	uint16_t pkey;
	uint32_t flow;
	uint8_t gid[16];
	uint64_t service;
	uint64_t service_mask;
	uint64_t scope;
};

union cm_address {
	sa_family_t family;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
	struct cm_ib_address ib;
};

/* InfiniBand's PathRecord, in network order. The top two bits of the last three say "exactly". */
struct cm_path {
	uint64_t service;
	uint8_t destination_gid[16];
	uint8_t source_gid[16];
	uint16_t destination_lid;
	uint16_t source_lid;
	uint32_t flow_and_hops;
	uint8_t traffic_class;
	uint8_t reversible;
	uint16_t pkey;
	uint16_t service_level;
	uint8_t mtu;
	uint8_t rate;
	uint8_t lifetime;
	uint8_t reserved[7];
};

enum { PATH_EXACTLY = 2 << 6, PATH_VALUE = 0x3f, PATH_FLAGS = IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL };

/* A handle is used again once its id is gone. A serial number is not. Serial number 0 names no id. */
struct cm_name {
	uint32_t handle;
	uint64_t serial;
};

/* What the two sides of a connection have told each other, as this side's queue pair needs it. */
struct cm_terms {
	uint32_t local_qp; /* only a dialer needs to remember it */
	uint32_t remote_qp;
	uint32_t receive_psn;
	uint32_t send_psn;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
};

struct cm_id {
	struct cm_name name;
	struct cm_channel *channel;
	LIST_ENTRY(cm_id) in_channel;
	uint64_t user_handle; /* 0 on a request's id until it is accepted */
	uint32_t events_reported;
	uint16_t port_space;
	enum cm_transport transport;
	enum cm_state state;
	unsigned backlog; /* how many more requests may wait to be read */
	struct timer timer; /* for whichever of resolving, resending and TIMEWAIT is under way */

	uint8_t type_of_service;
	bool reuse_address;
	bool one_family;
	bool one_family_is_set;
	uint8_t ack_timeout;
	bool ack_timeout_is_set;

	union cm_address source;
	union cm_address destination;
	bool owns_port;
	LIST_ENTRY(cm_id) on_port;
	struct device *device; /* NULL while it is bound to no address, or to all */
	struct device *remote_device;
	bool has_path;
	struct cm_path path;

	enum exchange_state exchange;
	struct cm_name peer;
	bool peer_is_listed;
	LIST_ENTRY(cm_id) among_peers;
	struct cm_terms terms;
	struct cm_message *unanswered;
	unsigned resends_left;

	LIST_HEAD(, cm_group) groups;
};

struct cm_group {
	LIST_ENTRY(cm_group) link;
	struct cm_id *id;
	uint32_t handle;
	uint32_t events_reported;
};

/* A channel is one opening of the device node. */
struct cm_channel {
	struct file *file;
	LIST_HEAD(, cm_id) ids;
	TAILQ_HEAD(, cm_event) events;
};

/* cm.c */

struct cm_id *cm_create(struct cm_channel *, uint16_t port_space, enum cm_transport);
struct cm_id *cm_find(struct cm_name);
int cm_find_in_channel(const struct cm_channel *, uint32_t handle, struct cm_id **);
void cm_destroy(struct cm_id *);
void cm_leave(struct cm_group *);
void cm_migrate(struct cm_id *, struct cm_channel *to);
int cm_channel_open(struct file *, unsigned minor);
void cm_channel_release(struct file *);
const struct rdma_ucm_event_resp *cm_peek_event(const struct cm_channel *);
void cm_consume_event(struct cm_channel *);
void cm_notify(struct cm_id *, enum cm_event_type, int status);
void cm_report(struct cm_id *, struct rdma_ucm_event_resp);
void cm_report_request(struct cm_id *listener, struct cm_id *request, struct rdma_ucm_event_resp);
void cm_report_join(struct cm_group *, struct rdma_ucm_event_resp);

/* For tests, as `rdma resource show` would answer. */
unsigned cm_id_count(const struct device *);
bool cm_is_listening(uint16_t port);

/* cm_address.c */

size_t cm_address_size(sa_family_t);
uint16_t cm_port(const union cm_address *);
uint64_t cm_service(const struct cm_id *, const union cm_address *);
bool cm_is_wildcard(const union cm_address *);
void cm_gid(const struct device *, const union cm_address *, uint8_t gid[16]);
int cm_bind(struct cm_id *, const union cm_address *);
void cm_unbind(struct cm_id *);
int cm_listen(struct cm_id *, uint32_t backlog);
struct cm_id *cm_listener(uint16_t port_space, const struct device *, const union cm_address *, bool *port_is_served);
int cm_resolve_address(struct cm_id *, const union cm_address *source, const union cm_address *destination, uint32_t timeout_ms);
int cm_resolve_route(struct cm_id *, uint32_t timeout_ms);
int cm_set_path(struct cm_id *, const struct cm_path *);

/* cm_query.c */

void cm_query_address(const struct cm_id *, struct rdma_ucm_query_addr_resp *);
void cm_query_gids(const struct cm_id *, struct rdma_ucm_query_addr_resp *);
void cm_query_route(const struct cm_id *, struct rdma_ucm_query_route_resp *);
int cm_qp_attributes(const struct cm_id *, uint32_t qp_state, struct ib_uverbs_qp_attr *);
struct ib_uverbs_ah_attr cm_address_vector(const struct cm_id *);
uint8_t cm_source_slot(const struct cm_id *);
uint8_t cm_path_timeout(const struct cm_id *);
uint32_t cm_qkey(const struct cm_id *);

/* cm_connect.c */

int cm_connect(struct cm_id *, const struct rdma_ucm_conn_param *, struct rdma_ucm_ece);
int cm_accept(struct cm_id *, const struct rdma_ucm_conn_param *, struct rdma_ucm_ece);
int cm_reject(struct cm_id *, uint8_t reason, const uint8_t *data, size_t length);
int cm_data_arrived(struct cm_id *);
int cm_disconnect(struct cm_id *);
void cm_hang_up(struct cm_id *);

/* cm_multicast.c */

int cm_join(struct cm_id *, const union cm_address *, uint64_t user_handle, uint32_t *handle);
