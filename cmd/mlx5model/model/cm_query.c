/* What a program can ask about an id: its addresses, its path, and the attributes for its queue pair. */
#include <endian.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <string.h>
#include <sys/param.h>

#include "cm.h"

enum {
	ACK_DELAY = 16, /* a ConnectX's local_ca_ack_delay */
	UDP_QKEY = 0x01234567,
	IPOIB_QKEY = 0x0b1b, /* of OpenSM's broadcast group */
};

/* These are as in enum ibv_qp_state and enum ibv_qp_attr_mask. */
enum { TO_INIT = 1, TO_RTR = 2, TO_RTS = 3, TO_ERROR = 6 };

enum {
	HAS_STATE = 1 << 0,
	HAS_ACCESS = 1 << 3,
	HAS_PKEY_INDEX = 1 << 4,
	HAS_PORT = 1 << 5,
	HAS_QKEY = 1 << 6,
	HAS_ADDRESS = 1 << 7,
	HAS_MTU = 1 << 8,
	HAS_TIMEOUT = 1 << 9,
	HAS_RETRY_COUNT = 1 << 10,
	HAS_RNR_RETRY = 1 << 11,
	HAS_RECEIVE_PSN = 1 << 12,
	HAS_INITIATOR_DEPTH = 1 << 13,
	HAS_RNR_TIMER = 1 << 15,
	HAS_SEND_PSN = 1 << 16,
	HAS_RESPONDER_RESOURCES = 1 << 17,
	HAS_REMOTE_QP = 1 << 20,
};

static void describe_device(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
	if (!id->device)
		return;
	response->node_guid = htobe64(id->device->guid);
	response->ibdev_index = id->device->index;
	response->port_num = PORT;
	response->pkey = htons(DEFAULT_PKEY);
}

void cm_query_address(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
	describe_device(id, response);
	response->src_size = cm_address_size(id->source.family);
	response->dst_size = cm_address_size(id->destination.family);
	memcpy(&response->src_addr, &id->source, response->src_size);
	memcpy(&response->dst_addr, &id->destination, response->dst_size);
}

static uint16_t put_as_gid(const struct cm_id *id, const struct device *device, const union cm_address *address, void *to)
{
	struct cm_ib_address ib = address->ib;
	if (address->family != AF_IB) {
		ib = (struct cm_ib_address){.family = AF_IB, .service = cm_service(id, address)};
		if (id->device) {
			ib.pkey = htons(DEFAULT_PKEY);
			cm_gid(device, address, ib.gid);
		}
	}
	memcpy(to, &ib, sizeof(ib));
	return sizeof(ib);
}

void cm_query_gids(const struct cm_id *id, struct rdma_ucm_query_addr_resp *response)
{
	describe_device(id, response);
	response->src_size = put_as_gid(id, id->device, &id->source, &response->src_addr);
	response->dst_size = put_as_gid(id, id->remote_device, &id->destination, &response->dst_addr);
}

/* This is the older query, which gives all at once. */
void cm_query_route(const struct cm_id *id, struct rdma_ucm_query_route_resp *response)
{
	response->src_addr = id->source.v6;
	response->dst_addr = id->destination.v6;
	if (!id->device)
		return;
	response->node_guid = htobe64(id->device->guid);
	response->ibdev_index = id->device->index;
	response->port_num = PORT;
	response->num_paths = id->has_path;

	const struct cm_path *path = &id->path;
	response->ib_route[0] = (struct ib_user_path_rec){
		.dlid = path->destination_lid,
		.slid = path->source_lid,
		.flow_label = htonl(ntohl(path->flow_and_hops) >> 8),
		.hop_limit = ntohl(path->flow_and_hops),
		.reversible = path->reversible >> 7,
		.pkey = htons(DEFAULT_PKEY),
		.traffic_class = path->traffic_class,
		.sl = ntohs(path->service_level),
		.mtu_selector = path->mtu >> 6,
		.mtu = path->mtu & PATH_VALUE,
		.rate_selector = path->rate >> 6,
		.rate = path->rate & PATH_VALUE,
		.packet_life_time_selector = path->lifetime >> 6,
		.packet_life_time = path->lifetime & PATH_VALUE,
	};
	cm_gid(id->device, &id->source, response->ib_route[0].sgid);
	cm_gid(id->remote_device, &id->destination, response->ib_route[0].dgid);
}

/* cm_source_slot finds the id's own GID in the table. Of a RoCE address's two slots it takes v2. */
uint8_t cm_source_slot(const struct cm_id *id)
{
	uint8_t gid[16];
	cm_gid(id->device, &id->source, gid);
	for (uint8_t slot = 0; slot < GID_TABLE_LENGTH; slot++) {
		const struct gid_entry *entry = &id->device->gids[slot];
		if (entry->valid && entry->type != IB_UVERBS_GID_TYPE_ROCE_V1 && !memcmp(entry->gid, gid, sizeof(gid)))
			return slot;
	}
	return 0;
}

/* A path within an InfiniBand subnet has a hop limit of 0, and no global header. */
struct ib_uverbs_ah_attr cm_address_vector(const struct cm_id *id)
{
	const struct cm_path *path = &id->path;
	uint8_t hops = ntohl(path->flow_and_hops);
	struct ib_uverbs_ah_attr vector = {
		.dlid = ntohs(path->destination_lid),
		.sl = ntohs(path->service_level) & 0xf,
		.static_rate = path->rate & PATH_VALUE,
		.port_num = PORT,
		.is_global = link_is_roce || hops > 0,
	};
	if (vector.is_global) {
		memcpy(vector.grh.dgid, path->destination_gid, sizeof(vector.grh.dgid));
		vector.grh.flow_label = ntohl(path->flow_and_hops) >> 8;
		vector.grh.sgid_index = cm_source_slot(id);
		vector.grh.hop_limit = hops;
		vector.grh.traffic_class = path->traffic_class;
	}
	return vector;
}

/*
 * cm_path_timeout covers a packet's way there and back, and the delay of the acknowledgement.
 * All three are exponents, so the sum is the larger term, doubled if the other is close to it.
 */
uint8_t cm_path_timeout(const struct cm_id *id)
{
	int round_trip = (id->path.lifetime & PATH_VALUE) + 1;
	int larger = MAX(round_trip, ACK_DELAY);
	int smaller = MIN(round_trip, ACK_DELAY);
	return MIN(31, larger - smaller <= 1 ? larger + 1 : larger);
}

uint32_t cm_qkey(const struct cm_id *id)
{
	return id->port_space == RDMA_PS_IPOIB ? IPOIB_QKEY : UDP_QKEY;
}

static void attributes_for_rtr(const struct cm_id *id, struct ib_uverbs_qp_attr *attributes)
{
	attributes->qp_attr_mask = HAS_STATE | HAS_ADDRESS | HAS_MTU | HAS_REMOTE_QP | HAS_RECEIVE_PSN;
	attributes->ah_attr = cm_address_vector(id);
	attributes->path_mtu = id->path.mtu & PATH_VALUE;
	attributes->dest_qp_num = id->terms.remote_qp;
	attributes->rq_psn = id->terms.receive_psn;
	if (id->transport != CM_RC)
		return;
	attributes->qp_attr_mask |= HAS_RESPONDER_RESOURCES | HAS_RNR_TIMER; /* the timer is 0, which is 655 ms */
	attributes->max_dest_rd_atomic = id->terms.responder_resources;
}

static void attributes_for_rts(const struct cm_id *id, struct ib_uverbs_qp_attr *attributes)
{
	attributes->qp_attr_mask = HAS_STATE | HAS_SEND_PSN;
	attributes->sq_psn = id->terms.send_psn;
	if (id->transport != CM_RC)
		return;
	attributes->qp_attr_mask |= HAS_TIMEOUT | HAS_RETRY_COUNT | HAS_RNR_RETRY | HAS_INITIATOR_DEPTH;
	attributes->timeout = id->ack_timeout_is_set ? id->ack_timeout : cm_path_timeout(id);
	attributes->retry_cnt = id->terms.retry_count;
	attributes->rnr_retry = id->terms.rnr_retry_count;
	attributes->max_rd_atomic = id->terms.initiator_depth;
}

static void attributes_for_init(const struct cm_id *id, struct ib_uverbs_qp_attr *attributes)
{
	attributes->qp_attr_mask = HAS_STATE | HAS_PKEY_INDEX | HAS_PORT;
	attributes->port_num = PORT;
	if (id->transport == CM_UD) {
		attributes->qp_attr_mask |= HAS_QKEY;
		attributes->qkey = cm_qkey(id);
		return;
	}
	attributes->qp_attr_mask |= HAS_ACCESS;
	if (id->exchange != EXCHANGE_UNUSED)
		attributes->qp_access_flags = IB_UVERBS_ACCESS_REMOTE_WRITE;
	if (id->terms.responder_resources)
		attributes->qp_access_flags |= IB_UVERBS_ACCESS_REMOTE_READ | IB_UVERBS_ACCESS_REMOTE_ATOMIC;
}

int cm_qp_attributes(const struct cm_id *id, uint32_t qp_state, struct ib_uverbs_qp_attr *attributes)
{
	if (qp_state > TO_ERROR)
		return -EINVAL;
	attributes->qp_state = qp_state;

	/* Until there is a peer, and always on UD, Linux answers for INIT whatever was asked. */
	if (id->transport == CM_UD || id->exchange == EXCHANGE_UNUSED) {
		attributes_for_init(id, attributes);
		return 0;
	}
	if (id->exchange < REQUEST_SENT || id->exchange > CONNECTED)
		return -EINVAL;
	bool knows_peer = id->exchange != REQUEST_SENT;
	if (qp_state == TO_INIT)
		attributes_for_init(id, attributes);
	else if (qp_state == TO_RTR && knows_peer)
		attributes_for_rtr(id, attributes);
	else if (qp_state == TO_RTS && knows_peer)
		attributes_for_rts(id, attributes);
	else
		return -EINVAL;
	return 0;
}
