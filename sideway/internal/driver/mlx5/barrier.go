package mlx5

// The NIC reads and writes memory beside the processor, so the steps of a post and of a poll need
// barriers between them. Each of ours mirrors one of rdma-core's util/udma_barrier.h.
//
//	Between                                  Ours               rdma-core's               amd64    arm64
//	WQEs and the doorbell record             toDeviceBarrier    udma_to_device_barrier    none     DMB OSHST
//	moved CQEs and the consumer index        toDeviceBarrier    udma_to_device_barrier    none     DMB OSHST
//	the record and the register              see below          mmio_wc_start             SFENCE   DSB ST
//	the register and whatever follows        see below          mmio_flush_writes         SFENCE   DSB ST
//	a CQE's owner bit and its other bytes    fromDeviceBarrier  udma_from_device_barrier  none     DMB OSHLD
//
// The last row differs on amd64, where rdma-core has LFENCE. That processor never reorders two
// loads from ordinary memory, which is what a CQ's ring is. The owner bit is read with an
// atomic load, so the compiler keeps that order too.
//
// A poll writes the consumer index with a release store, so it has read the CQEs by then;
// libmlx5 uses a plain store. Arming writes its record and the register as a post does.
//
// For the two udma barriers, rdma-core 44 has the stronger DSB ST and DSB LD on arm64.
// We follow the later releases.
//
// writeRegister and copyToRegister are leaf functions in assembly, and hold both mmio barriers.
// The Go scheduler never preempts such a function, so it cannot move a goroutine to another
// processor while half of a WQE is in the write-combining buffer of the first.
