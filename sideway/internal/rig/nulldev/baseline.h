/* The benchmarks' work, as a C program and a plain binding would do it. */
#include "abi.h"

enum { MESSAGE = 64, MAX_BATCH = 128, MAX_PIECES = 4 };
enum operation { WRITE, SEND_RECEIVE, DATAGRAM };

/* Addresses are integers here, which spares the plain binding cgo's pointer checks. */
struct work {
	int operation, batch, pieces, inlined, extended, qp_count;
	uintptr_t cq, srq, ah;
	uint64_t local, remote;
	uint32_t lkey, rkey, dest_qp, qkey;
};

/* Returns the sum of the completions' ids, or 0 after a failure. */
uint64_t c_loop(const struct work *work, const uintptr_t *qps, long rounds);

int plain_send(const struct work *work, uintptr_t qp, int id);
int plain_receive(const struct work *work, uintptr_t qp, int id);
int plain_poll(const struct work *work, struct sw_ibv_wc *wc, int room);
void nothing(void);
