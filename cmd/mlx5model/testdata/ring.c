/*
 * ring FLAW writes one RDMA write into the send ring by hand, with that flaw, and rings the
 * doorbell. It prints whether the request completed.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <endian.h>

#include "fixture.h"

struct write_request {
	struct mlx5_wqe_ctrl_seg control;
	struct mlx5_wqe_raddr_seg remote;
	struct mlx5_wqe_data_seg data;
};

/* false_forecast has the NIC predict a write's completion, and then posts a read. */
static void false_forecast(struct ibv_qp *qp)
{
	long (*pause_nic)(void) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_pause"));
	long (*step)(void) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_step"));
	long (*predict)(uint32_t, uint32_t, uint32_t) = CHECK(dlsym(RTLD_DEFAULT, "mlx5model_predict"));
	struct ibv_send_wr wr = { .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED }, *bad;

	CHECK(!pause_nic() && !ibv_post_send(qp, &wr, &bad) && step() == 1 && !predict(qp->qp_num, 1, 0));
	wr.opcode = IBV_WR_RDMA_READ;
	CHECK(!ibv_post_send(qp, &wr, &bad));
	exit(step() != 1);
}

#define FLAW(name) (strcmp(argv[1], name) == 0)

int main(int argc, char **argv)
{
	struct mlx5dv_qp rings = { 0 }, other_rings = { 0 };
	struct ibv_wc wc;

	alarm(60);
	open_device();

	struct ibv_qp *qp = looped(usual_qp(IBV_QPT_RC));

	if (FLAW("forecast"))
		false_forecast(qp);
	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { qp, &rings } }, MLX5DV_OBJ_QP));
	looped(usual_qp(IBV_QPT_RC)); /* takes the other register of the first page */
	CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){ .qp = { looped(usual_qp(IBV_QPT_RC)), &other_rings } }, MLX5DV_OBJ_QP));

	struct write_request *request = rings.sq.buf;
	int segments = FLAW("empty") ? 0 : FLAW("short") ? 1 : FLAW("long") ? 5 : 3;

	mlx5dv_set_ctrl_seg(&request->control, FLAW("index") ? 0x8001 : 0, FLAW("opcode") ? 0x7f : MLX5_OPCODE_RDMA_WRITE, 0,
			    qp->qp_num, MLX5_WQE_CTRL_CQ_UPDATE | (FLAW("flags") ? 0x10 : 0), segments, 0, 0);
	request->remote = (struct mlx5_wqe_raddr_seg){ htobe64((uintptr_t)memory + 64), htobe32(mr->rkey) };
	mlx5dv_set_data_seg(&request->data, FLAW("inline") ? MLX5_INLINE_SEG | 13 : 8, mr->lkey, (uintptr_t)memory);

	uint64_t doorbell;

	memcpy(&doorbell, &request->control, sizeof(doorbell));
	if (FLAW("number"))
		request->control.qpn_ds ^= htobe32(1 << 20);
	if (FLAW("doorbell"))
		doorbell ^= htobe64(1);
	if (!FLAW("record"))
		__atomic_store_n(&rings.dbrec[MLX5_SND_DBR], htobe32(FLAW("overfull") ? rings.sq.wqe_cnt + 1 : 1), __ATOMIC_SEQ_CST);
	if (!FLAW("unrung"))
		__atomic_store_n((uint64_t *)(FLAW("register") ? other_rings : rings).bf.reg, doorbell, __ATOMIC_SEQ_CST);
	settle();
	puts(ibv_poll_cq(cq, 1, &wc) == 1 && wc.status == IBV_WC_SUCCESS ? "completed" : "no completion");
}
