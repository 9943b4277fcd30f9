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
#include <string.h>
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
		const Elf64_Phdr *segment = &library->dlpi_phdr[i];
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

/* Returns the value of an entry of a library's dynamic section, or 0 if it has none. */
static uintptr_t dynamic_value(const struct dl_phdr_info *library, int64_t tag)
{
	for (int i = 0; i < library->dlpi_phnum; i++) {
		if (library->dlpi_phdr[i].p_type != PT_DYNAMIC)
			continue;
		for (const Elf64_Dyn *entry = (void *)(library->dlpi_addr + library->dlpi_phdr[i].p_vaddr); entry->d_tag != DT_NULL; entry++) {
			if (entry->d_tag == tag)
				return entry->d_un.d_val;
		}
	}
	return 0;
}

/* Returns the table that such an entry points to. Some loaders add the library's base to it, and some do not. */
static const void *dynamic_table(const struct dl_phdr_info *library, int64_t tag)
{
	uintptr_t address = dynamic_value(library, tag);

	return (void *)(address < library->dlpi_addr ? address + library->dlpi_addr : address);
}

/* Redirects the references to qsort in one table of relocations, which is named by its two tags. */
static void redirect_in_table(const struct dl_phdr_info *library, int64_t table_tag, int64_t size_tag)
{
	const Elf64_Rela *relocations = dynamic_table(library, table_tag);
	const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
	const char *names = dynamic_table(library, DT_STRTAB);
	size_t count = dynamic_value(library, size_tag) / sizeof(*relocations);

	for (size_t i = 0; i < count; i++) {
		const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];

		if (strcmp(names + symbol->st_name, "qsort") == 0)
			redirect(library, (void **)(library->dlpi_addr + relocations[i].r_offset));
	}
}

/* dl_iterate_phdr calls this for each loaded library, until it returns 1. */
static int correct_if_librdmacm(struct dl_phdr_info *library, size_t size, void *unused)
{
	if (!in_segment(library, PT_LOAD, sw_cm.rdma_bind_addr))
		return 0;
	if (dynamic_value(library, DT_PLTREL) == DT_RELA)
		redirect_in_table(library, DT_JMPREL, DT_PLTRELSZ);
	redirect_in_table(library, DT_RELA, DT_RELASZ); /* where a build with -fno-plt has it */
	return 1;
}

/*
 * Version 52 mended the comparison, but added no symbol to tell it by. So the sort is replaced, to no
 * effect, in the next few versions too. Those from the first with rdma_resolve_addrinfo on are left
 * alone, since they may come to have other uses for qsort.
 */
void sw_cm_correct_sort(void *handle)
{
	if (!dlsym(handle, "rdma_resolve_addrinfo"))
		dl_iterate_phdr(correct_if_librdmacm, NULL);
}
