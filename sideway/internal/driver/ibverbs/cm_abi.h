/* The part of the librdmacm ABI that we use, by the rules of abi.h. */
#ifndef SIDEWAY_CM_ABI_H
#define SIDEWAY_CM_ABI_H

#include <sys/socket.h>

#include "abi.h"

enum {
	SW_RDMA_CM_EVENT_ADDR_RESOLVED = 0,
	SW_RDMA_CM_EVENT_ADDR_ERROR = 1,
	SW_RDMA_CM_EVENT_ROUTE_ERROR = 3,
	SW_RDMA_CM_EVENT_CONNECT_REQUEST = 4,
	SW_RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
	SW_RDMA_CM_EVENT_MULTICAST_JOIN = 12,
	SW_RDMA_CM_EVENT_MULTICAST_ERROR = 13,

	SW_RDMA_PS_UDP = 0x111,

	SW_RDMA_OPTION_ID = 0,
	SW_RDMA_OPTION_ID_TOS = 0,
	SW_RDMA_OPTION_ID_ACK_TIMEOUT = 3,

	SW_RDMA_CM_JOIN_MC_ATTR_ADDRESS = 1 << 0,
	SW_RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS = 1 << 1,
	SW_RDMA_MC_JOIN_FLAG_FULLMEMBER = 0,
	SW_RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER = 1,
};

struct sw_ibv_ece {
	uint32_t vendor_id;
	uint32_t options;
	uint32_t comp_mask;
};

struct sw_rdma_event_channel {
	int fd;
};

struct sw_rdma_addr {
	struct sockaddr_storage src_storage;
	struct sockaddr_storage dst_storage;
	uint64_t _gids[5];
};

struct sw_rdma_route {
	struct sw_rdma_addr addr;
	uint64_t _paths[2];
};

struct sw_rdma_cm_id {
	struct sw_ibv_context *verbs;
	struct sw_rdma_event_channel *channel;
	uintptr_t context;
	uint64_t _qp;
	struct sw_rdma_route route;
	uint32_t ps;
	uint8_t port_num;
	/* more */
};

struct sw_rdma_conn_param {
	uintptr_t private_data;
	uint8_t private_data_len;
	uint8_t responder_resources;
	uint8_t initiator_depth;
	uint8_t flow_control;
	uint8_t retry_count;
	uint8_t rnr_retry_count;
	uint8_t srq;
	uint32_t qp_num;
};

struct sw_rdma_ud_param {
	uintptr_t private_data;
	uint8_t private_data_len;
	struct sw_ibv_ah_attr ah_attr;
	uint32_t qp_num;
	uint32_t qkey;
};

struct sw_rdma_cm_event {
	struct sw_rdma_cm_id *id;
	struct sw_rdma_cm_id *listen_id;
	uint32_t event;
	int status;
	union {
		struct sw_rdma_conn_param conn;
		struct sw_rdma_ud_param ud;
	} param;
};

struct sw_rdma_cm_join_mc_attr_ex {
	uint32_t comp_mask;
	uint32_t join_flags;
	struct sockaddr *addr;
};

struct sw_cm_table {
	struct sw_rdma_event_channel *(*rdma_create_event_channel)(void);
	void (*rdma_destroy_event_channel)(struct sw_rdma_event_channel *);
	int (*rdma_get_cm_event)(struct sw_rdma_event_channel *, struct sw_rdma_cm_event **);
	int (*rdma_ack_cm_event)(struct sw_rdma_cm_event *);
	int (*rdma_create_id)(struct sw_rdma_event_channel *, struct sw_rdma_cm_id **, void *, unsigned);
	int (*rdma_destroy_id)(struct sw_rdma_cm_id *);
	int (*rdma_set_option)(struct sw_rdma_cm_id *, int, int, void *, size_t);
	int (*rdma_bind_addr)(struct sw_rdma_cm_id *, struct sockaddr *);
	int (*rdma_listen)(struct sw_rdma_cm_id *, int);
	int (*rdma_resolve_addr)(struct sw_rdma_cm_id *, struct sockaddr *, struct sockaddr *, int);
	int (*rdma_resolve_route)(struct sw_rdma_cm_id *, int);
	int (*rdma_init_qp_attr)(struct sw_rdma_cm_id *, struct sw_ibv_qp_attr *, int *);
	int (*rdma_connect)(struct sw_rdma_cm_id *, struct sw_rdma_conn_param *);
	int (*rdma_establish)(struct sw_rdma_cm_id *);
	int (*rdma_accept)(struct sw_rdma_cm_id *, struct sw_rdma_conn_param *);
	int (*rdma_reject)(struct sw_rdma_cm_id *, const void *, uint8_t);
	int (*rdma_notify)(struct sw_rdma_cm_id *, unsigned);
	int (*rdma_disconnect)(struct sw_rdma_cm_id *);
	int (*rdma_join_multicast_ex)(struct sw_rdma_cm_id *, struct sw_rdma_cm_join_mc_attr_ex *, void *);
	int (*rdma_leave_multicast)(struct sw_rdma_cm_id *, struct sockaddr *);
	int (*rdma_set_local_ece)(struct sw_rdma_cm_id *, struct sw_ibv_ece *);
	int (*rdma_get_remote_ece)(struct sw_rdma_cm_id *, struct sw_ibv_ece *);
	/* These two are libibverbs', and serve only the connection manager. */
	int (*ibv_query_ece)(struct sw_ibv_qp *, struct sw_ibv_ece *);
	int (*ibv_set_ece)(struct sw_ibv_qp *, struct sw_ibv_ece *);
};

#endif
