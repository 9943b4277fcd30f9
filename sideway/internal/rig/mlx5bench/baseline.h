#pragma once

#include "abi.h"

enum { MESSAGE = 64, MAX_BATCH = 128, MAX_PIECES = 4 };
enum { WRITE, READ, SEND_RECEIVE, DATAGRAM };

struct work {
	int operation, batch, pieces, inlined, extended, qp_count;
	uintptr_t send_cq, receive_cq, srq, ah;
	uint64_t local, remote;
	uint32_t lkey, rkey, dest_qp, qkey;
};

uint64_t c_loop(const struct work *, const uintptr_t *qps, int first_qp, long rounds);
long c_empty_polls(uintptr_t cq, int extended, long polls);
