/* The part of libmlx5's own interface that we use. The rules of abi.h apply. */
#ifndef SIDEWAY_MLX5_ABI_H
#define SIDEWAY_MLX5_ABI_H

#include "abi.h"

enum {
	SW_MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1 << 0,
	SW_MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
	SW_MLX5DV_CONTEXT_FLAGS_CQE_V1 = 1 << 0,
	SW_MLX5DV_OBJ_QP = 1 << 0,
	SW_MLX5DV_OBJ_CQ = 1 << 1,
	SW_MLX5DV_OBJ_SRQ = 1 << 2,
	SW_MLX5DV_OBJ_AH = 1 << 5,
	SW_IB_USER_VERBS_CMD_RESIZE_CQ = 19,
};

struct sw_mlx5dv_context {
	uint8_t version;
	uint64_t flags;
	uint64_t comp_mask;
	/* more */
};

struct sw_mlx5dv_qp {
	uint32_t *dbrec;
	struct {
		void *buf;
		uint32_t wqe_cnt;
		uint32_t stride;
	} sq;
	struct {
		void *buf;
		uint32_t wqe_cnt;
		uint32_t stride;
	} rq;
	struct {
		void *reg;
		uint32_t size;
	} bf;
	uint64_t comp_mask;
	/* more */
};

struct sw_mlx5dv_cq {
	void *buf;
	uint32_t *dbrec;
	uint32_t cqe_cnt;
	uint32_t cqe_size;
	void *cq_uar;
	uint32_t cqn;
	uint64_t comp_mask;
	/* more */
};

struct sw_mlx5dv_srq {
	void *buf;
	uint32_t *dbrec;
	uint32_t stride;
	uint32_t head;
	uint32_t tail;
	uint64_t comp_mask;
	/* more */
};

struct sw_mlx5dv_ah {
	uintptr_t av;
	uint64_t comp_mask;
	/* more */
};

struct sw_mlx5dv_obj {
	struct {
		void *in;
		void *out;
	} qp;
	struct {
		void *in;
		void *out;
	} cq;
	struct {
		void *in;
		void *out;
	} srq;
	uint64_t _work_queue_and_device_memory[4];
	struct {
		void *in;
		void *out;
	} ah;
	/* more */
};

/* The kernel's command that resizes a CQ: its header, its request, mlx5's addition, and the answer. */
struct sw_ib_uverbs_cmd_hdr {
	uint32_t command;
	uint16_t in_words;
	uint16_t out_words;
};

struct sw_ib_uverbs_resize_cq {
	uint64_t response;
	uint32_t cq_handle;
	uint32_t cqe;
};

struct sw_mlx5_ib_resize_cq {
	uint64_t buf_addr;
	uint16_t cqe_size;
	uint16_t _reserved[3];
};

struct sw_ib_uverbs_resize_cq_resp {
	uint32_t cqe;
	uint32_t _reserved;
	uint64_t _driver_data[0];
};

struct sw_mlx5dv_qp_init_attr {
	uint64_t comp_mask;
	uint32_t create_flags;
	uint64_t _dynamically_connected[2];
	uint64_t _send_ops_flags;
};

struct sw_mlx5_table {
	_Bool (*mlx5dv_is_supported)(struct sw_ibv_device *);
	struct sw_ibv_qp *(*mlx5dv_create_qp)(struct sw_ibv_context *, struct sw_ibv_qp_init_attr_ex *, struct sw_mlx5dv_qp_init_attr *);
	int (*mlx5dv_query_device)(struct sw_ibv_context *, struct sw_mlx5dv_context *);
	int (*mlx5dv_init_obj)(struct sw_mlx5dv_obj *, uint64_t);
};

#endif
