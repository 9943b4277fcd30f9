#include "textflag.h"

// func writeRegister(register unsafe.Pointer, value uint64)
TEXT ·writeRegister(SB), NOSPLIT, $0-16
	MOVQ	register+0(FP), DI
	MOVQ	value+8(FP), AX
	SFENCE	// mmio_wc_start
	MOVQ	AX, (DI)	// mmio_write64_be
	SFENCE	// mmio_flush_writes
	RET

#define COPY8(at) \
	MOVQ	at(SI)(BX*1), AX; \
	MOVQ	AX, at(DI)

// func copyToRegister(register, ring unsafe.Pointer, offset, mask, blocks uintptr)
TEXT ·copyToRegister(SB), NOSPLIT, $0-40
	MOVQ	register+0(FP), DI
	MOVQ	ring+8(FP), SI
	MOVQ	offset+16(FP), BX
	MOVQ	mask+24(FP), DX
	MOVQ	blocks+32(FP), CX
	SFENCE	// mmio_wc_start

block:
	// mmio_memcpy_x64: eight stores of 8 bytes, in rising order.
	COPY8(0)
	COPY8(8)
	COPY8(16)
	COPY8(24)
	COPY8(32)
	COPY8(40)
	COPY8(48)
	COPY8(56)
	ADDQ	$64, DI
	ADDQ	$64, BX
	ANDQ	DX, BX
	DECQ	CX
	JNZ	block

	SFENCE	// mmio_flush_writes
	RET
