/* The NICs, their addresses, and what they say about themselves. They pose as ConnectX-6 Dx. */
#include <arpa/inet.h>
#include <net/if.h>
#include <stdio.h>

#include "verbs.h"

enum { FIRST_ADDRESS = 0x7f050001 /* 127.5.0.1 */, CLOCK_KHZ = 1000000 };

struct device devices[MAX_DEVICES];
unsigned device_count;
bool link_is_roce;
unsigned loopback_index;

static void set_gid(struct gid_entry *entry, uint8_t type, uint64_t prefix, uint64_t interface)
{
	uint64_t halves[2] = { htobe64(prefix), htobe64(interface) };

	entry->valid = true;
	entry->type = type;
	memcpy(entry->gid, halves, sizeof(halves));
}

static void device_init(struct device *device, unsigned index)
{
	const uint64_t link_local = 0xfe80ull << 48;
	const uint8_t mac[] = { 0x02, 0x00, 0x5e, 0x05, 0x00, index + 1 };

	device->index = index;
	snprintf(device->name, sizeof(device->name), "mlx5_%u", index);
	memcpy(device->mac, mac, sizeof(mac));
	device->guid = 0x02005e0300050001 + index;
	device->address.s_addr = htonl(FIRST_ADDRESS + index);
	if (!link_is_roce) {
		device->lid = index + 1;
		device->active_mtu = MTU_4096;
		set_gid(&device->gids[0], IB_UVERBS_GID_TYPE_IB, link_local, device->guid);
		return;
	}

	uint64_t from_mac = 0x00005efffe050001 + index;
	uint64_t from_ipv4 = 0xffffull << 32 | (FIRST_ADDRESS + index);

	device->active_mtu = MTU_1024;
	set_gid(&device->gids[0], IB_UVERBS_GID_TYPE_ROCE_V1, link_local, from_mac);
	set_gid(&device->gids[1], IB_UVERBS_GID_TYPE_ROCE_V2, link_local, from_mac);
	set_gid(&device->gids[2], IB_UVERBS_GID_TYPE_ROCE_V1, 0, from_ipv4);
	set_gid(&device->gids[3], IB_UVERBS_GID_TYPE_ROCE_V2, 0, from_ipv4);
}

void devices_init(unsigned count, bool roce)
{
	if (count < 1 || count > MAX_DEVICES)
		die("a fabric has from 1 to %d devices", MAX_DEVICES);
	device_count = count;
	link_is_roce = roce;
	loopback_index = if_nametoindex("lo");
	for (unsigned i = 0; i < count; i++)
		device_init(&devices[i], i);
}

struct device *device_by_address(struct in_addr address)
{
	uint32_t index = ntohl(address.s_addr) - FIRST_ADDRESS;

	return index < device_count ? &devices[index] : NULL;
}

struct device *device_by_gid(const uint8_t gid[16])
{
	for (struct device *device = devices; device < devices + device_count; device++)
		for (struct gid_entry *entry = device->gids; entry->valid; entry++)
			if (memcmp(entry->gid, gid, sizeof(entry->gid)) == 0)
				return device;
	return NULL;
}

struct device *device_by_lid(uint16_t lid)
{
	return !link_is_roce && lid >= 1 && lid <= device_count ? &devices[lid - 1] : NULL;
}

static void describe_paging(struct ib_uverbs_odp_caps *caps)
{
	enum { SUPPORTED = 1, IMPLICIT = 2 };
	enum { SEND = 1, RECEIVE = 2, WRITE = 4, READ = 8, ATOMIC = 16, SRQ_RECEIVE = 32 };

	caps->general_caps = SUPPORTED | IMPLICIT;
	caps->per_transport_caps.rc_odp_caps = SEND | RECEIVE | WRITE | READ | ATOMIC | SRQ_RECEIVE;
	caps->per_transport_caps.ud_odp_caps = SEND;
}

int query_device(struct command *command)
{
	enum { ATOMIC_HCA = 1 };
	struct ib_uverbs_ex_query_device_resp *out = command->out;
	uint64_t guid = htobe64(command->context->device->guid);

	out->base = (struct ib_uverbs_query_device_resp){
		.fw_ver = 22ull << 32 | 39 << 16 | 1002,
		.node_guid = guid,
		.sys_image_guid = guid,
		.max_mr_size = UINT64_MAX,
		.page_size_cap = ~0xfffull,
		.vendor_id = 0x02c9,
		.vendor_part_id = 0x101d,
		.max_qp = MAX_QPS,
		.max_qp_wr = MAX_RING,
		.device_cap_flags = IB_UVERBS_DEVICE_BAD_PKEY_CNTR | IB_UVERBS_DEVICE_BAD_QKEY_CNTR |
				    IB_UVERBS_DEVICE_CHANGE_PHY_PORT | IB_UVERBS_DEVICE_PORT_ACTIVE_EVENT |
				    IB_UVERBS_DEVICE_SYS_IMAGE_GUID | IB_UVERBS_DEVICE_RC_RNR_NAK_GEN |
				    IB_UVERBS_DEVICE_MEM_WINDOW | IB_UVERBS_DEVICE_MEM_MGT_EXTENSIONS |
				    IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B,
		.max_sge = 30,
		.max_sge_rd = 30,
		.max_cq = 1 << 24,
		.max_cqe = MAX_CQ_ENTRIES - 1,
		.max_mr = 1 << 24,
		.max_pd = 1 << 23,
		.max_qp_rd_atom = MAX_READ_DEPTH,
		.max_res_rd_atom = MAX_READ_DEPTH * MAX_QPS,
		.max_qp_init_rd_atom = MAX_READ_DEPTH,
		.atomic_cap = ATOMIC_HCA,
		.max_mw = 1 << 24,
		.max_mcast_grp = 1 << 21,
		.max_mcast_qp_attach = 240,
		.max_total_mcast_qp_attach = 240 << 21,
		.max_ah = INT32_MAX,
		.max_srq = 1 << 23,
		.max_srq_wr = MAX_RING - 1,
		.max_srq_sge = MAX_RECEIVE_SIZE / SEGMENT_SIZE - 1,
		.max_pkeys = PKEY_TABLE_LENGTH,
		.local_ca_ack_delay = 16,
		.phys_port_cnt = 1,
	};
	out->response_length = MIN(sizeof(*out), command->out_length);
	describe_paging(&out->odp_caps);
	out->timestamp_mask = INT64_MAX;
	out->hca_core_clock = CLOCK_KHZ;
	out->device_cap_flags_ex = out->base.device_cap_flags;
	return 0;
}

int query_port(struct command *command)
{
	enum { DOWN = 1, ACTIVE = 4, POLLING = 2, LINK_UP = 5, WIDTH_4X = 2, SPEED_25_GBPS = 32, INFINIBAND = 1, ETHERNET = 2 };
	const struct ib_uverbs_query_port *in = command->in;
	struct ib_uverbs_query_port_resp *out = command->out;
	const struct device *device = command->context->device;

	if (in->port_num != PORT)
		return -EINVAL;
	*out = (struct ib_uverbs_query_port_resp){
		.port_cap_flags = IB_UVERBS_PCF_CM_SUP,
		.max_msg_sz = MAX_MESSAGE,
		.gid_tbl_len = GID_TABLE_LENGTH,
		.state = device->is_down ? DOWN : ACTIVE,
		.max_mtu = MTU_4096,
		.active_mtu = device->active_mtu,
		.active_width = WIDTH_4X,
		.active_speed = SPEED_25_GBPS,
		.phys_state = device->is_down ? POLLING : LINK_UP,
	};
	if (link_is_roce) {
		out->port_cap_flags |= IB_UVERBS_PCF_IP_BASED_GIDS;
		out->pkey_tbl_len = 1;
		out->link_layer = ETHERNET;
		out->flags = IB_UVERBS_QPF_GRH_REQUIRED;
	} else {
		out->pkey_tbl_len = PKEY_TABLE_LENGTH;
		out->link_layer = INFINIBAND;
		out->lid = device->lid;
		out->sm_lid = 1;
		out->max_vl_num = 3;
		out->subnet_timeout = 18;
	}
	return 0;
}

static struct ib_uverbs_gid_entry describe_gid(const struct device *device, unsigned index)
{
	struct ib_uverbs_gid_entry entry = {
		.gid_index = index,
		.port_num = PORT,
		.gid_type = device->gids[index].type,
		.netdev_ifindex = link_is_roce ? loopback_index : 0,
	};

	memcpy(entry.gid, device->gids[index].gid, sizeof(entry.gid));
	return entry;
}

int query_gid_entry(struct method *method)
{
	const struct device *device = method->context->device;
	uint64_t index = method_in(method, UVERBS_ATTR_QUERY_GID_ENTRY_GID_INDEX);

	if (method_in(method, UVERBS_ATTR_QUERY_GID_ENTRY_PORT) != PORT || index >= GID_TABLE_LENGTH)
		return -EINVAL;
	if (!device->gids[index].valid)
		return -ENODATA;

	struct ib_uverbs_gid_entry entry = describe_gid(device, index);

	return method_out(method, UVERBS_ATTR_QUERY_GID_ENTRY_RESP_ENTRY, &entry, sizeof(entry));
}

int query_gid_table(struct method *method)
{
	const struct device *device = method->context->device;
	struct ib_uverbs_gid_entry entries[GID_TABLE_LENGTH];
	uint64_t count;

	if (method_in(method, UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE) != sizeof(*entries))
		return -EINVAL;
	for (count = 0; device->gids[count].valid; count++)
		entries[count] = describe_gid(device, count);
	return method_out(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, entries, count * sizeof(*entries)) ?:
	       method_out(method, UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, &count, sizeof(count));
}
