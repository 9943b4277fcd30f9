//go:build !amd64 || race

package fastsync

import "sync/atomic"

// StoreRelease stores v after all earlier loads and stores. Its readers use atomic.LoadUint32.
func StoreRelease(p *uint32, v uint32) { atomic.StoreUint32(p, v) }
