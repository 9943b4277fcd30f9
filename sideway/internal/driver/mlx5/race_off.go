//go:build !race

package mlx5

// raceOrder matters only to the race detector; see race.go.
func raceOrder() {}
