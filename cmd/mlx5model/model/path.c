/* Addresses: what the kernel checks in one, and which device a packet that is sent to one reaches. */
#include "verbs.h"

enum { LOWEST_RATE = 2, HIGHEST_RATE = 24 };

struct ah {
	struct object object;
	struct object *pd;
};

bool gid_is_ipv4(const uint8_t gid[16])
{
	static const uint8_t prefix[12] = { [10] = 0xff, 0xff };

	return memcmp(gid, prefix, sizeof(prefix)) == 0;
}

bool gid_is_multicast(const uint8_t gid[16])
{
	return gid[0] == 0xff || (gid_is_ipv4(gid) && gid[12] >> 4 == 0xe);
}

static bool gid_is_link_local(const uint8_t gid[16])
{
	return gid[0] == 0xfe && gid[1] == 0x80;
}

int path_check(const struct device *device, const struct ib_uverbs_qp_dest *path)
{
	if (path->port_num != PORT || (link_is_roce && !path->is_global))
		return -EINVAL;
	if (path->is_global && path->sgid_index >= GID_TABLE_LENGTH)
		return -EINVAL;
	if (path->is_global && !device->gids[path->sgid_index].valid)
		return -ENODATA;
	if (path->static_rate && (path->static_rate < LOWEST_RATE || path->static_rate > HIGHEST_RATE))
		return -EINVAL;
	return 0;
}

/* path_resolve finds the peer's MAC on RoCE. It fails as an unanswered ARP does, but without the wait. */
int path_resolve(const struct device *device, const struct ib_uverbs_qp_dest *path, uint8_t mac[6])
{
	static const uint8_t unspecified[16];

	if (!link_is_roce || gid_is_multicast(path->dgid))
		return 0;

	const struct gid_entry *source = &device->gids[path->sgid_index];
	const struct device *peer = device_by_gid(path->dgid);

	if (memcmp(path->dgid, unspecified, sizeof(unspecified)) == 0)
		return -EINVAL;
	if (gid_is_ipv4(source->gid) != gid_is_ipv4(path->dgid))
		return -EINVAL;
	if (peer) {
		memcpy(mac, peer->mac, sizeof(peer->mac));
		return 0;
	}
	/* On RoCE v1 the kernel takes the MAC from a link-local GID, and asks nobody. */
	return source->type == IB_UVERBS_GID_TYPE_ROCE_V1 && gid_is_link_local(path->dgid) ? 0 : -ETIMEDOUT;
}

/* path_follow returns NULL if the packet is lost. */
struct device *path_follow(const struct device *device, const struct ib_uverbs_qp_dest *path)
{
	if (link_is_roce)
		return device_by_gid(path->dgid);

	struct device *peer = device_by_lid(path->dlid);

	return !path->is_global || device_by_gid(path->dgid) == peer ? peer : NULL;
}

static void ah_destroy(struct object *object)
{
	((struct ah *)object)->pd->users--;
}

/* libmlx5 makes this command only on RoCE, and only to learn the MAC. */
int create_ah(struct command *command)
{
	const struct ib_uverbs_create_ah *in = command->in;
	struct ib_uverbs_create_ah_resp *out = command->out;
	struct mlx5_ib_create_ah_resp *driver_out = command->driver_out;
	const struct device *device = command->context->device;
	struct object *pd = object_find(command->context, KIND_PD, in->pd_handle);
	struct ib_uverbs_qp_dest path = {
		.sgid_index = in->attr.grh.sgid_index,
		.static_rate = in->attr.static_rate,
		.is_global = in->attr.is_global,
		.port_num = in->attr.port_num,
	};

	if (!pd)
		return -EINVAL;
	memcpy(path.dgid, in->attr.grh.dgid, sizeof(path.dgid));

	int err = path_check(device, &path) ?: path_resolve(device, &path, driver_out->dmac);

	if (err)
		return err;

	struct ah *ah = object_create(command->context, KIND_AH, sizeof(*ah), ah_destroy);

	ah->pd = pd;
	pd->users++;
	out->ah_handle = ah->object.handle;
	driver_out->response_length = offsetof(typeof(*driver_out), reserved);
	return 0;
}

int destroy_ah(struct command *command)
{
	const struct ib_uverbs_destroy_ah *in = command->in;

	return object_destroy(command->context, KIND_AH, in->ah_handle, NULL);
}
