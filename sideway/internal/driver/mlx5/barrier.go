package mlx5

// Each barrier mirrors one of rdma-core's util/udma_barrier.h.
//
//	Between                                  Ours               rdma-core's               amd64    arm64
//	WQEs and the doorbell record             toDeviceBarrier    udma_to_device_barrier    none     DMB OSHST
//	the record and the register              the two below      mmio_wc_start             SFENCE   DSB ST
//	the register and whatever follows        the two below      mmio_flush_writes         SFENCE   DSB ST
//	a CQE's owner bit and its other bytes    fromDeviceBarrier  udma_from_device_barrier  none     DMB OSHLD
//
// The last row differs on amd64, where rdma-core has LFENCE. That processor never reorders two
// loads from ordinary memory, which is what a CQ's ring is. The owner bit is read with an
// atomic load, so the compiler keeps that order too.
//
// writeRegister and copyToRegister are leaf functions in assembly, and hold both their barriers.
// The Go scheduler never preempts such a function, so it cannot move a goroutine to another
// processor while half of a WQE is in the write-combining buffer of the first.
