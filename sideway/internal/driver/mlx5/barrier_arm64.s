#include "textflag.h"

// The options of DMB and DSB.
#define OSHLD $0x1
#define OSHST $0x2
#define ST $0xe

// func toDeviceBarrier()
TEXT ·toDeviceBarrier(SB), NOSPLIT, $0-0
	DMB	OSHST
	RET

// func fromDeviceBarrier()
TEXT ·fromDeviceBarrier(SB), NOSPLIT, $0-0
	DMB	OSHLD
	RET

// func writeRegister(register unsafe.Pointer, value uint64)
TEXT ·writeRegister(SB), NOSPLIT, $0-16
	MOVD	register+0(FP), R0
	MOVD	value+8(FP), R1
	DSB	ST	// mmio_wc_start
	MOVD	R1, (R0)	// mmio_write64_be
	DSB	ST	// mmio_flush_writes
	RET

// func copyToRegister(register, ring unsafe.Pointer, offset, mask, blocks uintptr)
TEXT ·copyToRegister(SB), NOSPLIT, $0-40
	MOVD	register+0(FP), R0
	MOVD	ring+8(FP), R1
	MOVD	offset+16(FP), R2
	MOVD	mask+24(FP), R3
	MOVD	blocks+32(FP), R4
	DSB	ST	// mmio_wc_start

block:
	// mmio_memcpy_x64: one instruction stores all 64 bytes.
	ADD	R1, R2, R5
	VLD4	(R5), [V0.D2, V1.D2, V2.D2, V3.D2]
	VST4	[V0.D2, V1.D2, V2.D2, V3.D2], (R0)
	ADD	$64, R0
	ADD	$64, R2
	AND	R3, R2
	SUBS	$1, R4
	BNE	block

	DSB	ST	// mmio_flush_writes
	RET
