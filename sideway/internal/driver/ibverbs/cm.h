/* The connection manager's wrappers, with the conventions of verbs.h. */
#ifndef SIDEWAY_CM_H
#define SIDEWAY_CM_H

#include <netinet/in.h>

#include "cm_abi.h"
#include "verbs.h"

extern struct sw_cm_table sw_cm;

/* An address of either family; sockaddr_in6 is the longer. */
typedef struct sockaddr_in6 sw_cm_address;

/* The device, port and addresses of an id. The name is empty until an address has tied the id to a device. */
struct sw_cm_route {
	char name[64];
	uint64_t guid;
	uint8_t port;
	sw_cm_address local;
	sw_cm_address remote;
};

/* A copy of an event, which stays valid when its id is destroyed. */
struct sw_cm_event {
	uintptr_t token;	       /* the id's, or for a request the listener's */
	struct sw_rdma_cm_id *request; /* the new id */
	uintptr_t group;	       /* the token of a multicast group */
	uint32_t type;
	int status;
	int cannot_open; /* the kernel found the device, and librdmacm could not open it */
	struct sw_cm_route route;
	struct sw_rdma_conn_param conn; /* for a datagram id, only the length and qp_num */
	struct sw_ibv_ah_attr address;
	uint32_t qkey;
	struct sw_ibv_ece ece;
	uint8_t data[256];
};

void sw_cm_correct_sort(void *handle);
struct sw_rdma_event_channel *sw_cm_create_channel(void);
void sw_cm_destroy_channel(struct sw_rdma_event_channel *channel);
int sw_cm_next_event(struct sw_rdma_event_channel *channel, struct sw_cm_event *copy);
struct sw_rdma_cm_id *sw_cm_create_id(struct sw_rdma_event_channel *channel, uintptr_t token, unsigned space);
int sw_cm_destroy_id(struct sw_rdma_cm_id *id);
int sw_cm_set_option(struct sw_rdma_cm_id *id, int option, int value);
int sw_cm_set_ece(struct sw_rdma_cm_id *id, struct sw_ibv_ece ece);
int sw_cm_query_qp_ece(struct sw_ibv_qp *qp, struct sw_ibv_ece *ece);
int sw_cm_set_qp_ece(struct sw_ibv_qp *qp, struct sw_ibv_ece ece);
int sw_cm_bind(struct sw_rdma_cm_id *id, sw_cm_address address, struct sw_cm_route *route);
int sw_cm_listen(struct sw_rdma_cm_id *id);
int sw_cm_resolve_addr(struct sw_rdma_cm_id *id, sw_cm_address dest, int timeout_ms);
int sw_cm_resolve_route(struct sw_rdma_cm_id *id, int timeout_ms);
int sw_cm_qp_attr(struct sw_rdma_cm_id *id, struct sw_ibv_qp_attr *attr);
int sw_cm_connect(struct sw_rdma_cm_id *id, struct sw_rdma_conn_param param, const uint8_t *data);
int sw_cm_establish(struct sw_rdma_cm_id *id);
int sw_cm_accept(struct sw_rdma_cm_id *id, struct sw_rdma_conn_param param, const uint8_t *data);
int sw_cm_reject(struct sw_rdma_cm_id *id, const uint8_t *data, uint8_t length);
int sw_cm_notify(struct sw_rdma_cm_id *id);
int sw_cm_disconnect(struct sw_rdma_cm_id *id);
int sw_cm_join(struct sw_rdma_cm_id *id, sw_cm_address group, int send_only, uintptr_t token);
int sw_cm_leave(struct sw_rdma_cm_id *id, sw_cm_address group);

#endif
