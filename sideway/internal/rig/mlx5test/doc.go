// Package mlx5test lets a test that runs under mlx5model count its own commands to the kernel,
// and pause and step the NIC. Each function concerns only the calling process.
// docs/mlx5-model.md describes the model.
package mlx5test
