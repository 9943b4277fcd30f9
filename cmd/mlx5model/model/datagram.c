/* UD: delivering a datagram, with the header that comes before it, and multicast groups. */
#include <netinet/ip.h>
#include <netinet/ip6.h>
#include <stdlib.h>

#include "verbs.h"

enum {
	HEADER_SIZE = 40, /* a receive keeps this room for the GRH, whether or not one comes */
	TRANSPORT_OVERHEAD = 12 + 8 + 4, /* the base header, the datagram header and the CRC */
	UDP_HEADER_SIZE = 8,
	NEXT_HEADER_INFINIBAND = 0x1b,
	MULTICAST_QP = 0xffffff,
	FIRST_MULTICAST_LID = 0xc000,
	PERMISSIVE_LID = 0xffff,
};

#define USE_OWN_QKEY 0x80000000u

struct datagram {
	struct qp *sender;
	const struct wqe *wqe;
	const struct spans *payload;
	struct ib_uverbs_qp_dest path;
	uint32_t qkey;
};

struct member {
	LIST_ENTRY(member) link;
	struct qp *qp;
	uint8_t group[16];
};

static LIST_HEAD(, member) members;

static struct ib_uverbs_qp_dest decode_path(const struct datagram_segment *segment)
{
	uint32_t route = be32toh(segment->route);
	struct ib_uverbs_qp_dest path = {
		.flow_label = route & 0xfffff,
		.dlid = be16toh(segment->lid),
		.sgid_index = route >> 20,
		.hop_limit = segment->hop_limit,
		.traffic_class = segment->traffic_class,
		.sl = link_is_roce ? segment->rate_and_level >> 1 & 7 : segment->rate_and_level & 0xf,
		.is_global = link_is_roce || route >> 30 & 1,
		.port_num = PORT,
	};

	memcpy(path.dgid, segment->gid, sizeof(path.dgid));
	return path;
}

static uint16_t checksum(const struct iphdr *header)
{
	uint16_t words[sizeof(*header) / 2];
	uint32_t sum = 0;

	memcpy(words, header, sizeof(words));
	for (size_t i = 0; i < COUNT(words); i++)
		sum += words[i];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

/* RoCE v2 over IPv4 leaves its IP header in the last 20 bytes. The others have the form of IPv6. */
static void make_header(const struct datagram *datagram, uint8_t header[HEADER_SIZE])
{
	const struct ib_uverbs_qp_dest *path = &datagram->path;
	const struct gid_entry *source = &device_of(datagram->sender)->gids[path->sgid_index];
	bool over_udp = source->type == IB_UVERBS_GID_TYPE_ROCE_V2;
	size_t length = roundup(datagram->payload->length, 4) + TRANSPORT_OVERHEAD + (over_udp ? UDP_HEADER_SIZE : 0);

	if (datagram->wqe->control->opcode == OP_SEND_IMMEDIATE)
		length += sizeof(datagram->wqe->control->immediate);
	if (over_udp && gid_is_ipv4(source->gid)) {
		struct iphdr ip = {
			.version = 4,
			.ihl = sizeof(ip) / 4,
			.tos = path->traffic_class,
			.tot_len = htobe16(sizeof(ip) + length),
			.frag_off = htobe16(IP_DF),
			.ttl = path->hop_limit,
			.protocol = IPPROTO_UDP,
		};

		memcpy(&ip.saddr, source->gid + 12, sizeof(ip.saddr));
		memcpy(&ip.daddr, path->dgid + 12, sizeof(ip.daddr));
		ip.check = checksum(&ip);
		memcpy(header + HEADER_SIZE - sizeof(ip), &ip, sizeof(ip));
		return;
	}

	struct ip6_hdr ip = { 0 };

	ip.ip6_flow = htobe32(6 << 28 | path->traffic_class << 20 | path->flow_label);
	ip.ip6_plen = htobe16(length);
	ip.ip6_nxt = over_udp ? IPPROTO_UDP : NEXT_HEADER_INFINIBAND;
	ip.ip6_hlim = path->hop_limit;
	memcpy(&ip.ip6_src, source->gid, sizeof(ip.ip6_src));
	memcpy(&ip.ip6_dst, path->dgid, sizeof(ip.ip6_dst));
	memcpy(header, &ip, sizeof(ip));
}

static void deliver(struct qp *qp, const struct datagram *datagram)
{
	struct receive receive;
	struct long_cqe entry = { 0 };

	if (!qp || qp->type != IB_UVERBS_QPT_UD || qp->state < RTR || qp->state == ERR)
		return;
	if (qp->attributes.qkey != datagram->qkey || qp->attributes.pkey_index)
		return;
	sysfs_count_traffic(device_of(datagram->sender), device_of(qp), 1, datagram->payload->length);
	if (!receive_take(qp, &receive)) {
		sysfs_count(device_of(qp), OUT_OF_BUFFER, 1);
		return;
	}

	enum syndrome syndrome = receive_fill(qp, &receive, HEADER_SIZE, datagram->payload, &entry);

	if (!syndrome && datagram->path.is_global) {
		uint8_t header[HEADER_SIZE] = { 0 };
		struct spans spans;

		make_header(datagram, header);
		spans_clear(&spans);
		spans_add_bytes(&spans, header, sizeof(header));
		syndrome = receive_fill(qp, &receive, 0, &spans, &entry);
	}
	if (syndrome) {
		receive_fail(qp, &receive, syndrome);
		return;
	}
	entry.cqe.source_lid = htobe16(device_of(datagram->sender)->lid);
	entry.cqe.source = htobe32(datagram->path.is_global << 28 | datagram->path.sl << 24 | datagram->sender->number);
	receive_complete(qp, &receive, datagram->wqe, HEADER_SIZE + datagram->payload->length, &entry);
}

/* A send succeeds even if no QP receives the datagram. */
enum syndrome send_datagram(struct qp *sender, const struct wqe *wqe, const struct spans *payload)
{
	struct datagram datagram = { sender, wqe, payload, decode_path(wqe->datagram), be32toh(wqe->datagram->qkey) };
	uint32_t number = be32toh(wqe->datagram->qp_number) & MASK_24;
	struct member *member;

	if (payload->length > mtu_bytes(MTU_4096))
		return LOCAL_LENGTH_ERROR;
	if (path_check(device_of(sender), &datagram.path))
		return LOCAL_OPERATION_ERROR;
	if (payload->length > mtu_bytes(device_of(sender)->active_mtu) || sender->attributes.pkey_index)
		return SUCCESS;
	if (datagram.qkey & USE_OWN_QKEY)
		datagram.qkey = sender->attributes.qkey;

	if (number == MULTICAST_QP) {
		LIST_FOREACH(member, &members, link)
			if (datagram.path.is_global && memcmp(member->group, datagram.path.dgid, sizeof(member->group)) == 0)
				deliver(member->qp, &datagram);
		return SUCCESS;
	}

	struct device *device = path_follow(device_of(sender), &datagram.path);

	if (!device || !cable_carries(device_of(sender), device, 1))
		return SUCCESS;
	if (!link_is_roce || memcmp(device->mac, wqe->datagram->mac, sizeof(device->mac)) == 0)
		deliver(qp_find(device, number), &datagram);
	return SUCCESS;
}

/* find_member takes NULL for any group. */
static struct member *find_member(const struct qp *qp, const uint8_t *group)
{
	struct member *member;

	LIST_FOREACH(member, &members, link)
		if (member->qp == qp && (!group || memcmp(member->group, group, sizeof(member->group)) == 0))
			return member;
	return NULL;
}

static void leave(struct member *member)
{
	member->qp->object.users--;
	LIST_REMOVE(member, link);
	free(member);
}

void qp_detach_groups(struct qp *qp)
{
	while (qp->object.users)
		leave(find_member(qp, NULL));
}

/* A QP cannot be destroyed while it is in a group. */
int attach_mcast(struct command *command)
{
	const struct ib_uverbs_attach_mcast *in = command->in;
	struct qp *qp = object_find(command->context, KIND_QP, in->qp_handle);

	if (!qp || qp->type != IB_UVERBS_QPT_UD || !gid_is_multicast(in->gid))
		return -EINVAL;
	if (!link_is_roce && (in->mlid < FIRST_MULTICAST_LID || in->mlid == PERMISSIVE_LID))
		return -EINVAL;
	if (find_member(qp, in->gid))
		return 0;

	struct member *member = allocate(sizeof(*member));

	member->qp = qp;
	memcpy(member->group, in->gid, sizeof(member->group));
	LIST_INSERT_HEAD(&members, member, link);
	qp->object.users++;
	return 0;
}

int detach_mcast(struct command *command)
{
	const struct ib_uverbs_detach_mcast *in = command->in;
	struct member *member = find_member(object_find(command->context, KIND_QP, in->qp_handle), in->gid);

	if (!member)
		return -EINVAL;
	leave(member);
	return 0;
}
