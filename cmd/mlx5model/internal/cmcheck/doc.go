// Package cmcheck holds the model's connection manager to the kernel's. Its checks are written in
// C on librdmacm, cover what the C tools leave out, and must pass on both the model and Soft-RoCE.
package cmcheck
