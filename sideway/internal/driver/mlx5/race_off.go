//go:build !race

package mlx5

func raceOrder() {}
