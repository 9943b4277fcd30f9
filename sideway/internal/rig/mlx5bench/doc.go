// Package mlx5bench measures the processor time of posts and polls on the real libmlx5, through
// package sideway and in a loop of C. docs/performance.md has the method.
//
//	go test -exec mlx5model -run '^$' -bench 'Write/queue=classic' -benchtime 300x ./sideway/internal/rig/mlx5bench
package mlx5bench
