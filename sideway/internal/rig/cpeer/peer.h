//go:build rxe || model

#include <infiniband/verbs.h>

struct cpeer {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	int gid_index;
	union ibv_gid gid;
	uint16_t lid;
};

/* Each returns NULL, or else what failed. Immediate data is four bytes in the order of the wire. */
const char *cpeer_open(struct cpeer *p, const char *device, int gid_index);
const char *cpeer_connect(struct cpeer *p, const uint8_t gid[16], uint16_t lid, uint32_t qp_num, uint32_t psn);
const char *cpeer_send(struct cpeer *p, int write, const uint8_t imm[4]);
const char *cpeer_receive(struct cpeer *p, int *write, uint8_t imm[4]);
void cpeer_close(struct cpeer *p);
