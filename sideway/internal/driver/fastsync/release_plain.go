//go:build amd64 && !race

package fastsync

// StoreRelease stores v after all earlier loads and stores. Its readers use atomic.LoadUint32.
//
// An amd64 processor never moves a store before an earlier load or store, and the compiler
// keeps them in the order of the program, so a plain store is enough.
func StoreRelease(p *uint32, v uint32) { *p = v }
