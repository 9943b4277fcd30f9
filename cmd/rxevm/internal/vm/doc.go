// Package vm is the host's side of rxevm. It fetches a kernel, boots it once,
// saves a snapshot of the booted machine, and resumes that for every command.
package vm
