package mlx5

// toDeviceBarrier mirrors udma_to_device_barrier. Processor and compiler keep stores in order.
func toDeviceBarrier() {}

// fromDeviceBarrier stands for udma_from_device_barrier; see barrier.go.
func fromDeviceBarrier() {}
