/* MODIFY_QP, with the checks of the kernel's core and of its mlx5 driver. */
#include "verbs.h"

enum attribute {
	STATE = 1 << 0,
	CURRENT_STATE = 1 << 1,
	ACCESS = 1 << 3,
	PKEY_INDEX = 1 << 4,
	PORT_NUMBER = 1 << 5,
	QKEY = 1 << 6,
	PATH = 1 << 7,
	PATH_MTU = 1 << 8,
	TIMEOUT = 1 << 9,
	RETRY_COUNT = 1 << 10,
	RNR_RETRY = 1 << 11,
	RQ_PSN = 1 << 12,
	READ_DEPTH = 1 << 13,
	ALTERNATE_PATH = 1 << 14,
	RNR_TIMER = 1 << 15,
	SQ_PSN = 1 << 16,
	RESPONDER_DEPTH = 1 << 17,
	MIGRATION_STATE = 1 << 18,
	PEER_QP = 1 << 20,
	STANDARD_ATTRIBUTES = (1 << 21) - 1,
};

enum {
	PLACE = PKEY_INDEX | PORT_NUMBER,
	PEER = PATH | PATH_MTU | PEER_QP | RQ_PSN,
	WHILE_CONNECTED = CURRENT_STATE | ACCESS | ALTERNATE_PATH | MIGRATION_STATE,
};

/* The masks are for RC, UC and UD. mlx5 has no way into SQD, so the edges of that state are left out. */
static const struct edge {
	enum qp_state from, to;
	uint32_t required[3], optional[3];
} edges[] = {
	{ RESET, INIT, .required = { PLACE | ACCESS, PLACE | ACCESS, PLACE | QKEY } },
	{ INIT, INIT, .optional = { PLACE | ACCESS, PLACE | ACCESS, PLACE | QKEY } },
	{ INIT, RTR, .required = { PEER | RESPONDER_DEPTH | RNR_TIMER, PEER, 0 },
	  .optional = { PKEY_INDEX | ACCESS | ALTERNATE_PATH, PKEY_INDEX | ACCESS | ALTERNATE_PATH, PKEY_INDEX | QKEY } },
	{ RTR, RTS, .required = { SQ_PSN | TIMEOUT | RETRY_COUNT | RNR_RETRY | READ_DEPTH, SQ_PSN, SQ_PSN },
	  .optional = { WHILE_CONNECTED | RNR_TIMER, WHILE_CONNECTED, CURRENT_STATE | QKEY } },
	{ RTS, RTS, .optional = { WHILE_CONNECTED | RNR_TIMER, WHILE_CONNECTED, CURRENT_STATE | QKEY } },
	{ SQE, RTS, .optional = { 0, CURRENT_STATE | ACCESS, CURRENT_STATE | QKEY } },
};

static bool is_edge(const struct qp *qp, enum qp_state from, enum qp_state to, uint32_t mask)
{
	unsigned column = qp->type - IB_UVERBS_QPT_RC;

	mask &= ~STATE;
	if (to == RESET || to == ERR)
		return !mask && !(from == RESET && to == ERR);
	if (from != qp->state) /* the firmware refuses a command for another state */
		return false;
	for (const struct edge *edge = edges; edge < edges + COUNT(edges); edge++)
		if (edge->from == from && edge->to == to)
			return (mask & ~edge->optional[column]) == edge->required[column];
	return false;
}

static int check_paths(const struct qp *qp, const struct ib_uverbs_modify_qp *in)
{
	uint8_t mac[6];

	if (in->attr_mask & PATH) {
		int err = path_check(device_of(qp), &in->dest);

		if (!err && qp->type != IB_UVERBS_QPT_UD)
			err = path_resolve(device_of(qp), &in->dest, mac);
		if (err)
			return err;
	}
	if (!(in->attr_mask & ALTERNATE_PATH))
		return 0;
	if (link_is_roce || in->alt_port_num != PORT || in->alt_pkey_index >= PKEY_TABLE_LENGTH)
		return -EINVAL;
	return path_check(device_of(qp), &in->alt_dest);
}

static bool values_fit(const struct ib_uverbs_modify_qp *in)
{
	uint32_t mask = in->attr_mask;

	if (mask & PORT_NUMBER && in->port_num != PORT)
		return false;
	if (mask & PKEY_INDEX && in->pkey_index >= (link_is_roce ? 1 : PKEY_TABLE_LENGTH))
		return false;
	if (mask & PATH_MTU && (in->path_mtu < MTU_256 || in->path_mtu > MTU_4096))
		return false;
	if (mask & READ_DEPTH && in->max_rd_atomic > MAX_READ_DEPTH)
		return false;
	return !(mask & RESPONDER_DEPTH && in->max_dest_rd_atomic > MAX_READ_DEPTH);
}

/* A value that is too wide for its field loses its high bits. */
static void store(struct ib_uverbs_modify_qp *set, const struct ib_uverbs_modify_qp *in)
{
#define STORE(attribute, field, bits) \
	if (in->attr_mask & attribute) \
		set->field = in->field & ((1ull << bits) - 1)

	STORE(ACCESS, qp_access_flags, 32);
	STORE(PKEY_INDEX, pkey_index, 16);
	STORE(PORT_NUMBER, port_num, 8);
	STORE(QKEY, qkey, 32);
	STORE(PATH_MTU, path_mtu, 3);
	STORE(TIMEOUT, timeout, 5);
	STORE(RETRY_COUNT, retry_cnt, 3);
	STORE(RNR_RETRY, rnr_retry, 3);
	STORE(RQ_PSN, rq_psn, 24);
	STORE(READ_DEPTH, max_rd_atomic, 8);
	STORE(RNR_TIMER, min_rnr_timer, 5);
	STORE(SQ_PSN, sq_psn, 24);
	STORE(RESPONDER_DEPTH, max_dest_rd_atomic, 8);
	STORE(MIGRATION_STATE, path_mig_state, 2);
	STORE(PEER_QP, dest_qp_num, 24);
	STORE(ALTERNATE_PATH, alt_pkey_index, 16);
	STORE(ALTERNATE_PATH, alt_port_num, 8);
	STORE(ALTERNATE_PATH, alt_timeout, 5);
#undef STORE
	if (in->attr_mask & PATH)
		set->dest = in->dest;
	if (in->attr_mask & ALTERNATE_PATH)
		set->alt_dest = in->alt_dest;
}

int modify_qp(struct command *command)
{
	const struct ib_uverbs_modify_qp *in = command->in;
	const struct mlx5_ib_modify_qp *driver_in = command->driver_in;
	struct ib_uverbs_ex_modify_qp_resp *out = command->out;
	struct mlx5_ib_modify_qp_resp *driver_out = command->driver_out;
	struct qp *qp = object_find(command->context, KIND_QP, in->qp_handle);

	if (!qp)
		return -EINVAL;
	if (in->attr_mask & ~STANDARD_ATTRIBUTES)
		return -EOPNOTSUPP;

	enum qp_state from = in->attr_mask & CURRENT_STATE ? in->cur_qp_state : qp->kernel_state;
	enum qp_state to = in->attr_mask & STATE ? in->qp_state : from;
	int err = check_paths(qp, in);

	if (err)
		return err;
	if (!is_edge(qp, from, to, in->attr_mask) || !values_fit(in))
		return -EINVAL;

	store(&qp->attributes, in);
	qp->kernel_state = to;
	if (to == RESET) {
		qp_reset(qp);
	} else if (to == ERR) {
		qp_fail(qp);
		requester_run(qp);
	} else {
		qp->state = to;
	}
	out->response_length = sizeof(*out);
	driver_out->response_length = sizeof(*driver_out);
	driver_out->ece_options = driver_in->ece_options & ece_supported;
	return 0;
}
