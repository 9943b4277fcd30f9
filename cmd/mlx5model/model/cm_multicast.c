/* Joining a group only yields its address. A queue pair receives once it is attached to that. */
#include <string.h>

#include "cm.h"

enum { MULTICAST_QP = 0xffffff, FIRST_MULTICAST_LID = 0xc000, MULTICAST_LIDS = 0x1000, ROCE_HOPS = 64 };

static int roce_group(const union cm_address *group, struct ib_uverbs_ah_attr *vector)
{
	enum { KERNEL_ENOTSUPP = 524 }; /* which Linux lets out here */
	if (cm_is_wildcard(group))
		return -EINVAL;
	if (group->family != AF_INET)
		return -KERNEL_ENOTSUPP;
	cm_gid(NULL, group, vector->grh.dgid);
	vector->grh.hop_limit = ROCE_HOPS;
	return 0;
}

/* RFC 4391 maps an IP group to a GID. The UDP port space has a signature of its own in it. */
static int infiniband_group(const struct cm_id *id, const union cm_address *group, struct ib_uverbs_ah_attr *vector)
{
	if (cm_is_wildcard(group) || group->family == AF_IB)
		return -EINVAL; /* this subnet manager assigns no groups */
	uint8_t *gid = vector->grh.dgid;
	uint8_t family = group->family == AF_INET ? 0x40 : 0x60;
	uint8_t signature = id->port_space == RDMA_PS_UDP ? 0x01 : 0x1b;
	memcpy(gid, (uint8_t[]){0xff, 0x12, family, signature, DEFAULT_PKEY >> 8, DEFAULT_PKEY & 0xff}, 6);
	if (group->family == AF_INET) {
		memcpy(gid + 12, &group->v4.sin_addr, 4);
		gid[12] &= 0x0f;
	} else {
		memcpy(gid + 6, group->v6.sin6_addr.s6_addr + 6, 10);
	}
	vector->dlid = FIRST_MULTICAST_LID + (gid[14] << 8 | gid[15]) % MULTICAST_LIDS;
	return 0;
}

int cm_join(struct cm_id *id, const union cm_address *address, uint64_t user_handle, uint32_t *handle)
{
	static uint32_t last_handle;

	if (id->transport != CM_UD || (id->state != ID_BOUND && id->state != ID_ADDRESS_RESOLVED))
		return -EINVAL;
	struct ib_uverbs_ah_attr vector = {.is_global = 1, .port_num = PORT, .grh.sgid_index = cm_source_slot(id)};
	int err = link_is_roce ? roce_group(address, &vector) : infiniband_group(id, address, &vector);
	if (err)
		return err;

	struct cm_group *group = allocate(sizeof(*group));
	group->id = id;
	group->handle = ++last_handle;
	LIST_INSERT_HEAD(&id->groups, group, link);
	cm_report_join(group, (struct rdma_ucm_event_resp){
		.uid = user_handle,
		.id = group->handle,
		.event = CM_MULTICAST_JOIN,
		.param.ud = {.qp_num = MULTICAST_QP, .qkey = cm_qkey(id), .ah_attr = vector},
	});
	*handle = group->handle;
	return 0;
}
