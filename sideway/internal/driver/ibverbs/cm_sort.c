//go:build cgo && linux && (amd64 || arm64 || loong64 || mips64le || ppc64le || riscv64)

/*
 * This file corrects how librdmacm 30 to 51 sorts its list of devices.
 *
 * The library notices added and removed devices by merging its old list with a new one, both sorted by
 * address. Its comparison cuts the distance of two addresses to 32 bits. In a Go program they can
 * be further apart, since each thread allocates from its own arena. The merge then drops devices
 * that are still there, and every later bind, dial and request on them fails with ENODEV.
 *
 * No call makes the library find such a device again. That sort is its only use of qsort, so we point its
 * own reference to qsort at a function that compares whole addresses. No other library is affected.
 */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cm.h"

static int by_address(const void *a, const void *b)
{
	uintptr_t first = *(const uintptr_t *)a;
	uintptr_t second = *(const uintptr_t *)b;

	return (first > second) - (first < second);
}

static void sort_devices(void *list, size_t count, size_t size, int (*faulty)(const void *, const void *))
{
	qsort(list, count, size, by_address);
}

/* Reports whether an address lies in one of a library's segments of that type. */
static int in_segment(const struct dl_phdr_info *library, uint32_t type, const void *address)
{
	for (int i = 0; i < library->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
		uintptr_t start = library->dlpi_addr + segment->p_vaddr;

		if (segment->p_type == type && (uintptr_t)address - start < segment->p_memsz)
			return 1;
	}
	return 0;
}

/* Overwrites a reference. The loader has made it read-only if it lies in the RELRO segment. */
static void redirect(const struct dl_phdr_info *library, void **reference)
{
	size_t page_size = sysconf(_SC_PAGESIZE);
	char *page = (char *)((uintptr_t)reference & -page_size);
	int read_only = in_segment(library, PT_GNU_RELRO, page + page_size - 1);

	if (mprotect(page, page_size, PROT_READ | PROT_WRITE))
		return; /* a policy forbids it, and the library serves as it is */
	*reference = sort_devices;
	if (read_only)
		mprotect(page, page_size, PROT_READ);
}

/* The loader has stored the address of qsort in librdmacm's writable data, where we look for it. */
static int redirect_qsort(struct dl_phdr_info *library, size_t size, void *real_qsort)
{
	if (!in_segment(library, PT_LOAD, sw_cm.rdma_bind_addr))
		return 0;
	for (int i = 0; i < library->dlpi_phnum; i++) {
		const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
		void **words = (void **)(library->dlpi_addr + segment->p_vaddr);

		if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_W))
			continue;
		for (size_t k = 0; k < segment->p_memsz / sizeof(*words); k++) {
			if (words[k] == real_qsort)
				redirect(library, &words[k]);
		}
	}
	return 1;
}

void sw_cm_correct_sort(void *handle)
{
	void *real_qsort = dlsym(RTLD_DEFAULT, "qsort");

	/* A library that has this function is newer than 52. It sorts rightly, and may have other uses for qsort. */
	if (real_qsort && !dlsym(handle, "rdma_resolve_addrinfo"))
		dl_iterate_phdr(redirect_qsort, real_qsort);
}
