/*
 * The part of the libibverbs ABI that we use, on 64-bit Linux.
 *
 * The ABI test reads this file and holds it against the real headers, by these rules:
 * struct sw_x mirrors struct x and SW_Y mirrors Y; each field has a line to itself; a
 * field whose name starts with an underscore only takes up room; a struct whose last
 * line is the comment "more" is the front of a longer one.
 */
#ifndef SIDEWAY_ABI_H
#define SIDEWAY_ABI_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

enum {
	SW_IBV_WR_RDMA_WRITE = 0,
	SW_IBV_WR_RDMA_WRITE_WITH_IMM = 1,
	SW_IBV_WR_SEND = 2,
	SW_IBV_WR_SEND_WITH_IMM = 3,
	SW_IBV_WR_RDMA_READ = 4,
	SW_IBV_WR_ATOMIC_CMP_AND_SWP = 5,
	SW_IBV_WR_ATOMIC_FETCH_AND_ADD = 6,
	SW_IBV_WR_LOCAL_INV = 7,
	SW_IBV_WR_BIND_MW = 8,
	SW_IBV_WR_SEND_WITH_INV = 9,
	SW_IBV_WR_FLUSH = 14, /* not in older headers */
	SW_IBV_WR_ATOMIC_WRITE = 15,

	SW_IBV_QP_EX_WITH_RDMA_WRITE = 1 << 0,
	SW_IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM = 1 << 1,
	SW_IBV_QP_EX_WITH_SEND = 1 << 2,
	SW_IBV_QP_EX_WITH_SEND_WITH_IMM = 1 << 3,
	SW_IBV_QP_EX_WITH_RDMA_READ = 1 << 4,
	SW_IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP = 1 << 5,
	SW_IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD = 1 << 6,
	SW_IBV_QP_EX_WITH_LOCAL_INV = 1 << 7,
	SW_IBV_QP_EX_WITH_BIND_MW = 1 << 8,
	SW_IBV_QP_EX_WITH_SEND_WITH_INV = 1 << 9,
	SW_IBV_QP_EX_WITH_FLUSH = 1 << 11, /* not in older headers */
	SW_IBV_QP_EX_WITH_ATOMIC_WRITE = 1 << 12,
	SW_IBV_QP_INIT_ATTR_PD = 1 << 0,
	SW_IBV_QP_INIT_ATTR_SEND_OPS_FLAGS = 1 << 6,

	SW_IBV_SEND_SIGNALED = 1 << 1,
	SW_IBV_SEND_INLINE = 1 << 3,

	SW_IBV_WC_SEND = 0,
	SW_IBV_WC_RDMA_WRITE = 1,
	SW_IBV_WC_RECV = 1 << 7,
	SW_IBV_WC_WITH_IMM = 1 << 1,
	SW_IBV_WC_WITH_INV = 1 << 3,
	SW_IBV_WC_STANDARD_FLAGS = 0x7f,
	SW_IBV_WC_EX_WITH_SLID = 1 << 4,
	SW_IBV_WC_EX_WITH_SL = 1 << 5,
	SW_IBV_WC_EX_WITH_DLID_PATH_BITS = 1 << 6,
	SW_IBV_WC_EX_WITH_COMPLETION_TIMESTAMP = 1 << 7,

	SW_IBV_EVENT_CQ_ERR = 0,
	SW_IBV_EVENT_QP_FATAL = 1,
	SW_IBV_EVENT_QP_REQ_ERR = 2,
	SW_IBV_EVENT_QP_ACCESS_ERR = 3,
	SW_IBV_EVENT_COMM_EST = 4,
	SW_IBV_EVENT_SQ_DRAINED = 5,
	SW_IBV_EVENT_PATH_MIG = 6,
	SW_IBV_EVENT_PATH_MIG_ERR = 7,
	SW_IBV_EVENT_SRQ_ERR = 14,
	SW_IBV_EVENT_SRQ_LIMIT_REACHED = 15,
	SW_IBV_EVENT_QP_LAST_WQE_REACHED = 16,

	SW_IBV_REREG_MR_CHANGE_TRANSLATION = 1 << 0,
	SW_IBV_REREG_MR_CHANGE_PD = 1 << 1,
	SW_IBV_ACCESS_ON_DEMAND = 1 << 6,
	SW_IBV_ACCESS_OPTIONAL_RANGE = 0x3ff00000,
	SW_IBV_DEVICE_MEM_WINDOW_TYPE_2A = 1 << 23,
	SW_IBV_DEVICE_MEM_WINDOW_TYPE_2B = 1 << 24,
	SW_IBV_ODP_SUPPORT = 1 << 0,
	SW_IBV_TRANSPORT_IWARP = 1,
	SW_IBV_ATOMIC_NONE = 0,
	SW_IBV_LINK_LAYER_UNSPECIFIED = 0,
	SW_IBV_LINK_LAYER_ETHERNET = 2,
	SW_IBV_QPF_GRH_REQUIRED = 1 << 0,
	SW_IBV_GID_TYPE_IB = 0,
	SW_IBV_GID_TYPE_ROCE_V1 = 1,
	SW_IBV_GID_TYPE_ROCE_V2 = 2,
	SW_IBV_MW_TYPE_2 = 2,
	SW_IBV_DEVICE_SRQ_RESIZE = 1 << 13,
	SW_IBV_SRQ_MAX_WR = 1 << 0,
	SW_IBV_SRQ_LIMIT = 1 << 1,
	SW_IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS = 1 << 0, /* not in older headers */
	SW_IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES = 1 << 1, /* not in older headers */
};

/* libibverbs passes these flags of the kernel's on in device_cap_flags_ex. */
#define SW_IB_UVERBS_DEVICE_FLUSH_GLOBAL (1ULL << 38) /* not in older headers */
#define SW_IB_UVERBS_DEVICE_FLUSH_PERSISTENT (1ULL << 39) /* not in older headers */
#define SW_IB_UVERBS_DEVICE_ATOMIC_WRITE (1ULL << 40) /* not in older headers */

struct sw_ibv_context;

union sw_ibv_gid {
	uint8_t raw[16];
	uint64_t _alignment;
};

struct sw_ibv_gid_entry {
	union sw_ibv_gid gid;
	uint32_t gid_index;
	uint32_t port_num;
	uint32_t gid_type;
	uint32_t ndev_ifindex;
};

struct sw_ibv_device {
	uint64_t _ops[2];
	int _node_type;
	int transport_type;
	char name[64];
	char dev_name[64];
	char dev_path[256];
	char ibdev_path[256];
};

struct sw_ibv_device_attr {
	char fw_ver[64];
	uint64_t node_guid;
	uint64_t _sys_image_guid;
	uint64_t max_mr_size;
	uint64_t _page_size_cap;
	uint32_t vendor_id;
	uint32_t vendor_part_id;
	uint32_t hw_ver;
	int max_qp;
	int max_qp_wr;
	uint32_t device_cap_flags;
	int max_sge;
	int max_sge_rd;
	int max_cq;
	int max_cqe;
	int max_mr;
	int max_pd;
	int max_qp_rd_atom;
	int _other_rd_atom[2];
	int max_qp_init_rd_atom;
	int _max_ee_init_rd_atom;
	uint32_t atomic_cap;
	int _reliable_datagram[2];
	int max_mw;
	int _raw[2];
	int max_mcast_grp;
	int _mcast_attach[2];
	int max_ah;
	int _fmr[2];
	int max_srq;
	int max_srq_wr;
	int max_srq_sge;
	uint16_t _max_pkeys;
	uint8_t _local_ca_ack_delay;
	uint8_t phys_port_cnt;
};

struct sw_ibv_odp_caps {
	uint64_t general_caps;
	uint32_t _per_transport[3];
};

struct sw_ibv_device_attr_ex {
	struct sw_ibv_device_attr orig_attr;
	uint32_t _comp_mask;
	struct sw_ibv_odp_caps odp_caps;
	uint64_t completion_timestamp_mask;
	uint64_t hca_core_clock;
	uint64_t device_cap_flags_ex;
	/* more */
};

struct sw_ibv_port_attr {
	uint32_t state;
	uint32_t max_mtu;
	uint32_t active_mtu;
	int gid_tbl_len;
	uint32_t _port_cap_flags;
	uint32_t max_msg_sz;
	uint32_t _violations[2];
	uint16_t pkey_tbl_len;
	uint16_t lid;
	uint16_t sm_lid;
	uint8_t lmc;
	uint8_t _subnet[4];
	uint8_t active_width;
	uint8_t active_speed;
	uint8_t _phys_state;
	uint8_t link_layer;
	uint8_t flags;
	uint16_t _port_cap_flags2;
	uint32_t active_speed_ex; /* not in older headers */
};

struct sw_ibv_async_event {
	uintptr_t element;
	uint32_t event_type;
};

struct sw_ibv_comp_channel {
	struct sw_ibv_context *context;
	int fd;
	int refcnt;
};

struct sw_ibv_pd {
	struct sw_ibv_context *context;
	/* more */
};

struct sw_ibv_mr {
	struct sw_ibv_context *context;
	uint64_t _range[3];
	uint32_t _handle;
	uint32_t lkey;
	uint32_t rkey;
};

struct sw_ibv_mw {
	struct sw_ibv_context *context;
	uint64_t _pd;
	uint32_t rkey;
	/* more */
};

struct sw_ibv_ah {
	struct sw_ibv_context *context;
	/* more */
};

struct sw_ibv_global_route {
	union sw_ibv_gid dgid;
	uint32_t flow_label;
	uint8_t sgid_index;
	uint8_t hop_limit;
	uint8_t traffic_class;
};

struct sw_ibv_ah_attr {
	struct sw_ibv_global_route grh;
	uint16_t dlid;
	uint8_t sl;
	uint8_t src_path_bits;
	uint8_t static_rate;
	uint8_t is_global;
	uint8_t port_num;
};

/* The descriptors of the data path hold addresses as integers, so cgo checks nothing. */

struct sw_ibv_sge {
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
};

struct sw_ibv_data_buf {
	uintptr_t addr;
	size_t length;
};

struct sw_ibv_send_wr {
	uint64_t wr_id;
	uintptr_t next;
	uintptr_t sg_list;
	int num_sge;
	uint32_t opcode;
	uint32_t send_flags;
	uint32_t imm_data;
	union {
		struct {
			uint64_t remote_addr;
			uint32_t rkey;
		} rdma;
		struct {
			uint64_t remote_addr;
			uint64_t compare_add;
			uint64_t swap;
			uint32_t rkey;
		} atomic;
		struct {
			uintptr_t ah;
			uint32_t remote_qpn;
			uint32_t remote_qkey;
		} ud;
	} wr;
	uint64_t _xrc;
	struct {
		uintptr_t mw;
		uint32_t rkey;
		uint64_t _bind_info[4];
	} bind_mw;
};

struct sw_ibv_recv_wr {
	uint64_t wr_id;
	uintptr_t next;
	uintptr_t sg_list;
	int num_sge;
};

struct sw_ibv_wc {
	uint64_t wr_id;
	uint32_t status;
	uint32_t opcode;
	uint32_t vendor_err;
	uint32_t byte_len;
	uint32_t imm_data;
	uint32_t qp_num;
	uint32_t src_qp;
	uint32_t wc_flags;
	uint16_t pkey_index;
	uint16_t slid;
	uint8_t sl;
	uint8_t dlid_path_bits;
};

struct sw_ibv_cq {
	struct sw_ibv_context *context;
	struct sw_ibv_comp_channel *channel;
	uintptr_t cq_context;
	uint32_t handle;
	int cqe;
	pthread_mutex_t _mutex;
	pthread_cond_t _cond;
	uint32_t _events[2];
};

struct sw_ibv_poll_cq_attr {
	uint32_t comp_mask;
};

struct sw_ibv_cq_ex {
	struct sw_ibv_cq _cq;
	uint32_t _comp_mask;
	uint32_t status;
	uint64_t wr_id;
	int (*start_poll)(struct sw_ibv_cq_ex *, struct sw_ibv_poll_cq_attr *);
	int (*next_poll)(struct sw_ibv_cq_ex *);
	void (*end_poll)(struct sw_ibv_cq_ex *);
	uint32_t (*read_opcode)(struct sw_ibv_cq_ex *);
	uint32_t (*read_vendor_err)(struct sw_ibv_cq_ex *);
	uint32_t (*read_byte_len)(struct sw_ibv_cq_ex *);
	uint32_t (*read_imm_data)(struct sw_ibv_cq_ex *);
	uint32_t (*read_qp_num)(struct sw_ibv_cq_ex *);
	uint32_t (*read_src_qp)(struct sw_ibv_cq_ex *);
	uint32_t (*read_wc_flags)(struct sw_ibv_cq_ex *);
	uint32_t (*read_slid)(struct sw_ibv_cq_ex *);
	uint8_t (*read_sl)(struct sw_ibv_cq_ex *);
	uint8_t (*read_dlid_path_bits)(struct sw_ibv_cq_ex *);
	uint64_t (*read_completion_ts)(struct sw_ibv_cq_ex *);
	/* more */
};

struct sw_ibv_cq_init_attr_ex {
	uint32_t cqe;
	uintptr_t cq_context;
	struct sw_ibv_comp_channel *channel;
	uint32_t comp_vector;
	uint64_t wc_flags;
	uint64_t _options[2];
};

struct sw_ibv_srq_attr {
	uint32_t max_wr;
	uint32_t max_sge;
	uint32_t srq_limit;
};

struct sw_ibv_srq_init_attr {
	uintptr_t srq_context;
	struct sw_ibv_srq_attr attr;
};

struct sw_ibv_srq {
	struct sw_ibv_context *context;
	uintptr_t srq_context;
	/* more */
};

struct sw_ibv_qp_cap {
	uint32_t max_send_wr;
	uint32_t max_recv_wr;
	uint32_t max_send_sge;
	uint32_t max_recv_sge;
	uint32_t max_inline_data;
};

struct sw_ibv_qp_init_attr {
	uintptr_t qp_context;
	struct sw_ibv_cq *send_cq;
	struct sw_ibv_cq *recv_cq;
	struct sw_ibv_srq *srq;
	struct sw_ibv_qp_cap cap;
	uint32_t qp_type;
	int sq_sig_all;
};

struct sw_ibv_qp_init_attr_ex {
	uintptr_t qp_context;
	struct sw_ibv_cq *send_cq;
	struct sw_ibv_cq *recv_cq;
	struct sw_ibv_srq *srq;
	struct sw_ibv_qp_cap cap;
	uint32_t qp_type;
	int sq_sig_all;
	uint32_t comp_mask;
	struct sw_ibv_pd *pd;
	uint64_t _options[7];
	uint64_t send_ops_flags;
};

struct sw_ibv_qp_attr {
	uint32_t qp_state;
	uint32_t cur_qp_state;
	uint32_t path_mtu;
	uint32_t path_mig_state;
	uint32_t qkey;
	uint32_t rq_psn;
	uint32_t sq_psn;
	uint32_t dest_qp_num;
	uint32_t qp_access_flags;
	struct sw_ibv_qp_cap cap;
	struct sw_ibv_ah_attr ah_attr;
	struct sw_ibv_ah_attr alt_ah_attr;
	uint16_t pkey_index;
	uint16_t alt_pkey_index;
	uint8_t en_sqd_async_notify;
	uint8_t sq_draining;
	uint8_t max_rd_atomic;
	uint8_t max_dest_rd_atomic;
	uint8_t min_rnr_timer;
	uint8_t port_num;
	uint8_t timeout;
	uint8_t retry_cnt;
	uint8_t rnr_retry;
	uint8_t alt_port_num;
	uint8_t alt_timeout;
	uint32_t rate_limit;
};

struct sw_ibv_qp {
	struct sw_ibv_context *context;
	uintptr_t qp_context;
	uint64_t _parents[4];
	uint32_t _handle;
	uint32_t qp_num;
	uint32_t _state;
	uint32_t qp_type;
	pthread_mutex_t _mutex;
	pthread_cond_t _cond;
	uint32_t _events_completed;
};

struct sw_ibv_qp_ex {
	struct sw_ibv_qp qp_base;
	uint64_t _comp_mask;
	uint64_t wr_id;
	uint32_t wr_flags;
	void (*wr_atomic_cmp_swp)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, uint64_t, uint64_t);
	void (*wr_atomic_fetch_add)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, uint64_t);
	uint64_t _wr_bind_mw;
	void (*wr_local_inv)(struct sw_ibv_qp_ex *, uint32_t);
	void (*wr_rdma_read)(struct sw_ibv_qp_ex *, uint32_t, uint64_t);
	void (*wr_rdma_write)(struct sw_ibv_qp_ex *, uint32_t, uint64_t);
	void (*wr_rdma_write_imm)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, uint32_t);
	void (*wr_send)(struct sw_ibv_qp_ex *);
	void (*wr_send_imm)(struct sw_ibv_qp_ex *, uint32_t);
	void (*wr_send_inv)(struct sw_ibv_qp_ex *, uint32_t);
	uint64_t _wr_send_tso;
	void (*wr_set_ud_addr)(struct sw_ibv_qp_ex *, struct sw_ibv_ah *, uint32_t, uint32_t);
	uint64_t _wr_set_xrc_srqn;
	void (*wr_set_inline_data)(struct sw_ibv_qp_ex *, void *, size_t);
	void (*wr_set_inline_data_list)(struct sw_ibv_qp_ex *, size_t, const struct sw_ibv_data_buf *);
	void (*wr_set_sge)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, uint32_t);
	void (*wr_set_sge_list)(struct sw_ibv_qp_ex *, size_t, const struct sw_ibv_sge *);
	void (*wr_start)(struct sw_ibv_qp_ex *);
	int (*wr_complete)(struct sw_ibv_qp_ex *);
	void (*wr_abort)(struct sw_ibv_qp_ex *);
	void (*wr_atomic_write)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, const void *);
	void (*wr_flush)(struct sw_ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t); /* not in older headers */
	/* more */
};

struct sw_ibv_context_ops {
	uint64_t _before_mw[7];
	struct sw_ibv_mw *(*alloc_mw)(struct sw_ibv_pd *, uint32_t);
	uint64_t _bind_mw;
	int (*dealloc_mw)(struct sw_ibv_mw *);
	uint64_t _create_cq;
	int (*poll_cq)(struct sw_ibv_cq *, int, struct sw_ibv_wc *);
	int (*req_notify_cq)(struct sw_ibv_cq *, int);
	uint64_t _before_srq[7];
	int (*post_srq_recv)(struct sw_ibv_srq *, struct sw_ibv_recv_wr *, struct sw_ibv_recv_wr **);
	uint64_t _before_send[4];
	int (*post_send)(struct sw_ibv_qp *, struct sw_ibv_send_wr *, struct sw_ibv_send_wr **);
	int (*post_recv)(struct sw_ibv_qp *, struct sw_ibv_recv_wr *, struct sw_ibv_recv_wr **);
	uint64_t _rest[5];
};

struct sw_ibv_context {
	struct sw_ibv_device *device;
	struct sw_ibv_context_ops ops;
	int cmd_fd;
	int async_fd;
	int num_comp_vectors;
	pthread_mutex_t _mutex;
	uintptr_t abi_compat;
};

struct sw_ibv_td;

struct sw_ibv_td_init_attr {
	uint32_t comp_mask;
};

struct sw_ibv_parent_domain_init_attr {
	struct sw_ibv_pd *pd;
	struct sw_ibv_td *td;
	uint32_t comp_mask;
	uint64_t _allocator[3];
};

struct sw_ibv_query_device_ex_input;
struct sw__compat_ibv_port_attr;

/* This one grows at the front, so its offsets count back from the end. */
struct sw_verbs_context {
	/* more */
	int (*query_port)(struct sw_ibv_context *, uint8_t, struct sw_ibv_port_attr *, size_t);
	uint64_t _before_parent_domain[13];
	struct sw_ibv_pd *(*alloc_parent_domain)(struct sw_ibv_context *, struct sw_ibv_parent_domain_init_attr *);
	int (*dealloc_td)(struct sw_ibv_td *);
	struct sw_ibv_td *(*alloc_td)(struct sw_ibv_context *, struct sw_ibv_td_init_attr *);
	uint64_t _before_cq[8];
	struct sw_ibv_cq_ex *(*create_cq_ex)(struct sw_ibv_context *, struct sw_ibv_cq_init_attr_ex *);
	uint64_t _priv;
	int (*query_device_ex)(struct sw_ibv_context *, const struct sw_ibv_query_device_ex_input *, struct sw_ibv_device_attr_ex *, size_t);
	uint64_t _before_qp[5];
	struct sw_ibv_qp *(*create_qp_ex)(struct sw_ibv_context *, struct sw_ibv_qp_init_attr_ex *);
	uint64_t _before_size[5];
	size_t sz;
	struct sw_ibv_context context;
};

/* The library's exported functions. A table's fields mirror the functions of their names. */
struct sw_verbs_table {
	struct sw_ibv_device **(*ibv_get_device_list)(int *);
	void (*ibv_free_device_list)(struct sw_ibv_device **);
	unsigned long long (*ibv_get_device_guid)(struct sw_ibv_device *);
	struct sw_ibv_context *(*ibv_open_device)(struct sw_ibv_device *);
	int (*ibv_close_device)(struct sw_ibv_context *);
	int (*ibv_get_async_event)(struct sw_ibv_context *, struct sw_ibv_async_event *);
	void (*ibv_ack_async_event)(struct sw_ibv_async_event *);
	int (*ibv_query_device)(struct sw_ibv_context *, struct sw_ibv_device_attr *);
	int (*ibv_query_port)(struct sw_ibv_context *, uint8_t, struct sw__compat_ibv_port_attr *);
	int (*ibv_query_pkey)(struct sw_ibv_context *, uint8_t, int, uint16_t *);
	long (*_ibv_query_gid_table)(struct sw_ibv_context *, struct sw_ibv_gid_entry *, size_t, uint32_t, size_t);
	struct sw_ibv_pd *(*ibv_alloc_pd)(struct sw_ibv_context *);
	int (*ibv_dealloc_pd)(struct sw_ibv_pd *);
	struct sw_ibv_mr *(*ibv_reg_mr)(struct sw_ibv_pd *, void *, size_t, int);
	struct sw_ibv_mr *(*ibv_reg_mr_iova2)(struct sw_ibv_pd *, void *, size_t, uint64_t, unsigned);
	struct sw_ibv_mr *(*ibv_reg_dmabuf_mr)(struct sw_ibv_pd *, uint64_t, size_t, uint64_t, int, int);
	int (*ibv_rereg_mr)(struct sw_ibv_mr *, int, struct sw_ibv_pd *, void *, size_t, int);
	int (*ibv_dereg_mr)(struct sw_ibv_mr *);
	struct sw_ibv_ah *(*ibv_create_ah)(struct sw_ibv_pd *, struct sw_ibv_ah_attr *);
	int (*ibv_destroy_ah)(struct sw_ibv_ah *);
	struct sw_ibv_comp_channel *(*ibv_create_comp_channel)(struct sw_ibv_context *);
	int (*ibv_destroy_comp_channel)(struct sw_ibv_comp_channel *);
	int (*ibv_get_cq_event)(struct sw_ibv_comp_channel *, struct sw_ibv_cq **, void **);
	void (*ibv_ack_cq_events)(struct sw_ibv_cq *, unsigned);
	struct sw_ibv_cq *(*ibv_create_cq)(struct sw_ibv_context *, int, void *, struct sw_ibv_comp_channel *, int);
	int (*ibv_resize_cq)(struct sw_ibv_cq *, int);
	int (*ibv_destroy_cq)(struct sw_ibv_cq *);
	struct sw_ibv_srq *(*ibv_create_srq)(struct sw_ibv_pd *, struct sw_ibv_srq_init_attr *);
	int (*ibv_modify_srq)(struct sw_ibv_srq *, struct sw_ibv_srq_attr *, int);
	int (*ibv_query_srq)(struct sw_ibv_srq *, struct sw_ibv_srq_attr *);
	int (*ibv_destroy_srq)(struct sw_ibv_srq *);
	struct sw_ibv_qp *(*ibv_create_qp)(struct sw_ibv_pd *, struct sw_ibv_qp_init_attr *);
	struct sw_ibv_qp_ex *(*ibv_qp_to_qp_ex)(struct sw_ibv_qp *);
	int (*ibv_modify_qp)(struct sw_ibv_qp *, struct sw_ibv_qp_attr *, int);
	int (*ibv_query_qp)(struct sw_ibv_qp *, struct sw_ibv_qp_attr *, int, struct sw_ibv_qp_init_attr *);
	int (*ibv_query_qp_data_in_order)(struct sw_ibv_qp *, uint32_t, uint32_t);
	int (*ibv_destroy_qp)(struct sw_ibv_qp *);
	int (*ibv_attach_mcast)(struct sw_ibv_qp *, const union sw_ibv_gid *, uint16_t);
	int (*ibv_detach_mcast)(struct sw_ibv_qp *, const union sw_ibv_gid *, uint16_t);
};

#endif
