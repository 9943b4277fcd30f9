// Package vm is the host's side of rxevm. A run has three stages, of which the first two are cached:
//
//  1. Download a kernel and its modules (kernel.go), and compile Soft-iWARP if it is wanted (siw.go).
//  2. Boot that kernel with rxevm as init (initramfs.go), and save the booted machine (snapshot.go).
//  3. Resume a private copy of the snapshot, send it the command, and relay its streams (run.go).
package vm
