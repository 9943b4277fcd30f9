/* A table of pointers by small number. The number that was freed last is the next one given out. */
#pragma once

#include <stdint.h>

struct table {
	struct slot {
		void *item;
		uint32_t next_free;
	} *slots; /* number 0 is never used */
	uint32_t used, room, first_free;
};

uint32_t table_add(struct table *, void *item);
void *table_get(const struct table *, uint32_t number);
void table_remove(struct table *, uint32_t number);
