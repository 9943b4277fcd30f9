//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

#include <signal.h>
#include <string.h>

#include "cm.h"

struct sw_cm_table sw_cm;

struct sw_rdma_event_channel *sw_cm_create_channel(void)
{
	return sw_cm.rdma_create_event_channel();
}

void sw_cm_destroy_channel(struct sw_rdma_event_channel *channel)
{
	sw_cm.rdma_destroy_event_channel(channel);
}

static void copy_route(struct sw_rdma_cm_id *id, struct sw_cm_route *route)
{
	memcpy(&route->local, &id->route.addr.src_storage, sizeof(route->local));
	memcpy(&route->remote, &id->route.addr.dst_storage, sizeof(route->remote));
	if (id->verbs) {
		memcpy(route->name, id->verbs->device->name, sizeof(route->name));
		route->guid = sw_get_device_guid(id->verbs->device);
		route->port = id->port_num;
	}
}

static void copy_params(struct sw_rdma_cm_event *event, struct sw_cm_event *copy)
{
	if (event->id->ps == SW_RDMA_PS_UDP) {
		copy->conn.private_data = event->param.ud.private_data;
		copy->conn.private_data_len = event->param.ud.private_data_len;
		copy->conn.qp_num = event->param.ud.qp_num;
		copy->address = event->param.ud.ah_attr;
		copy->qkey = event->param.ud.qkey;
	} else {
		copy->conn = event->param.conn;
	}
	if (event->event == SW_RDMA_CM_EVENT_MULTICAST_JOIN || event->event == SW_RDMA_CM_EVENT_MULTICAST_ERROR) {
		copy->group = copy->conn.private_data; /* here the token that the join was given */
		copy->conn.private_data_len = 0;
	}
	if (copy->conn.private_data_len)
		memcpy(copy->data, (const void *)copy->conn.private_data, copy->conn.private_data_len);
}

/*
 * Reads one event, copies all that Go needs of it, and acknowledges it. The event's id cannot be
 * destroyed before the acknowledgement, and may be at any time after it.
 */
int sw_cm_next_event(struct sw_rdma_event_channel *channel, struct sw_cm_event *copy)
{
	struct sw_rdma_cm_event *event;
	int status = STATUS(sw_cm.rdma_get_cm_event(channel, &event));

	if (status)
		return status;
	*copy = (struct sw_cm_event){.token = event->id->context, .type = event->event, .status = event->status};
	copy_params(event, copy);
	switch (event->event) {
	case SW_RDMA_CM_EVENT_CONNECT_REQUEST:
		copy->request = event->id; /* which has inherited its listener's token */
		copy_route(event->id, &copy->route);
		/* fall through */
	case SW_RDMA_CM_EVENT_CONNECT_RESPONSE:
		if (sw_cm.rdma_get_remote_ece && event->id->ps != SW_RDMA_PS_UDP)
			sw_cm.rdma_get_remote_ece(event->id, &copy->ece);
		break;
	case SW_RDMA_CM_EVENT_ADDR_RESOLVED:
		copy_route(event->id, &copy->route);
		break;
	case SW_RDMA_CM_EVENT_ADDR_ERROR:
	case SW_RDMA_CM_EVENT_ROUTE_ERROR:
		/* This is how the library reports a failure of its own; the kernel's are -errno. */
		if (copy->status == -1 && errno) {
			copy->status = -errno;
			copy->cannot_open = errno == ENODEV && event->event == SW_RDMA_CM_EVENT_ADDR_ERROR;
		}
		break;
	}
	sw_cm.rdma_ack_cm_event(event);
	return 0;
}

struct sw_rdma_cm_id *sw_cm_create_id(struct sw_rdma_event_channel *channel, uintptr_t token, unsigned space)
{
	struct sw_rdma_cm_id *id;

	return sw_cm.rdma_create_id(channel, &id, (void *)token, space) ? NULL : id;
}

int sw_cm_destroy_id(struct sw_rdma_cm_id *id)
{
	return STATUS(sw_cm.rdma_destroy_id(id));
}

int sw_cm_set_option(struct sw_rdma_cm_id *id, int option, int value)
{
	uint8_t byte = value;

	if (option == SW_RDMA_OPTION_ID_TOS || option == SW_RDMA_OPTION_ID_ACK_TIMEOUT)
		return STATUS(sw_cm.rdma_set_option(id, SW_RDMA_OPTION_ID, option, &byte, sizeof(byte)));
	return STATUS(sw_cm.rdma_set_option(id, SW_RDMA_OPTION_ID, option, &value, sizeof(value)));
}

int sw_cm_set_ece(struct sw_rdma_cm_id *id, struct sw_ibv_ece ece)
{
	return sw_cm.rdma_set_local_ece ? STATUS(sw_cm.rdma_set_local_ece(id, &ece)) : EOPNOTSUPP;
}

int sw_cm_query_qp_ece(struct sw_ibv_qp *qp, struct sw_ibv_ece *ece)
{
	return sw_cm.ibv_query_ece ? STATUS(sw_cm.ibv_query_ece(qp, ece)) : EOPNOTSUPP;
}

int sw_cm_set_qp_ece(struct sw_ibv_qp *qp, struct sw_ibv_ece ece)
{
	return sw_cm.ibv_set_ece ? STATUS(sw_cm.ibv_set_ece(qp, &ece)) : EOPNOTSUPP;
}

/* The route has a local address if the kernel has bound the id, even if the library failed after that. */
int sw_cm_bind(struct sw_rdma_cm_id *id, sw_cm_address address, struct sw_cm_route *route)
{
	int status = STATUS(sw_cm.rdma_bind_addr(id, (struct sockaddr *)&address));

	copy_route(id, route);
	return status;
}

/* The kernel's backlog counts only unread events, and 0 takes its largest. */
int sw_cm_listen(struct sw_rdma_cm_id *id)
{
	return STATUS(sw_cm.rdma_listen(id, 0));
}

int sw_cm_resolve_addr(struct sw_rdma_cm_id *id, sw_cm_address dest, int timeout_ms)
{
	return STATUS(sw_cm.rdma_resolve_addr(id, NULL, (struct sockaddr *)&dest, timeout_ms));
}

int sw_cm_resolve_route(struct sw_rdma_cm_id *id, int timeout_ms)
{
	return STATUS(sw_cm.rdma_resolve_route(id, timeout_ms));
}

int sw_cm_qp_attr(struct sw_rdma_cm_id *id, struct sw_ibv_qp_attr *attr)
{
	int mask;

	return STATUS(sw_cm.rdma_init_qp_attr(id, attr, &mask));
}

/*
 * Soft-iWARP opens the TCP connection within this call. A signal, such as the one by which Go
 * preempts, would make it drop the half-made connection and start again, and a Soft-iWARP
 * listener may stop for good when it meets such a connection. So the call runs with signals blocked.
 */
int sw_cm_connect(struct sw_rdma_cm_id *id, struct sw_rdma_conn_param param, const uint8_t *data)
{
	sigset_t all, before;
	int status;

	param.private_data = (uintptr_t)data;
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &before);
	status = STATUS(sw_cm.rdma_connect(id, &param));
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return status;
}

int sw_cm_establish(struct sw_rdma_cm_id *id)
{
	return STATUS(sw_cm.rdma_establish(id));
}

int sw_cm_accept(struct sw_rdma_cm_id *id, struct sw_rdma_conn_param param, const uint8_t *data)
{
	param.private_data = (uintptr_t)data;
	return STATUS(sw_cm.rdma_accept(id, &param));
}

int sw_cm_reject(struct sw_rdma_cm_id *id, const uint8_t *data, uint8_t length)
{
	return STATUS(sw_cm.rdma_reject(id, data, length));
}

int sw_cm_notify(struct sw_rdma_cm_id *id)
{
	return STATUS(sw_cm.rdma_notify(id, SW_IBV_EVENT_COMM_EST));
}

int sw_cm_disconnect(struct sw_rdma_cm_id *id)
{
	return STATUS(sw_cm.rdma_disconnect(id));
}

int sw_cm_join(struct sw_rdma_cm_id *id, sw_cm_address group, int send_only, uintptr_t token)
{
	struct sw_rdma_cm_join_mc_attr_ex attr = {
		.comp_mask = SW_RDMA_CM_JOIN_MC_ATTR_ADDRESS | SW_RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = send_only ? SW_RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER : SW_RDMA_MC_JOIN_FLAG_FULLMEMBER,
		.addr = (struct sockaddr *)&group,
	};

	return STATUS(sw_cm.rdma_join_multicast_ex(id, &attr, (void *)token));
}

int sw_cm_leave(struct sw_rdma_cm_id *id, sw_cm_address group)
{
	return STATUS(sw_cm.rdma_leave_multicast(id, (struct sockaddr *)&group));
}
