/* The part of libmlx5's own interface that we use. The rules of abi.h apply. */
#ifndef SIDEWAY_MLX5_ABI_H
#define SIDEWAY_MLX5_ABI_H

#include "abi.h"

enum {
	SW_MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1 << 0,
	SW_MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 1 << 3,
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
};

#endif
