/* The formats that a ConnectX NIC shares with its program. Every number in them is big-endian. */
#pragma once

#include <linux/types.h>
#include <stdint.h>

enum {
	BLOCK_SIZE = 64, /* a send request (WQE) takes whole blocks of its ring */
	SEGMENT_SIZE = 16, /* and is made of segments */
	MAX_SEND_SIZE = 1024,
	MAX_RECEIVE_SIZE = 512,
	END_OF_LIST = 0x100, /* the key that ends a short scatter list */
};

/* Where things are in a UAR page, and in doorbell records. */
enum { UAR_SIZE = 4096, UAR_CQ_DOORBELL = 0x20, UAR_REGISTERS = 0x800, UAR_REGISTER_SIZE = 512 };
enum { RECORD_RECEIVE = 0, RECORD_SEND = 4, RECORD_CONSUMED = 0, RECORD_ARM = 4 };
enum { ARM_SEQUENCE_SHIFT = 28, ARM_SOLICITED_ONLY = 1 << 24, CQ_INDEX_MASK = 0xffffff };

enum opcode {
	OP_NOP = 0x00,
	OP_SEND_INVALIDATE = 0x01,
	OP_WRITE = 0x08,
	OP_WRITE_IMMEDIATE = 0x09,
	OP_SEND = 0x0a,
	OP_SEND_IMMEDIATE = 0x0b,
	OP_READ = 0x10,
	OP_COMPARE_SWAP = 0x11,
	OP_FETCH_ADD = 0x12,
	OP_UMR = 0x25, /* changes a memory key: a bind or a local invalidation */
};

enum { CONTROL_SOLICITED = 0x02, CONTROL_SIGNALED = 0x08, CONTROL_FENCES = 0xe0 };

/* The first 8 bytes are also what the program writes to the doorbell register. */
struct control_segment {
	uint8_t modifier;
	__be16 index; /* the request's first block, counted from the QP's reset */
	uint8_t opcode;
	__be32 qp_and_size; /* the QP's number in 24 bits, then the count of segments */
	uint8_t signature, reserved[2], flags;
	__be32 immediate;
} __attribute__((packed, aligned(4)));

struct remote_segment {
	__be64 address;
	__be32 key, reserved;
};

struct atomic_segment {
	__be64 swap_or_add, compare;
};

#define INLINE_DATA 0x80000000u /* in length, which the bytes then follow */

struct data_segment {
	__be32 length; /* 0 means 2 GiB */
	__be32 key;
	__be64 address;
};

#define EXTENDED_ADDRESS 0x80000000u /* in qp_number */

struct datagram_segment {
	__be32 qkey, reserved;
	__be32 qp_number;
	uint8_t rate_and_level, path_bits;
	__be16 lid;
	uint8_t reserved2[4], mac[6], traffic_class, hop_limit;
	__be32 route; /* bit 30 asks for a GRH; 8 bits of GID index; 20 bits of flow label */
	uint8_t gid[16];
};

struct srq_link_segment {
	uint8_t reserved[2];
	__be16 next;
	uint8_t reserved2[12];
};

enum { UMR_INLINE = 0x80, UMR_CHECK_FREE = 0x20, UMR_CHECK_QP = 0x08 };
enum { UMR_SET_LENGTH = 1 << 0, UMR_SET_START = 1 << 6, UMR_SET_KEY = 1 << 13, UMR_SET_QP = 1 << 14 };
enum { UMR_SET_ACCESS = 0xf << 18, UMR_SET_FREE = 1 << 29 };
enum { KEY_FREE = 0x40, KEY_ANY_QP = 0xffffff };

struct umr_segments {
	uint8_t flags, reserved[3];
	__be16 translation_size, translation_offset;
	__be64 mask;
	uint8_t reserved2[32];

	uint8_t free, reserved3, access, reserved4;
	__be32 qp_and_variant;
	uint8_t reserved5[8];
	__be64 start, length;
	uint8_t reserved6[32];
};

/* A bind has one block more, which starts with a data segment that names the region. */

enum cqe_opcode {
	CQE_SENT = 0,
	CQE_WRITE_IMMEDIATE = 1,
	CQE_RECEIVED = 2,
	CQE_RECEIVED_IMMEDIATE = 3,
	CQE_RECEIVED_INVALIDATE = 4,
	CQE_RESIZED = 5,
	CQE_SEND_FAILED = 13,
	CQE_RECEIVE_FAILED = 14,
	CQE_INVALID = 15,
};

enum { CQE_OWNER = 1, CQE_SOLICITED = 2, CQE_DATA_32 = 4, CQE_DATA_64 = 8, CQE_OPCODE_SHIFT = 4 };

enum syndrome {
	SUCCESS = 0,
	LOCAL_LENGTH_ERROR = 0x01,
	LOCAL_OPERATION_ERROR = 0x02,
	LOCAL_PROTECTION_ERROR = 0x04,
	FLUSHED = 0x05,
	BIND_ERROR = 0x06,
	LOCAL_ACCESS_ERROR = 0x11,
	REMOTE_INVALID_REQUEST = 0x12,
	REMOTE_ACCESS_ERROR = 0x13,
	REMOTE_OPERATION_ERROR = 0x14,
	RETRIES_EXCEEDED = 0x15, /* within the model, one attempt that got no answer */
	RNR_RETRIES_EXCEEDED = 0x16, /* within the model, one attempt that found no receive */
};

struct cqe {
	union {
		struct {
			uint8_t reserved[22];
			__be16 source_lid;
			__be32 source; /* 2 bits for a GRH at 28; the service level at 24; the QP's number */
			uint8_t reserved2[4];
		};
		uint8_t data[32];
	};
	__be32 user_index;
	__be32 immediate;
	uint8_t reserved3[4];
	__be32 length;
	union {
		__be64 timestamp;
		struct {
			uint8_t reserved4[6], vendor_syndrome, syndrome;
		};
	};
	__be32 opcode_and_qp; /* a send's opcode in 8 bits, then the QP's number */
	__be16 index;
	uint8_t signature;
	uint8_t opcode_and_owner;
};

/* A CQ of 64-byte entries gets only the second half. */
struct long_cqe {
	uint8_t data[64];
	struct cqe cqe;
};

_Static_assert(sizeof(struct control_segment) == SEGMENT_SIZE, "");
_Static_assert(sizeof(struct datagram_segment) == 3 * SEGMENT_SIZE, "");
_Static_assert(sizeof(struct umr_segments) == 7 * SEGMENT_SIZE, "");
_Static_assert(sizeof(struct cqe) == 64, "");
