#include <stdlib.h>

#include "kernel.h"
#include "table.h"

uint32_t table_add(struct table *table, void *item)
{
	uint32_t number = table->first_free;

	if (number)
		table->first_free = table->slots[number].next_free;
	else
		number = ++table->used;
	if (number >= table->room) {
		table->room = 2 * number;
		table->slots = reallocarray(table->slots, table->room, sizeof(*table->slots));
		if (!table->slots)
			die("out of memory");
	}
	table->slots[number].item = item;
	return number;
}

void *table_get(const struct table *table, uint32_t number)
{
	return number && number <= table->used ? table->slots[number].item : NULL;
}

void table_remove(struct table *table, uint32_t number)
{
	table->slots[number] = (struct slot){ .next_free = table->first_free };
	table->first_free = number;
}
