//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

package ibverbs

// #include "verbs.h"
import "C"

// loadMLX5 finds libmlx5's own calls. libibverbs has loaded that library already, as the
// provider. The newest of these calls came with rdma-core 22, which also knows every flag
// that we pass.
var loadMLX5 = untilLoaded(func() error {
	lib, err := openLibrary("libmlx5.so.1")
	if err != nil {
		return err
	}
	t := &C.sw_mlx5
	return lib.resolve([]symbol{
		{&t.mlx5dv_is_supported, "mlx5dv_is_supported", "MLX5_1.8", false},
		{&t.mlx5dv_create_qp, "mlx5dv_create_qp", "MLX5_1.3", false},
		{&t.mlx5dv_query_device, "mlx5dv_query_device", "MLX5_1.0", true},
		{&t.mlx5dv_init_obj, "mlx5dv_init_obj", "MLX5_1.2", true},
	})
})

// hasMLX5DV reports whether libmlx5's own calls can be used on a device of its family.
func (d *device) hasMLX5DV() bool {
	return loadMLX5() == nil && bool(C.sw_mlx5_is_supported(d.context.device))
}
