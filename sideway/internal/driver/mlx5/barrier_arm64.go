package mlx5

// toDeviceBarrier mirrors udma_to_device_barrier.
func toDeviceBarrier()

// fromDeviceBarrier mirrors udma_from_device_barrier.
func fromDeviceBarrier()
